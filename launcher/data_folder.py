"""The folder in which a broker stores jobs: one broker has it at a time."""

import fcntl
import logging
import os
from pathlib import Path

from midspan.shared.protocol.errors import MidspanError

log = logging.getLogger(__name__)


def lock(folder: Path) -> int:
    """Returns a descriptor. The lock lasts until every process that has it has closed it, or died."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise MidspanError(f"cannot use --data-dir {folder}: {_cause(error)}") from None
    try:
        _check_writable(folder)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        raise MidspanError(f"cannot use --data-dir {folder}: {_cause(error)}") from None
    return descriptor


def _cause(error: OSError) -> str:
    if isinstance(error, BlockingIOError):
        return "another `midspan up` or `midspan broker` is using it; stop that one, or give this one its own"
    if isinstance(error, FileExistsError):
        return "it is not a folder"
    return error.strerror.lower() if error.strerror else str(error)


def _check_writable(folder: Path) -> None:
    """It writes nothing, so that a full disk does not stop the start."""
    if os.statvfs(folder).f_flag & os.ST_RDONLY:
        raise OSError("it is on a read-only file system")
    for path in (folder, *folder.glob("jetstream"), *folder.glob("jetstream/**/*")):
        # A running broker may have removed it meanwhile.
        if not os.access(path, os.R_OK | os.W_OK) and path.exists():
            raise OSError(f"this user may not write to {'it' if path == folder else path}")


def move_store(folder: Path, source: str, target: str) -> None:
    """nats-server files streams under their account's name. One rename moves them all, so a crash cannot split them."""
    old = folder / "jetstream" / source / "streams"
    new = folder / "jetstream" / target / "streams"
    if not any(old.glob("*")):
        return
    if any(new.glob("*")):
        log.warning("%s has a second job store, which stays closed; move it to another --data-dir to read it", old)
        return
    try:
        new.parent.mkdir(mode=0o700, exist_ok=True)
        old.replace(new)
    except OSError as error:
        raise MidspanError(f"cannot move the job store from {old} to {new}: {_cause(error)}") from None
