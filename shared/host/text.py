"""Decodes text files as editors save them, and makes text safe to show."""

import codecs


def decode_text(data: bytes) -> str:
    """UTF-8, or UTF-16 with its byte order mark. Raises ValueError for anything else."""
    return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")


def printable(text: str) -> str:
    """One line, with all that a terminal might obey written as an escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
