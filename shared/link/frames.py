"""A frame is a short header and rows of hidden states, in a buffer that is reused."""

import mmap
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from midspan.shared.link.encoding import BITS, PayloadSpec, packed_bytes
from midspan.shared.protocol.messages import FRAMES_IN_FLIGHT, Announcement
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.projection import projected_width

HEADER_BYTES = 64
MAX_RESIDENT_BYTES = 16 << 10
"""A free frame that held more than this gives its pages back to the system."""
RING = FRAMES_IN_FLIGHT + 1
"""A channel has one more buffer than frames in flight, so that a receive is posted while an arrival is in use."""
FRAME, MESSAGE, KEEPALIVE = range(3)
"""The kinds of record that may follow a header. The collective link carries only frames."""
_HEADER = struct.Struct("<qqqqqqq8x")


def payload_spec_of(announcement: Announcement) -> PayloadSpec:
    """Describes the announced frame."""
    spec = _rows_of(announcement, sampled_only=False)
    return spec._replace(compressed=True) if announcement.compressed else spec


def answer_spec_of(announcement: Announcement, has_tail: bool) -> PayloadSpec:
    """Describes the cloud's reply. A tail with no layers needs only the rows that are sampled."""
    if not announcement.projected:
        return _rows_of(announcement, sampled_only=not has_tail)
    return _rows_of(announcement, sampled_only=True)._replace(kv=_rows_of(announcement, sampled_only=False))


def _rows_of(announcement: Announcement, sampled_only: bool) -> PayloadSpec:
    """A sequence's first row is sent unencoded."""
    rows = 0
    unencoded = []
    for extent in announcement.extents:
        count = extent.sampled if sampled_only else extent.rows
        first_position = extent.start + extent.rows - count
        if announcement.bits and count and first_position == 0:
            unencoded.append(rows)
        rows += count
    return PayloadSpec(rows, announcement.bits, tuple(unencoded))


