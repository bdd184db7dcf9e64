"""Decodes text files as editors save them."""

import codecs


def decode_text(data: bytes) -> str:
    """UTF-8, or UTF-16 with its byte order mark. Raises ValueError for anything else."""
    return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
