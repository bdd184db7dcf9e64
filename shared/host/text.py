"""Decodes users' text files, and makes text safe to show."""

import re


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Takes UTF-8, with or without a byte order mark. Raises ValueError with the cause for anything else."""
    if b"\0" in data:
        raise ValueError("it has NUL bytes, so it is UTF-16 or is not text; save it as UTF-8")
    try:
        return data.decode("utf-8-sig", errors)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save it as UTF-8") from None


def with_unix_newlines(text: str) -> str:
    return re.sub("\r\n?", "\n", text)


def printable(text: str) -> str:
    """Returns one line, with all that a terminal might obey written as an escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
