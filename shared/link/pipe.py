"""One non-blocking TLS connection. What a write cannot send at once is queued, and the reading thread sends it."""

import contextlib
import select
import socket
import ssl
import struct
import threading
import time
from collections import deque
from collections.abc import Callable

POLL_SECONDS = 0.25


class Pipe:
    """OpenSSL takes one call at a time on a connection, hence the lock. It is never held while waiting."""

    def __init__(self, connection: ssl.SSLSocket, max_queued_bytes: int, on_wake: Callable[[float], None]) -> None:
        """The reading thread calls `on_wake` with the time after each poll, so at least every POLL_SECONDS."""
        connection.setblocking(False)
        self._socket = connection
        self._max_queued_bytes = max_queued_bytes
        self._on_wake = on_wake
        self._lock = threading.Lock()
        self._queue: deque[memoryview] = deque()
        self.queued_bytes = 0
        self._failure: OSError | None = None
        self._wake_writer, self._wake_reader = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._poll = select.poll()
        self._poll.register(self._wake_reader, select.POLLIN)
        self.last_write = time.monotonic()
        self.last_read = self.last_write

    def write(self, data: memoryview) -> None:
        """The caller may reuse `data` at once. A failure is left for the reading thread to report."""
        with self._lock:
            if self._failure:
                return
            self.last_write = time.monotonic()
            try:
                unsent = data if self._queue else self._send(data)
                if not unsent:
                    return
                if self.queued_bytes + len(unsent) > self._max_queued_bytes:
                    raise OSError("the other end reads nothing")
                self._queue.append(memoryview(bytes(unsent)))
                self.queued_bytes += len(unsent)
            except OSError as error:
                self._failure = error
        self.wake()

    def _send(self, data: memoryview) -> memoryview:
        """Returns what the socket has no room for."""
        try:
            while data:
                sent = self._socket.send(data)
                data = data[sent:]
        except (ssl.SSLWantWriteError, ssl.SSLWantReadError):
            pass
        return data

    def fill(self, view: memoryview) -> None:
        """Reads until `view` is full. Raises OSError once the connection has ended."""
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
            view = view[count:]
            self.last_read = time.monotonic()

    def wait(self, reading: bool = False) -> bool:
        """Polls until `wake`, POLL_SECONDS or, if `reading`, incoming bytes. Returns whether a read is worth trying."""
        wanted = select.POLLIN if reading else 0
        if self._queue:
            wanted |= select.POLLOUT
        self._poll.register(self._socket, wanted)
        events = dict(self._poll.poll(1000 * POLL_SECONDS))
        if self._wake_reader.fileno() in events:
            self._wake_reader.recv(4096)
        if self._failure:
            raise self._failure
        ready = events.get(self._socket.fileno(), 0)
        if ready & (select.POLLHUP | select.POLLERR) and not reading:
            raise OSError("the other end hung up")
        if ready & select.POLLOUT:
            self._flush()
        self._on_wake(time.monotonic())
        return bool(ready & ~select.POLLOUT)

    def _flush(self) -> None:
        with self._lock:
            while self._queue:
                data = self._queue.popleft()
                unsent = self._send(data)
                self.queued_bytes -= len(data) - len(unsent)
                if unsent:
                    self._queue.appendleft(unsent)
                    return

    def wake(self) -> None:
        """Ends the reading thread's `wait`."""
        with contextlib.suppress(OSError):
            self._wake_writer.send(b"\0")

    def hang_up(self) -> None:
        """Makes the reading thread fail, so that it closes the connection. Any thread may call this."""
        if not self._failure:
            self._failure = OSError("this end hung up")
        self.wake()

    def close(self) -> None:
        """Only the reading thread may call this. Unsent data is dropped, so that it cannot clog the next link."""
        with self._lock:
            if not self._failure:
                self._failure = OSError("this end hung up")
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._socket.close()
            self._wake_writer.close()
            self._wake_reader.close()
