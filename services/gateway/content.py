"""A message's content as the dialects give it, in parts of text and images, and as the job API takes it."""

import base64
from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from midspan.shared.protocol.errors import invalid
from midspan.shared.protocol.jobs import Image

INLINE_ONLY = "this server fetches no URLs or files; send the image inline, in base64"
NO_FILE_URLS = "this server fetches no URLs; send the file inline, in base64"


def decode_base64(text: str, path: str, what: str = "image") -> bytes:
    """Line breaks pass, since the base64 command writes them."""
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise invalid(f"the {what} is not valid base64", path) from None


def inline_data(url: str) -> str | None:
    """The base64 in a data URL, or None for anything else."""
    heading, _, data = url.partition(",")
    return data if heading[:5].lower() == "data:" and heading[-7:].lower() == ";base64" else None


def decode_file(file_data: str, path: str) -> bytes:
    """Takes base64, alone or in a data URL."""
    data = inline_data(file_data)
    if data is None and ":" in file_data:
        raise invalid(NO_FILE_URLS, path)
    return decode_base64(file_data if data is None else data, path, "file")


def image_at(url: str, detail: Literal["auto", "low", "high"] | None, path: str) -> Image:
    data = inline_data(url)
    if data is None:
        raise invalid(f"{INLINE_ONLY}, as data:image/png;base64,...", path)
    return Image(decode_base64(data, path), detail=detail or "auto")


def join_parts(parts: Iterable[str | Image]) -> tuple[str, list[Image] | None]:
    """The text, and the images with their places in it. A line break goes between two texts that are neighbours."""
    pieces = []
    images = []
    length = 0
    separator = ""
    for part in parts:
        if isinstance(part, Image):
            images.append(replace(part, content_offset=length))
            separator = ""
        else:
            pieces.append(separator + part)
            length += len(pieces[-1])
            separator = "\n"
    return "".join(pieces), images or None