class FrameShape(NamedTuple):
    """The largest frame that a link carries."""

    rows: int
    width: int
    dtype: torch.dtype
    kv_width: int = 0
    """Of the last layer's keys and values, where an answer may carry those."""

    @classmethod
    def of(cls, deployment: Deployment) -> "FrameShape":
        dtype = getattr(torch, deployment.dtype)
        return cls(deployment.settings.step_tokens, deployment.config.hidden_size, dtype, projected_width(deployment))

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def buffer_bytes(self) -> int:
        """Of a frame and its header. An answer may have every row's keys and values besides its hidden state."""
        rows = -(-self.rows * (self.width + self.kv_width) // self.width)
        return HEADER_BYTES + rows * self.row_bytes

    def bytes_of(self, payload_spec: PayloadSpec) -> int:
        """Raises ValueError if no frame can hold it."""
        if payload_spec.rows > self.rows:
            raise ValueError(f"a frame of {payload_spec.rows} rows was announced, and the limit is {self.rows}")
        size = packed_bytes(payload_spec, self.width, self.dtype.itemsize)
        if payload_spec.kv:
            size += packed_bytes(payload_spec.kv, self.kv_width, self.dtype.itemsize)
        return size

    def row_bytes_in(self, wire: str) -> int:
        return self.bytes_of(PayloadSpec(1, BITS[wire]))


def wire_of(deployment: Deployment) -> str:
    """The link's encoding. It changes the answers slightly, so it depends on the settings and not on timings."""
    settings = deployment.settings
    if not deployment.middle:
        return "full"
    if settings.wire != "auto":
        return settings.wire
    return "int8" if settings.link == "tls" and deployment.dtype != "float32" else "full"


class Header(NamedTuple):
    number: int
    rows: int
    received: int
    """How many frames the sender has received on this channel. This acknowledges them, and frees their buffers."""
    held_ns: int
    """In a reply, how long the cloud held the frame."""
    busy_ns: int
    """How much of that time it spent computing the frame."""
    size: int
    """The bytes that follow."""
    kind: int = FRAME

    @classmethod
    def read(cls, data: Any) -> "Header":
        return cls(*_HEADER.unpack_from(data))

    def packed(self) -> bytes:
        return _HEADER.pack(*self)

    def check(self, number: int, rows: int, size: int, compressed: bool = False) -> None:
        """Raises ValueError unless this is the header of the frame that is due. A compressed one may be smaller."""
        fits = 0 < self.size <= size if compressed else self.size == size
        if (self.kind, self.number, self.rows) != (FRAME, number, rows) or not fits:
            raise ValueError(
                f"frame {self.number} has {self.rows} rows in {self.size} bytes, "
                f"but frame {number} of {rows} in {size} was due"
            )
        if not 0 <= self.busy_ns <= self.held_ns < 2**50:
            raise ValueError(f"frame {number} tells of impossible times")


class Frame:
    """`buffer` holds the header and the payload. `hidden` is a view of the payload as [rows, width]."""

    def __init__(self, shape: FrameShape, device: torch.device, shared: mmap.mmap | None = None) -> None:
        self._row_bytes = shape.row_bytes
        size = shape.buffer_bytes
        self._host: mmap.mmap | None = None
        if device.type == "cpu":
            self._host = shared or mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            self.buffer = torch.frombuffer(self._host, dtype=torch.uint8, count=size)
        else:
            self.buffer = torch.zeros(size, dtype=torch.uint8, device=device)
        self.hidden = self.buffer[HEADER_BYTES:].view(shape.dtype).view(-1, shape.width)
        self._header = self.buffer[: _HEADER.size]
        self._rows = -1
        self._size = -1

    def sized(self, rows: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of the first rows, and of the bytes that carry them. Decode steps repeat a size, so they are kept.

        The first view has more rows than asked for if the payload, with its keys and values, reaches into them.
        """
        rows = max(rows, -(-size // self._row_bytes))
        if rows != self._rows or size != self._size:
            self._rows = rows
            self._size = size
            self._views = self.hidden[:rows], self.buffer[: HEADER_BYTES + size]
        return self._views

    @property
    def memory(self) -> memoryview:
        assert self._host is not None
        return memoryview(self._host)

    def release_pages(self) -> None:
        """Gives a large frame's pages back, so that only the frames in flight take memory."""
        if self._host is not None and self._rows * self._row_bytes > MAX_RESIDENT_BYTES:
            self._host.madvise(mmap.MADV_DONTNEED)

    def write_header(self, header: Header) -> None:
        if self._host is None:
            self._header.copy_(torch.frombuffer(bytearray(header.packed()), dtype=torch.uint8))
        else:
            _HEADER.pack_into(self._host, 0, *header)

    def read_header(self) -> Header:
        return Header.read(self._header.cpu().numpy().data if self._host is None else self._host)


class FramePool:
    """A stack of free frames, which allocates another when it is empty."""

    def __init__(self, shape: FrameShape, device: torch.device) -> None:
        self._shape = shape
        self._device = device
        self._frames: list[Frame] = []

    def peek(self) -> Frame:
        """The frame that `take` will return, unless `put` is called first."""
        if not self._frames:
            self._frames.append(Frame(self._shape, self._device))
        return self._frames[-1]

    def take(self) -> Frame:
        self.peek()
        return self._frames.pop()

    def put(self, frame: Frame) -> None:
        frame.release_pages()
        self._frames.append(frame)


class Arrival(NamedTuple):
    channel: int
    hidden: torch.Tensor
    """It is valid until the link's `release`. Encoded rows are still packed at its front."""
    time_ns: int
    held_ns: int = 0
    busy_ns: int = 0
    size: int = 0
    """The bytes of its payload."""


class Link(Protocol):
    """Each channel keeps its frames in order. Arrivals go to a callback, on any thread."""

    def outbox(self, channel: int) -> torch.Tensor:
        """Where to write the rows of the channel's next frame, just before it is sent."""

    def send(self, channel: int, payload_spec: PayloadSpec, held_ns: int = 0, busy_ns: int = 0, size: int = 0) -> None:
        """Only a compressed payload needs its `size`."""

    def expect(self, channel: int, payload_spec: PayloadSpec) -> None:
        """Says that such a frame is due. Raises ValueError if it is over a limit."""

    def release(self, channel: int) -> None:
        """Frees the buffer of the channel's oldest arrival."""

    def close(self) -> None: ...


class RemoteLink(Link, Protocol):
    """A link to another process, which can fail."""

    on_arrival: Callable[[Arrival], None]
    on_fault: Callable[[str], None]
