"""A wide-area link on loopback: a TCP relay, in a process of its own, that delays and limits all that it carries.

All connections share each direction's bandwidth, by turns. A relay in front of the broker also reads the collectives'
addresses as they pass, and puts a port of its own in their place, so the services need not know that it is there.
"""

import contextlib
import random
import re
import select
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

if TYPE_CHECKING:
    from midspan.shared.config.settings import Settings

NO_EMULATION: dict[str, Any] = {"rtt_ms": 0, "jitter_ms": 0, "bandwidth_mbit": None}
"""The settings of a link that is left as it is."""
UP, DOWN = 0, 1
"""The directions: from the edge to the cloud, and back."""
SEGMENT_SECONDS = 0.001
READ_AHEAD_SECONDS = 0.004
"""Bytes are read this long before the link is free, so that a late wake-up does not leave it idle."""
MIN_SEGMENT_BYTES = 1500
MAX_SEGMENT_BYTES = 256 << 10
MAX_QUEUED_BYTES = 64 << 20
MAX_LINK_PORTS = 32
_LOOPBACK_SOCKADDR = re.compile(rb"(?<=\x02\x00)(?P<port>..)(?P<host>\x7f\x00\x00.)(?=\x00{8})", re.DOTALL)
"""A `sockaddr_in` on 127.0.0.x, which is how gloo sends its address."""


class EmulatedLink(NamedTuple):
    rtt_ms: float
    jitter_ms: float
    bandwidth_mbit: float

    @classmethod
    def of(cls, settings: "Settings") -> Self:
        return cls(settings.rtt_ms, settings.jitter_ms, settings.bandwidth_mbit or float("inf"))

    def command(self, port: int, target: int, nats: bool = False) -> list[str]:
        """Runs a relay from `port` to `target`. A broker's callers are in the cloud; other callers are at the edge."""
        arguments = port, target, int(nats), *self
        return [sys.executable, "-P", __file__, *map(str, arguments)]

    def one_way_seconds(self) -> float:
        rtt_ms = self.rtt_ms + random.uniform(-1, 1) * self.jitter_ms
        return max(0.0, rtt_ms) / 2 / 1000


class _Route(NamedTuple):
    """Where the callers of one listening socket are relayed."""

    target: tuple[str, int]
    direction: int
    """In which the callers send."""
    nats: bool = False


class _Segment(NamedTuple):
    due: float
    data: bytes | None
    """None is the end of the stream."""


class _Stream:
    """One direction of one connection."""

    def __init__(
        self, source: socket.socket, sink: socket.socket, direction: int, edit: Callable[[bytes], bytes]
    ) -> None:
        self.source = source
        self.sink = sink
        self.direction = direction
        self.edit = edit
        self.queue: deque[_Segment] = deque()
        self.queued_bytes = 0
        self.reading = True
        self.writing = True
        self.last_read_at = 0.0

    def has_due(self, now: float) -> bool:
        return bool(self.queue) and self.queue[0].due <= now

    def deliver(self, now: float) -> None:
        while self.has_due(now):
            due, data = self.queue[0]
            try:
                if data is None:
                    self.writing = False
                    self.sink.shutdown(socket.SHUT_WR)
                else:
                    sent = self.sink.send(data)
                    if sent < len(data):
                        self.queue[0] = _Segment(due, data[sent:])
                        self.queued_bytes -= sent
                        return
            except BlockingIOError:
                return
            except OSError:
                pass  # The other direction carries the news that the sink has gone.
            self.queued_bytes -= len(data or b"")
            self.queue.popleft()


class _NatsEditor:
    """Passes whole NATS messages on, with `replace` applied to the addresses in those that set the link up."""

    def __init__(self, replace: Callable[[re.Match[bytes]], bytes]) -> None:
        self._replace = replace
        self._incomplete = b""

    def __call__(self, data: bytes) -> bytes:
        data = self._incomplete + data
        start = 0
        messages = []
        while (line_end := data.find(b"\r\n", start)) >= 0:
            verb, *fields = data[start:line_end].split() or [b""]
            has_payload = verb in (b"PUB", b"HPUB", b"MSG", b"HMSG")
            end = line_end + 2
            if has_payload:  # The line's last field is the payload's size.
                end += int(fields[-1]) + 2
            if end > len(data):
                break
            message = data[start:end]
            if has_payload and fields[0].endswith(b".link"):
                message = _LOOPBACK_SOCKADDR.sub(self._replace, message)
            messages.append(message)
            start = end
        self._incomplete = data[start:]
        return b"".join(messages)


