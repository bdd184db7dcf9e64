"""Keeps a worker's fitted costs on disk, so that only its first start pays for measuring them."""

import contextlib
import hashlib
import logging
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import msgspec
from filelock import ReadWriteLock

from midspan.kernels.whole_file import write_whole
from midspan.shared.cost_model.costs import StageCosts

log = logging.getLogger(__name__)

VERSION = 1
LOCK_TIMEOUT_SECONDS = 120


class _Stored(msgspec.Struct):
    version: int
    stages: list[StageCosts]
    digest: str


def _digest(content: object) -> str:
    return hashlib.sha256(msgspec.json.encode(content)).hexdigest()[:32]


class CostFile:
    """The file's name is a digest of the `conditions`, which are all that the costs depend on."""

    def __init__(self, folder: Path, *conditions: object) -> None:
        self.path = folder / f"{_digest(conditions)}.json"

    def read(self) -> list[StageCosts] | None:
        """Returns None if the file is missing, damaged or of another version."""
        try:
            stored = msgspec.json.decode(self.path.read_bytes(), type=_Stored)
        except (OSError, ValueError):
            return None
        if stored.version != VERSION or stored.digest != _digest(stored.stages):
            return None
        return stored.stages

    def write(self, stages: list[StageCosts]) -> None:
        try:
            write_whole(self.path, msgspec.json.encode(_Stored(VERSION, stages, _digest(stages))))
        except OSError as error:
            log.warning("cannot cache the cost model in %s: %s", self.path.parent, error.strerror)


@contextlib.contextmanager
def turn(folder: Path, alone: bool) -> Iterator[None]:
    """Workers on one machine load together and are timed alone. One that cannot get the lock goes ahead without it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, sqlite3.Error):
            lock = ReadWriteLock(folder / "lock", LOCK_TIMEOUT_SECONDS, is_singleton=False)
            stack.callback(lock.close)
            stack.enter_context(lock.write_lock() if alone else lock.read_lock())
        yield
