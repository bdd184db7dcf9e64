"""The one exception that reaches users, and how to word the others for them."""


class MidspanError(Exception):
    """A failure with a cause that the user can act on. `code` is stable; the message is for people."""

    def __init__(self, message: str, code: str = "setup") -> None:
        super().__init__(message)
        self.message = message
        self.code = code


def brief(error: BaseException) -> str:
    """The first sentence of one of torch's errors, without the place in its source."""
    line = str(error).strip().partition("\n")[0]
    return (line.partition("] ")[2] if line.startswith("[/") else line).partition(". ")[0]
