"""Frames between an edge and a cloud on one host. They lie in shared memory, and a Unix socket says which is ready.

Nothing is copied, a card reads and writes the frames directly, and no thread stands between the socket and the stages.
The edge picks a slot for each frame. A slot has room for the answer too, and is free once the edge has used that.
"""

import asyncio
import mmap
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import msgspec
import torch

from midspan.kernels.cuda.host_memory import PinnedMemory
from midspan.shared.link.encoding import PayloadSpec
from midspan.shared.link.frames import RING, Arrival, Frame, FrameShape, Header, payload_spec_of
from midspan.shared.link.local_socket import HUNG_UP, MessageSocket
from midspan.shared.link.rendezvous import RENDEZVOUS_SECONDS
from midspan.shared.protocol.messages import CHANNELS, PREFILL, Announcement, Notice

HOST = torch.device("cpu")
UP, DOWN = DIRECTIONS = 0, 1
MAX_WATCH_SECONDS = 1.0


class Ready(msgspec.Struct, tag=True, gc=False):
    """A frame has been written."""

    channel: Annotated[int, msgspec.Meta(ge=0, lt=len(CHANNELS))]
    slot: Annotated[int, msgspec.Meta(ge=0, lt=RING)]
    header: Header
    sent_ns: int
    """On the host's clock. The frame has arrived then, however long the other end stays busy."""


class _DueFrame(NamedTuple):
    rows: int
    size: int
    compressed: bool
    since_ns: int


class _Channel:
    def __init__(self, free_slots: list[int]) -> None:
        self.free_slots = free_slots
        """The next to be sent is the last. The cloud's are those whose frames it has yet to answer."""
        self.in_use: deque[int] = deque()
        self.due: deque[_DueFrame] = deque()
        self.ready: deque[Ready] = deque()
        self.num_sent = 0
        self.num_received = 0


