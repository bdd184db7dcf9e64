"""The one exception that reaches users, and how to word the others for them."""

import errno
import re

from msgspec import Struct

_OUT_OF_MEMORY = re.compile(
    r"(?i)out of memory|cannot allocate memory|can't allocate memory|bad_alloc|failed to map segment"
    r"|cannot map zero-fill pages|can't start new thread"
)


class Overflow(Struct, frozen=True):
    prompt_tokens: int
    """Of a prompt that is far too long, only those that were counted."""
    max_prompt_tokens: int


class MidspanError(Exception):
    """A failure with a cause that the user can act on. `code` is stable; the message is for people."""

    def __init__(
        self, message: str, code: str = "setup", retry_after: int | None = None, overflow: Overflow | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.retry_after = retry_after
        self.overflow = overflow


def invalid(message: str, field: str | None = None) -> MidspanError:
    """An `invalid_request`. It names the field as msgspec's own errors do."""
    if field:
        message += f" - at `$.{field}`"
    return MidspanError(message, "invalid_request")


class FailureReply(MidspanError):
    """In a client: the scheduler itself answered with this, and so has logged the request."""


class Rejection(MidspanError):
    """The scheduler will not have this worker, and so knows why it stops."""


def is_out_of_memory(error: BaseException) -> bool:
    """Python, torch, the loader and C++ each say it in their own way, and our own errors may wrap theirs."""
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    if not isinstance(error, MidspanError) and _OUT_OF_MEMORY.search(str(error)):
        return True
    return error.__context__ is not None and is_out_of_memory(error.__context__)


def brief(error: BaseException) -> str:
    """The first sentence of one of torch's errors, without the place in its source. It is never empty."""
    line = str(error).strip().partition("\n")[0] or type(error).__name__
    if line.startswith("[/"):
        line = line.partition("] ")[2]
    return line.partition(". ")[0]
