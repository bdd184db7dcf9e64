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

NO_WIRE: dict[str, Any] = {"rtt_ms": 0, "jitter_ms": 0, "bandwidth_mbit": None}
UP, DOWN = 0, 1
SEGMENT_SECONDS = 0.001
READ_AHEAD_SECONDS = 0.004
"""Bytes are taken this long before the wire is free, so that a late wake-up leaves no hole in it."""
MIN_SEGMENT, MAX_SEGMENT, MAX_QUEUED = 1500, 256 << 10, 64 << 20
_LOOPBACK_SOCKADDR = re.compile(rb"(?<=\x02\x00)(..)(\x7f\x00\x00.)(?=\x00{8})", re.DOTALL)


class Wire(NamedTuple):
    rtt_ms: float
    jitter_ms: float
    bandwidth_mbit: float

    @classmethod
    def of(cls, settings: "Settings") -> Self:
        return cls(settings.rtt_ms, settings.jitter_ms, settings.bandwidth_mbit or float("inf"))

    def command(self, port: int, target: int, nats: bool = False) -> list[str]:
        """Runs a relay from `port` to `target`. A broker's callers are in the cloud; other callers are at the edge."""
        return [sys.executable, "-P", __file__, *map(str, (port, target, int(nats), *self))]


class _Stream:
    """One direction of one connection."""

    def __init__(self, source: socket.socket, sink: socket.socket, way: int, edit: Callable[[bytes], bytes]) -> None:
        self.source, self.sink, self.way, self.edit = source, sink, way, edit
        self.queue: deque[tuple[float, bytes | None]] = deque()
        """When each piece is due. None is the end of the stream."""
        self.queued = 0
        self.reading = self.writing = True
        self.last_turn = 0.0

    def deliver(self, now: float) -> None:
        while self.queue and self.queue[0][0] <= now:
            due, data = self.queue[0]
            try:
                if data is None:
                    self.writing = False
                    self.sink.shutdown(socket.SHUT_WR)
                elif (sent := self.sink.send(data)) < len(data):
                    self.queue[0], self.queued = (due, data[sent:]), self.queued - sent
                    return
            except BlockingIOError:
                return
            except OSError:
                pass  # The other direction carries the news that the sink has gone.
            self.queued -= len(data or b"")
            self.queue.popleft()


class _NatsEditor:
    """Passes whole NATS messages on, with `change` applied to those that set the link up."""

    def __init__(self, change: Callable[[re.Match[bytes]], bytes]) -> None:
        self._change = change
        self._held = b""

    def __call__(self, data: bytes) -> bytes:
        data, at, whole = self._held + data, 0, []
        while (end := data.find(b"\r\n", at) + 2) > 1:
            verb, *fields = data[at:end].split() or [b""]
            carries = verb in (b"PUB", b"HPUB", b"MSG", b"HMSG")
            if (end := end + (int(fields[-1]) + 2 if carries else 0)) > len(data):
                break
            message, at = data[at:end], end
            is_key = carries and fields[0].endswith(b".link")
            whole.append(_LOOPBACK_SOCKADDR.sub(self._change, message) if is_key else message)
        self._held = data[at:]
        return b"".join(whole)


class Relay:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._bytes_per_second = wire.bandwidth_mbit * 1e6 / 8
        self._segment = int(min(max(self._bytes_per_second * SEGMENT_SECONDS, MIN_SEGMENT), MAX_SEGMENT))
        self._free_at = [0.0, 0.0]
        self._listeners: dict[socket.socket, tuple[tuple[str, int], int, bool]] = {}
        self._connections: list[tuple[_Stream, _Stream]] = []

    def listen(self, port: int, target: tuple[str, int], way: int, nats: bool = False) -> int:
        """`way` is the direction in which callers send."""
        listener = socket.create_server((target[0], port))
        self._listeners[listener] = target, way, nats
        # Each link brings a few ports, and only the newest link is in use.
        for old in list(self._listeners)[1:-32]:
            del self._listeners[old]
            old.close()
        return int(listener.getsockname()[1])

    def _editor(self, way: int) -> _NatsEditor:
        def stand_in(found: re.Match[bytes]) -> bytes:
            target = socket.inet_ntoa(found[2]), int.from_bytes(found[1])
            return self.listen(0, target, 1 - way).to_bytes(2) + found[2]

        return _NatsEditor(stand_in)

    def _accept(self, listener: socket.socket) -> None:
        (target, way, nats), (caller, _) = self._listeners[listener], listener.accept()
        try:
            callee = socket.create_connection(target)
        except OSError:
            return caller.close()
        for end in (caller, callee):
            end.setblocking(False)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        out, back = (self._editor(one) if nats else bytes for one in (way, 1 - way))
        return self._connections.append((_Stream(caller, callee, way, out), _Stream(callee, caller, 1 - way, back)))

    def _read(self, stream: _Stream, now: float) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = stream.source.recv(self._segment)
        self._free_at[stream.way] = sent = max(now, self._free_at[stream.way]) + len(data) / self._bytes_per_second
        delay = max(0.0, self._wire.rtt_ms + random.uniform(-1, 1) * self._wire.jitter_ms) / 2000
        piece = stream.edit(data) if data else None
        stream.queue.append((sent + delay, piece))
        stream.queued += len(piece or b"")
        stream.reading, stream.last_turn = bool(data), now

    def _open(self, stream: _Stream, now: float) -> bool:
        return stream.reading and stream.queued < MAX_QUEUED and self._free_at[stream.way] <= now + READ_AHEAD_SECONDS

    def turn(self) -> None:
        """Waits for the next thing to do, and does it. Unlike epoll, select can wait for less than a millisecond."""
        streams, now = [stream for pair in self._connections for stream in pair], time.monotonic()
        for stream in streams:
            stream.deliver(now)
        sources = {stream.source: stream for stream in streams if self._open(stream, now)}
        blocked = [stream.sink for stream in streams if stream.queue and stream.queue[0][0] <= now]
        times = [stream.queue[0][0] for stream in streams if stream.queue]
        times += [free - READ_AHEAD_SECONDS for free in self._free_at]
        wake = min((moment for moment in times if moment > now), default=now + 1)
        readable, _, _ = select.select([*self._listeners, *sources], blocked, [], max(0, wake - time.monotonic()))
        for stream in sorted((sources[one] for one in readable if one in sources), key=lambda one: one.last_turn):
            if self._open(stream, now := time.monotonic()):
                self._read(stream, now)
        for listener in (one for one in readable if one in self._listeners):
            self._accept(listener)
        for pair in [pair for pair in self._connections if not (pair[0].writing or pair[1].writing)]:
            self._connections.remove(pair)
            for stream in pair:
                stream.source.close()


def main() -> None:
    (port, target, nats), relay = map(int, sys.argv[1:4]), Relay(Wire(*map(float, sys.argv[4:])))
    relay.listen(port, ("127.0.0.1", target), DOWN if nats else UP, bool(nats))
    while True:
        relay.turn()


if __name__ == "__main__":
    main()
