"""A frame is a short header and rows of hidden states, in a buffer that is used again and again."""

import mmap
import struct
from typing import NamedTuple, Protocol

import torch

HEADER_BYTES = 64
KEPT_BYTES = 16 << 10
_HEADER = struct.Struct("<qqqqq")


class FrameShape(NamedTuple):
    rows: int
    width: int
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize


class Header(NamedTuple):
    number: int
    rows: int
    received: int
    """How many frames the sender has had on this channel. Their buffers are free."""
    held_ns: int
    """On an answer, how long the cloud had the frame."""
    busy_ns: int
    """How much of that it spent computing it."""


class Frame:
    def __init__(self, shape: FrameShape, device: torch.device) -> None:
        self._row_bytes = shape.row_bytes
        size = HEADER_BYTES + shape.rows * self._row_bytes
        self._host = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) if device.type == "cpu" else None
        if self._host is None:
            self.buffer = torch.zeros(size, dtype=torch.uint8, device=device)
        else:
            self.buffer = torch.frombuffer(self._host, dtype=torch.uint8)
        self.hidden = self.buffer[HEADER_BYTES:].view(shape.dtype).view(shape.rows, shape.width)
        self._header = self.buffer[: _HEADER.size]
        self._rows = -1

    def sized(self, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The first rows, and the bytes that carry them. Decoding asks for the same views step after step."""
        if rows != self._rows:
            self._rows, self._views = rows, (self.hidden[:rows], self.buffer[: HEADER_BYTES + rows * self._row_bytes])
        return self._views

    def forget(self) -> None:
        """Gives a large frame's pages back, so that a long ring holds only what is in flight."""
        if self._host is not None and self._rows * self._row_bytes > KEPT_BYTES:
            self._host.madvise(mmap.MADV_DONTNEED)

    def write_header(self, header: Header) -> None:
        if self._host is None:
            self._header.copy_(torch.frombuffer(bytearray(_HEADER.pack(*header)), dtype=torch.uint8))
        else:
            _HEADER.pack_into(self._host, 0, *header)

    def read_header(self) -> Header:
        return Header(*_HEADER.unpack_from(self._header.cpu().numpy().data if self._host is None else self._host))


class Spares:
    """Frames that are not in use. The last one back goes out first, and more are made when needed."""

    def __init__(self, shape: FrameShape, device: torch.device) -> None:
        self._shape = shape
        self._device = device
        self._frames: list[Frame] = []

    def peek(self) -> Frame:
        """The frame that `take` will give, if none is given back before."""
        if not self._frames:
            self._frames.append(Frame(self._shape, self._device))
        return self._frames[-1]

    def take(self) -> Frame:
        self.peek()
        return self._frames.pop()

    def give(self, frame: Frame) -> None:
        frame.forget()
        self._frames.append(frame)


class Arrival(NamedTuple):
    channel: int
    hidden: torch.Tensor
    """Valid until it is released."""
    time_ns: int
    held_ns: int = 0
    busy_ns: int = 0


class Link(Protocol):
    """Each channel keeps its frames in order. Arrivals go to a callback, on any thread."""

    def outbox(self, channel: int) -> torch.Tensor:
        """Where to write the rows of the channel's next frame, just before it is sent."""

    def send(self, channel: int, rows: int, held_ns: int = 0, busy_ns: int = 0) -> None: ...

    def expect(self, channel: int, rows: int) -> None:
        """A frame of this many rows is due."""

    def release(self, channel: int) -> None:
        """The channel's oldest arrival has been used."""

    def close(self) -> None: ...
