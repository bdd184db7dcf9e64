"""Runs a command whose work is stored jobs, and says how to resume it if it stops."""

import asyncio
import contextlib
import fcntl
import hashlib
import itertools
import sys
import uuid
from collections.abc import Coroutine, Iterator
from typing import Any

from tqdm import tqdm

from midspan.cli.stored_run import Stopped
from midspan.shared.host.folders import cache_home
from midspan.shared.host.text import printable
from midspan.shared.protocol.errors import MidspanError

RESUME = "run the same command again to resume"


def run_resumably(work: Coroutine[Any, Any, None]) -> None:
    try:
        asyncio.run(work)
    except Stopped as error:
        raise MidspanError(f"{error}; {RESUME}") from None
    except KeyboardInterrupt:
        print(f"stopped; the jobs that were submitted go on, so {RESUME}", file=sys.stderr)
        raise


def say(news: str) -> None:
    """Above the progress bar."""
    tqdm.write(printable(news), sys.stderr)


@contextlib.contextmanager
def own_name(work: bytes) -> Iterator[str]:
    """The same name for the same work, unless a command that is still running has it.

    Two runs of one file at once each want samples of their own, and the first to end would erase the other's results.
    """
    digest = hashlib.sha256(work).hexdigest()
    for number in itertools.count():
        # Files that differ may share a lock, which bounds the locks' number and costs only a chance to resume.
        path = cache_home() / "runs" / f"{digest[:3]}-{number}.lock"
        with contextlib.ExitStack() as held:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                fcntl.flock(held.enter_context(path.open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            except OSError as error:
                say(f"this run cannot be resumed, since {path} cannot be written: {error.strerror}")
                digest = uuid.uuid4().hex
            yield f"{digest}-{number}"
            return
