"""What a TLS connection carries: frames, messages and pulses, each behind a header. It does no I/O of its own.

Nothing is allocated for a length that the peer gives until that length has been checked.
"""

from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from midspan.shared.link.frames import FRAME, HEADER_BYTES, MESSAGE, PULSE, Frame, Header

MAX_MESSAGE_BYTES = 4 << 20
A_PULSE = memoryview(Header(0, 0, 0, 0, 0, 0, PULSE).packed())


class Source(Protocol):
    def fill(self, view: memoryview) -> None: ...


def record_of(message: msgspec.Struct) -> memoryview:
    body = msgspec.msgpack.encode(message)
    return memoryview(Header(0, 0, 0, 0, 0, len(body), MESSAGE).packed() + body)


class Parser:
    def __init__(self, source: Source, messages: Any, most_bytes: int = MAX_MESSAGE_BYTES) -> None:
        """`messages` is the type of those that may come, or None."""
        self._source = source
        self._decode = messages and msgspec.msgpack.Decoder(messages).decode
        self._most_bytes = most_bytes
        self._header = memoryview(bytearray(HEADER_BYTES))
        self.frames = 0

    def header(self) -> Header:
        """Of the next frame or message. Every method raises ValueError for what breaks the protocol."""
        while True:
            self._source.fill(self._header)
            header = Header.read(self._header)
            if header.kind in (FRAME, MESSAGE):
                return header
            if self._header != A_PULSE:
                raise ValueError("a header of no known kind came")

    def message(self, header: Header) -> Any:
        if header.kind != MESSAGE or not self._decode:
            raise ValueError("a frame or a message came where there can be none")
        if not 0 < header.size <= self._most_bytes:
            raise ValueError(f"a message of {header.size} bytes came, and the limit is {self._most_bytes}")
        self._source.fill(body := memoryview(bytearray(header.size)))
        try:
            return self._decode(body)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise ValueError(f"an unreadable message came: {str(error)[:200]!r}") from None

    def frame(self, header: Header, rows: int, size: int, take: Callable[[], Frame]) -> Frame:
        """`rows` and `size` are as announced, and within the limits."""
        header.check(self.frames, rows, size)
        self._source.fill((frame := take()).memory[HEADER_BYTES : HEADER_BYTES + size])
        self.frames += 1
        return frame
