"""One TLS connection. A write never blocks, and the one thread that reads also sends what is left over."""

import contextlib
import select
import socket
import ssl
import struct
import threading
import time
from collections import deque
from collections.abc import Callable

WAKE_SECONDS = 0.25


class Pipe:
    """OpenSSL takes one call at a time on a connection, hence the lock, which is never held while waiting."""

    def __init__(self, connection: ssl.SSLSocket, most_queued: int, on_wake: Callable[[float], None]) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._most_queued = most_queued
        self._on_wake = on_wake
        self._lock = threading.Lock()
        self._queue: deque[memoryview] = deque()
        self.queued = 0
        self._failure: OSError | None = None
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._poll = select.poll()
        self._poll.register(self._ear, select.POLLIN)
        self.wrote = self.heard = time.monotonic()

    def write(self, data: memoryview) -> None:
        """A failure is left for the reader to report. `data` may be used again at once."""
        with self._lock:
            if self._failure:
                return
            self.wrote = time.monotonic()
            try:
                if not (rest := data if self._queue else self._push(data)):
                    return
                if self.queued + len(rest) > self._most_queued:
                    raise OSError("the other end reads nothing")
                self._queue.append(memoryview(bytes(rest)))
                self.queued += len(rest)
            except OSError as error:
                self._failure = error
        self.ring()

    def _push(self, data: memoryview) -> memoryview:
        """Returns what the socket has no room for."""
        try:
            while data:
                data = data[self._socket.send(data) :]
        except (ssl.SSLWantWriteError, ssl.SSLWantReadError):
            pass
        return data

    def fill(self, view: memoryview) -> None:
        """Raises OSError once the connection has ended."""
        while view:
            with self._lock:
                buffered = self._socket.pending()
            if not buffered and not self.wait(reading=True):
                continue
            try:
                with self._lock:
                    count = self._socket.recv_into(view)
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
                continue
            if not count:
                raise OSError("the other end hung up")
            view, self.heard = view[count:], time.monotonic()

    def wait(self, reading: bool = False) -> bool:
        """Until `ring`, a short while, or when `reading`, bytes to read. Returns whether there are some."""
        self._poll.register(self._socket, select.POLLIN * reading | select.POLLOUT * bool(self._queue))
        events = dict(self._poll.poll(1000 * WAKE_SECONDS))
        if self._ear.fileno() in events:
            self._ear.recv(4096)
        if self._failure:
            raise self._failure
        own = events.get(self._socket.fileno(), 0)
        if own & (select.POLLHUP | select.POLLERR) and not reading:
            raise OSError("the other end hung up")
        if own & select.POLLOUT:
            self._drain()
        self._on_wake(time.monotonic())
        return bool(own & ~select.POLLOUT)

    def _drain(self) -> None:
        with self._lock:
            while self._queue:
                rest = self._push(first := self._queue.popleft())
                self.queued -= len(first) - len(rest)
                if rest:
                    return self._queue.appendleft(rest)
        return None

    def ring(self) -> None:
        with contextlib.suppress(OSError):
            self._bell.send(b"\0")

    def hang_up(self) -> None:
        """From any thread."""
        self._failure = self._failure or OSError("this end hung up")
        self.ring()

    def close(self) -> None:
        """From the reading thread. What has not been sent is dropped, so that it cannot clog the next link."""
        with self._lock:
            self._failure = self._failure or OSError("this end hung up")
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            for one in (self._socket, self._bell, self._ear):
                one.close()
