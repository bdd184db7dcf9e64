"""Frames over mutual TLS, with a connection for each channel.

The edge's notices travel on the decode connection, in order. So a frame never waits for a broker, and no notice can
be lost without the link noticing.
"""

import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import torch

from midspan.shared.link.encoding import PayloadSpec
from midspan.shared.link.frames import (
    FRAME,
    HEADER_BYTES,
    RING,
    Arrival,
    Frame,
    FrameShape,
    Header,
    Spares,
    payload_spec_of,
)
from midspan.shared.link.parser import A_PULSE, MAX_MESSAGE_BYTES, Parser, record_of
from midspan.shared.link.pipe import Pipe
from midspan.shared.protocol.messages import DECODE, HEARTBEAT_SECONDS, Announcement

HOST = torch.device("cpu")


class TlsLink:
    on_arrival: Callable[[Arrival], None]
    on_fault: Callable[[str], None]
    on_message: Callable[[Any, int], None]
    """With its size in bytes. All three are called from the link's threads, once it has been started."""

    def __init__(self, connections: Sequence[ssl.SSLSocket], shape: FrameShape, timeout: float, messages: Any) -> None:
        self._shape = shape
        self._channels = [
            _Channel(number, connection, shape, timeout, messages if number == DECODE else None)
            for number, connection in enumerate(connections)
        ]

    def start(self) -> None:
        for channel in self._channels:
            threading.Thread(target=channel.deliver, args=(self,), daemon=True).start()

    @property
    def heard(self) -> float:
        """When the other end last showed that it is alive."""
        return max(channel.pipe.heard for channel in self._channels)

    def tell(self, message: msgspec.Struct) -> None:
        self._channels[DECODE].pipe.write(record_of(message))

    def outbox(self, channel: int) -> torch.Tensor:
        return self._channels[channel].outbox.hidden

    def send(self, channel: int, payload_spec: PayloadSpec, held_ns: int = 0, busy_ns: int = 0) -> None:
        own, size = self._channels[channel], self._shape.bytes_of(payload_spec)
        own.outbox.write_header(Header(own.sent, payload_spec.rows, 0, held_ns, busy_ns, size))
        own.pipe.write(own.outbox.memory[: HEADER_BYTES + size])
        own.sent += 1

    def expect(self, channel: int, payload_spec: PayloadSpec) -> None:
        self._channels[channel].expect(payload_spec.rows, self._shape.bytes_of(payload_spec))

    def release(self, channel: int) -> None:
        own = self._channels[channel]
        own.spares.give(own.in_use.popleft())
        own.released += 1

    def close(self) -> None:
        for channel in self._channels:
            channel.pipe.hang_up()


class _Channel:
    def __init__(
        self, number: int, connection: ssl.SSLSocket, shape: FrameShape, timeout: float, messages: Any
    ) -> None:
        self._number = number
        self._timeout = timeout
        self.outbox, self.spares = Frame(shape, HOST), Spares(shape, HOST)
        self.pipe = Pipe(connection, RING * len(self.outbox.buffer) + 2 * MAX_MESSAGE_BYTES, self._keep_time)
        self._parser = Parser(self.pipe, messages)
        self._due: deque[tuple[int, int, float]] = deque()
        self.in_use: deque[Frame] = deque()
        self.sent = self._expected = self.released = 0
        self._unannounced: float | None = None
        """Since when a frame's header has waited for word of what is due."""

    def expect(self, rows: int, size: int) -> None:
        if self._expected - self.released >= RING:
            raise ValueError("too many frames are in flight")
        self._expected += 1
        self._due.append((rows, size, time.monotonic()))
        if self._unannounced:
            self.pipe.ring()

    def _keep_time(self, now: float) -> None:
        """Pulses keep NAT mappings alive, show the other end that this process runs, and find a dead path."""
        if now - self.pipe.wrote >= HEARTBEAT_SECONDS - 0.1 and not self.pipe.queued:
            self.pipe.write(A_PULSE)
        if now - (self._due[0][2] if self._due else self._unannounced or now) > self._timeout:
            raise OSError(f"a frame or its announcement was {self._timeout:g} seconds late")

    def deliver(self, link: TlsLink) -> None:
        try:
            while True:
                if (header := self._parser.header()).kind == FRAME:
                    link.on_arrival(self._read_frame(header))
                else:
                    link.on_message(message := self._parser.message(header), header.size)
                    # After its handler, so that the frame cannot be handed over before its announcement.
                    if isinstance(message, Announcement):
                        link.expect(message.channel, payload_spec_of(message))
        except (OSError, ValueError, MemoryError) as error:
            link.on_fault(f"the link broke: {getattr(error, 'strerror', None) or error}")
        finally:
            link.close()
            self.pipe.close()

    def _read_frame(self, header: Header) -> Arrival:
        self._unannounced = time.monotonic()
        while not self._due:
            self.pipe.wait()
        self._unannounced, (rows, size, _) = None, self._due[0]
        self.in_use.append(frame := self._parser.frame(header, rows, size, self.spares.take))
        self._due.popleft()
        return Arrival(self._number, frame.sized(rows, size)[0], time.perf_counter_ns(), header.held_ns, header.busy_ns)
