"""The text that is piped to a command, told from a standard input that its caller merely left open."""

import contextlib
import fcntl
import logging
import os
import select
import stat
import sys
import termios
from array import array
from pathlib import Path

from midspan.shared.host.text import decode_text, with_unix_newlines
from midspan.shared.protocol.errors import MidspanError

log = logging.getLogger(__name__)

MAX_BYTES = 16 << 20
PATIENCE_SECONDS = 1.0


def is_piped() -> bool:
    """Whether standard input is a file, a pipe or a socket, where a terminal and /dev/null are devices."""
    if sys.stdin is None:
        return False
    mode = os.fstat(0).st_mode
    return stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def is_file() -> bool:
    return stat.S_ISREG(os.fstat(0).st_mode)


def has_arrived(seconds: float = 0) -> bool:
    """Whether a read would not have to wait: there are bytes, or the end."""
    return bool(select.select([0], [], [], seconds)[0])


def has_unread_text() -> bool:
    """Looks without reading, since a caller may be reading its own lines from there."""
    if not is_piped():
        return False
    waiting = array("i", [0])
    fcntl.ioctl(0, termios.FIONREAD, waiting)
    return waiting[0] > 0


def is_meant_for_us() -> bool:
    """Waits for a pipeline's earlier command for as long as that takes, and for any other writer only briefly."""
    if is_file() and os.lseek(0, 0, os.SEEK_CUR):
        log.warning("standard input is left unread, since the caller is partway through it; --stdin reads the rest")
        return False
    if has_arrived(PATIENCE_SECONDS):
        return True
    # A writer may have ended since the last look.
    if _follows_a_command() or has_arrived():
        log.info("waiting for standard input; --no-stdin goes without it")
        return True
    log.warning("standard input is open but silent, so the prompt goes without it; --stdin waits for it")
    return False


def _follows_a_command() -> bool:
    """Whether our input is a process's standard output. Only Linux tells; elsewhere any pipe is taken to be."""
    ours = os.fstat(0)
    if not stat.S_ISFIFO(ours.st_mode):
        return False
    if not Path("/proc/self/fd").is_dir():
        return True
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has ended, or is another user's.
            if os.path.samestat(ours, (process / "fd" / "1").stat()):
                return True
    return False


def read_piped() -> str:
    data = sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
    if len(data) > MAX_BYTES:
        raise MidspanError(f"standard input has more than {MAX_BYTES >> 20} MiB")
    if data.startswith(b"%PDF-"):
        raise MidspanError("standard input is a PDF, and not text; pipe it through `pdftotext - -` first")
    try:
        return with_unix_newlines(decode_text(data))
    except ValueError as error:
        raise MidspanError(f"cannot read standard input: {error}") from None