class SharedMemoryLink:
    """Once it has been started, the loop calls the three handlers."""

    on_arrival: Callable[[Arrival], None]
    on_fault: Callable[[str], None]
    on_message: Callable[[Notice], None]

    def __init__(
        self,
        connection: socket.socket,
        loop: asyncio.AbstractEventLoop,
        shape: FrameShape,
        device: torch.device,
        timeout: float,
        is_cloud: bool,
    ) -> None:
        self._loop = loop
        self._shape = shape
        self._timeout = timeout
        self._is_cloud = is_cloud
        self._outgoing, self._incoming = (DOWN, UP) if is_cloud else (UP, DOWN)
        self._frames = _Frames(connection, shape, device, is_cloud)
        self._channels = [_Channel([] if is_cloud else list(reversed(range(RING)))) for _ in CHANNELS]
        self._encode = msgspec.msgpack.Encoder().encode
        kinds: Any = Notice | Ready if is_cloud else Ready
        self._decode = msgspec.msgpack.Decoder(kinds).decode
        self._announcement: list[bytes] = []
        self._broken: str | None = None
        self._is_closed = False
        self._lock = threading.RLock()
        """The thread that measures a new link says what is due, while the loop says what is ready."""
        self._socket = MessageSocket(connection, loop, self._hear, self._break)

    def start(self) -> None:
        self._socket.start()
        self._loop.call_soon_threadsafe(self._watch)

    def tell(self, message: msgspec.Struct) -> None:
        self._socket.write(self._encode(message))

    def announce_with_frame(self, announcement: Announcement) -> None:
        self._announcement = [self._encode(announcement)]

    def outbox(self, channel: int) -> torch.Tensor:
        return self._frames.at(channel, self._channels[channel].free_slots[-1], self._outgoing).hidden

    def send(self, channel: int, payload_spec: PayloadSpec, held_ns: int = 0, busy_ns: int = 0, size: int = 0) -> None:
        own = self._channels[channel]
        size = size or self._shape.bytes_of(payload_spec)
        header = Header(own.num_sent, payload_spec.rows, 0, held_ns, busy_ns, size)
        ready = Ready(channel, own.free_slots.pop(), header, time.perf_counter_ns())
        self._socket.write(*self._announcement, self._encode(ready))
        self._announcement = []
        own.num_sent += 1

    def expect(self, channel: int, payload_spec: PayloadSpec) -> None:
        own = self._channels[channel]
        if len(own.due) + len(own.in_use) >= RING:
            raise ValueError("too many frames are in flight")
        size = self._shape.bytes_of(payload_spec)
        own.due.append(_DueFrame(payload_spec.rows, size, payload_spec.compressed, time.perf_counter_ns()))
        self._hand_over(own)
        if self._broken:
            self._loop.call_soon_threadsafe(self._break, self._broken)

    def release(self, channel: int) -> None:
        own = self._channels[channel]
        slot = own.in_use.popleft()
        if not self._is_cloud:
            own.free_slots.append(slot)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._socket.close()
            self._loop.call_soon_threadsafe(self._frames.close)

    def _hear(self, data: bytes) -> None:
        try:
            message = self._decode(data)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"an unreadable message came: {str(error)[:200]!r}") from None
        if isinstance(message, Ready):
            own = self._channels[message.channel]
            if len(own.ready) >= RING:
                raise ValueError("too many frames are in flight")
            own.ready.append(message)
            self._hand_over(own)
            return
        self.on_message(message)
        if isinstance(message, Announcement):
            self.expect(message.channel, payload_spec_of(message))

    def _hand_over(self, own: _Channel) -> None:
        with self._lock:
            while own.due and own.ready:
                ready = own.ready.popleft()
                header = ready.header
                rows, size, compressed, since_ns = own.due[0]
                header.check(own.num_received, rows, size, compressed)
                own.due.popleft()
                own.num_received += 1
                own.in_use.append(ready.slot)
                if self._is_cloud:
                    own.free_slots.insert(0, ready.slot)
                hidden, _ = self._frames.at(ready.channel, ready.slot, self._incoming).sized(rows, size)
                now = time.perf_counter_ns()
                arrived = ready.sent_ns if since_ns <= ready.sent_ns <= now else now
                self.on_arrival(Arrival(ready.channel, hidden, arrived, header.held_ns, header.busy_ns, header.size))

    def _break(self, reason: str) -> None:
        """An end that stops in good order hangs up too, so that is no fault until a frame is missed."""
        self._broken = reason
        is_missed = any(own.due for own in self._channels)
        if not self._is_closed and (is_missed or reason != HUNG_UP):
            self._loop.call_soon_threadsafe(self.on_fault, f"the link broke: {reason}")
            self.close()

    def _watch(self) -> None:
        if self._is_closed:
            return
        self._socket.read()  # A frame may have come while a long stage held the loop.
        oldest_ns = time.perf_counter_ns() - 1e9 * self._timeout
        if any(own.due and own.due[0].since_ns < oldest_ns for own in self._channels):
            self._break(f"a frame was {self._timeout:g} seconds late")
        self._loop.call_later(min(self._timeout / 4, MAX_WATCH_SECONDS), self._watch)


class _Frames:
    """They lie in one file in memory, which the edge makes. A frame takes no room until it is used."""

    def __init__(self, connection: socket.socket, shape: FrameShape, device: torch.device, is_cloud: bool) -> None:
        self._shape = shape
        self._stride = -(-shape.buffer_bytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        self._mapped: dict[tuple[int, int, int], Frame] = {}
        self._pinned = PinnedMemory(device) if device.type == "cuda" else None
        connection.settimeout(RENDEZVOUS_SECONDS)
        if is_cloud:
            _, files, _, _ = socket.recv_fds(connection, 1, 1)
            if not files:
                raise OSError(HUNG_UP)
            self._file = os.fdopen(files[0], "r+b")
        else:
            self._file = os.fdopen(os.memfd_create("midspan-link"), "r+b")
            self._file.truncate(len(CHANNELS) * RING * len(DIRECTIONS) * self._stride)
            socket.send_fds(connection, [b"\0"], [self._file.fileno()])

    def at(self, channel: int, slot: int, direction: int) -> Frame:
        key = channel, slot, direction
        if key not in self._mapped:
            number = (channel * RING + slot) * len(DIRECTIONS) + direction
            memory = mmap.mmap(self._file.fileno(), self._stride, offset=number * self._stride)
            self._mapped[key] = Frame(self._shape, HOST, memory)
            # Pinning takes all of a frame's room at once, and a decode uses little of it.
            if self._pinned and channel == PREFILL:
                self._pinned.add(self._mapped[key].buffer)
        return self._mapped[key]

    def close(self) -> None:
        if self._pinned:
            self._pinned.clear()
        self._mapped.clear()
        self._file.close()