class Relay:
    def __init__(self, link: EmulatedLink) -> None:
        self._link = link
        self._bytes_per_second = link.bandwidth_mbit * 1e6 / 8
        segment_bytes = max(self._bytes_per_second * SEGMENT_SECONDS, MIN_SEGMENT_BYTES)
        self._segment_bytes = int(min(segment_bytes, MAX_SEGMENT_BYTES))
        self._free_at = [0.0, 0.0]
        """For each direction, when all that has been read will have been transmitted."""
        self._listeners: dict[socket.socket, _Route] = {}
        self._connections: list[tuple[_Stream, _Stream]] = []

    def listen(self, port: int, route: _Route) -> int:
        host, _ = route.target
        listener = socket.create_server((host, port))
        self._listeners[listener] = route
        # The first listener is the relay's own. Each link adds a few, and only the newest link is in use.
        for old in list(self._listeners)[1:-MAX_LINK_PORTS]:
            del self._listeners[old]
            old.close()
        return int(listener.getsockname()[1])

    def _stream(self, source: socket.socket, sink: socket.socket, direction: int, nats: bool) -> _Stream:
        def relayed_address(found: re.Match[bytes]) -> bytes:
            target = socket.inet_ntoa(found["host"]), int.from_bytes(found["port"])
            # Whoever is sent this address dials it from the other side.
            port = self.listen(0, _Route(target, _opposite(direction)))
            return port.to_bytes(2) + found["host"]

        return _Stream(source, sink, direction, _NatsEditor(relayed_address) if nats else bytes)

    def _accept(self, listener: socket.socket) -> None:
        route = self._listeners[listener]
        caller, _ = listener.accept()
        try:
            callee = socket.create_connection(route.target)
        except OSError:
            caller.close()
            return
        for end in (caller, callee):
            end.setblocking(False)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        outward = self._stream(caller, callee, route.direction, route.nats)
        back = self._stream(callee, caller, _opposite(route.direction), route.nats)
        self._connections.append((outward, back))

    def _may_read(self, stream: _Stream, now: float) -> bool:
        is_link_free = self._free_at[stream.direction] <= now + READ_AHEAD_SECONDS
        return stream.reading and stream.queued_bytes < MAX_QUEUED_BYTES and is_link_free

    def _read(self, stream: _Stream, now: float) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = stream.source.recv(self._segment_bytes)
        transmitted_at = max(now, self._free_at[stream.direction]) + len(data) / self._bytes_per_second
        self._free_at[stream.direction] = transmitted_at
        edited = stream.edit(data) if data else None
        stream.queue.append(_Segment(transmitted_at + self._link.one_way_seconds(), edited))
        stream.queued_bytes += len(edited or b"")
        stream.reading = bool(data)
        stream.last_read_at = now

    def _next_wake(self, streams: list[_Stream], now: float) -> float:
        times = [stream.queue[0].due for stream in streams if stream.queue]
        times += [free_at - READ_AHEAD_SECONDS for free_at in self._free_at]
        return min((moment for moment in times if moment > now), default=now + 1)

    def _close_finished(self) -> None:
        for outward, back in list(self._connections):
            if not outward.writing and not back.writing:
                self._connections.remove((outward, back))
                outward.source.close()
                back.source.close()

    def poll(self) -> None:
        """Waits for the next thing to do, and does it. Unlike epoll, select can wait for less than a millisecond."""
        streams = [stream for pair in self._connections for stream in pair]
        now = time.monotonic()
        for stream in streams:
            stream.deliver(now)

        sources = {stream.source: stream for stream in streams if self._may_read(stream, now)}
        blocked_sinks = [stream.sink for stream in streams if stream.has_due(now)]
        timeout = max(0, self._next_wake(streams, now) - time.monotonic())
        readable, _, _ = select.select([*self._listeners, *sources], blocked_sinks, [], timeout)

        # The stream that has waited longest goes first, so that they share the bandwidth.
        ready = [sources[one] for one in readable if one in sources]
        for stream in sorted(ready, key=lambda stream: stream.last_read_at):
            now = time.monotonic()
            if self._may_read(stream, now):
                self._read(stream, now)
        for listener in readable:
            if listener in self._listeners:
                self._accept(listener)
        self._close_finished()


def _opposite(direction: int) -> int:
    return DOWN if direction == UP else UP


def main() -> None:
    port, target, nats = map(int, sys.argv[1:4])
    relay = Relay(EmulatedLink(*map(float, sys.argv[4:])))
    relay.listen(port, _Route(("127.0.0.1", target), DOWN if nats else UP, bool(nats)))
    while True:
        relay.poll()


if __name__ == "__main__":
    main()
