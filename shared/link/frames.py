"""A frame is a short header and rows of hidden states, in a buffer that is used again and again."""

import struct
from typing import NamedTuple, Protocol

import torch

HEADER_BYTES = 64
_HEADER = struct.Struct("<qqq")


class FrameShape(NamedTuple):
    rows: int
    width: int
    dtype: torch.dtype


class Header(NamedTuple):
    number: int
    rows: int
    held_ns: int
    """On an answer, how long the cloud had the frame."""


class Frame:
    def __init__(self, shape: FrameShape, device: torch.device) -> None:
        self._row_bytes = shape.width * shape.dtype.itemsize
        self.buffer = torch.empty(HEADER_BYTES + shape.rows * self._row_bytes, dtype=torch.uint8, device=device)
        self.buffer[:HEADER_BYTES] = 0
        self.hidden = self.buffer[HEADER_BYTES:].view(shape.dtype).view(shape.rows, shape.width)
        self._header = self.buffer[: _HEADER.size]
        self._host = self._header.numpy().data if device.type == "cpu" else None
        self._rows = -1

    def sized(self, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The first rows, and the bytes that carry them. Decoding asks for the same views step after step."""
        if rows != self._rows:
            self._rows, self._views = rows, (self.hidden[:rows], self.buffer[: HEADER_BYTES + rows * self._row_bytes])
        return self._views

    def write_header(self, header: Header) -> None:
        if self._host is None:
            self._header.copy_(torch.frombuffer(bytearray(_HEADER.pack(*header)), dtype=torch.uint8))
        else:
            _HEADER.pack_into(self._host, 0, *header)

    def read_header(self) -> Header:
        return Header(*_HEADER.unpack(self._header.cpu().numpy().data if self._host is None else self._host))


class Arrival(NamedTuple):
    channel: int
    hidden: torch.Tensor
    """Valid until it is released."""
    held_ns: int
    time_ns: int


class Link(Protocol):
    """Each channel keeps its frames in order. Arrivals go to a callback, on any thread."""

    def outbox(self, channel: int) -> torch.Tensor:
        """Where to write the rows of the channel's next frame."""

    def send(self, channel: int, rows: int, held_ns: int = 0) -> None: ...

    def expect(self, channel: int, rows: int) -> None:
        """A frame of this many rows is due."""

    def release(self, channel: int) -> None:
        """The channel's oldest arrival has been used."""

    def close(self) -> None: ...
