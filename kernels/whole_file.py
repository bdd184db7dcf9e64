"""Writes a file so that it appears whole or not at all, whatever stops the writer."""

import contextlib
import fcntl
import glob
import os
from pathlib import Path


def write_whole(path: Path, *pieces: bytes | memoryview, private: bool = False) -> None:
    """Raises OSError, and then leaves nothing behind. A `private` file and its new folder are their owner's alone."""
    path.parent.mkdir(mode=0o700 if private else 0o777, parents=True, exist_ok=True)
    for abandoned in path.parent.glob(f"{glob.escape(path.stem)}.*.partial"):
        # One that is locked is still being written, as by another rank with the same weights.
        with contextlib.suppress(OSError), abandoned.open("rb") as other:
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            abandoned.unlink()
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600 if private else 0o666)
        with os.fdopen(descriptor, "wb") as file:
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
