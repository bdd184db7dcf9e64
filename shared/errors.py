"""The one exception that reaches users."""


class MidspanError(Exception):
    """A failure with a cause that the user can act on. `code` is stable; the message is for people."""

    def __init__(self, message: str, code: str = "setup") -> None:
        super().__init__(message)
        self.message = message
        self.code = code
