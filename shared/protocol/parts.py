"""A payload over the broker's limit travels as several messages, each with a header that says which it is."""

from typing import TypeAlias

Headers: TypeAlias = dict[str, str]
PART = "Midspan-Part"
COUNT = "Midspan-Count"
"""On a part of a reply: how many of the job's messages came before it."""
HEADER_ROOM = 80


def cut(payload: bytes, limit: int) -> list[tuple[bytes, Headers | None]]:
    if len(payload) <= limit:
        return [(payload, None)]
    size = limit - HEADER_ROOM
    starts = range(0, len(payload), size)
    return [(payload[at : at + size], {PART: f"{number}/{len(starts)}"}) for number, at in enumerate(starts, 1)]


class Joiner:
    def __init__(self) -> None:
        self._parts: list[bytes] = []

    @property
    def is_joining(self) -> bool:
        return bool(self._parts)

    def add(self, data: bytes, headers: Headers | None) -> bytes | None:
        """The payload, once it is whole. A new one replaces one that is not. Raises ValueError for a lost part."""
        if not headers or PART not in headers:
            self._parts = []
            return data
        number, count = map(int, headers[PART].split("/"))
        parts = self._parts if number > 1 else []
        if number != len(parts) + 1:
            raise ValueError(f"part {len(parts) + 1} of {count} was lost")
        parts.append(data)
        if number < count:
            self._parts = parts
            return None
        self._parts = []
        return b"".join(parts)
