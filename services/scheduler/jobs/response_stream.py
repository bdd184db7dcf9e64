"""The way to one job's reader. Core NATS has no back-pressure, so a reader that acknowledges is kept to a window.

What it has not acknowledged is kept, to be sent again if the broker loses it.
"""

import time
from collections import deque
from typing import Protocol

import msgspec

from midspan.shared.protocol.errors import MidspanError, invalid
from midspan.shared.protocol.jobs import Reply
from midspan.shared.protocol.parts import COUNT, Headers, cut
from midspan.shared.transport.bus import Bus

WINDOW_BYTES = 2 << 20


class Reader(Protocol):
    def send(self, reply: Reply) -> None:
        """Raises MidspanError if the reply cannot go. A failure always goes."""


class ResponseStream:
    def __init__(self, bus: Bus, inbox: str, acknowledged: bool) -> None:
        self._bus = bus
        self._inbox = inbox
        self._acknowledged = acknowledged
        self._backlog: deque[tuple[bytes, Headers | None]] = deque()
        """Messages that wait for room in the window."""
        self._unread: deque[tuple[bytes, Headers | None]] = deque()
        """Messages that have been sent and not acknowledged."""
        self._backlog_bytes = 0
        self._unread_bytes = 0
        self._read_count = 0
        self._latest_bytes = 0
        self.heard_at = time.monotonic()
        self._finished = False

    @property
    def drained(self) -> bool:
        """All has been sent."""
        return self._finished and not self._backlog

    @property
    def done(self) -> bool:
        """All has been sent and read."""
        return self.drained and not self._unread

    @property
    def sent(self) -> int:
        return self._read_count + len(self._unread)

    @property
    def behind_bytes(self) -> int:
        """What waits for the window, but for the latest reply: one large reply is no sign of a slow reader."""
        return max(0, self._backlog_bytes - self._latest_bytes)

    @property
    def held_bytes(self) -> int:
        return self._backlog_bytes + self._unread_bytes

    def silent_for(self, now: float) -> float:
        return now - self.heard_at if self._acknowledged else 0.0

    def send(self, reply: Reply) -> None:
        payload = msgspec.json.encode(reply)
        limit = self._bus.connection.max_payload
        if not self._acknowledged:
            if len(payload) > limit and not reply.error:
                message = f'the reply takes {len(payload)} bytes and the broker carries {limit}; use a client, or "ack"'
                raise MidspanError(message, "reply_too_large")
            self._bus.send(self._inbox, payload)
        elif reply.error:
            self._backlog.clear()
            self._backlog_bytes = 0
            self._put(payload, None)
        else:
            self._backlog += cut(payload, limit)
            self._backlog_bytes += len(payload)
            self._latest_bytes = len(payload)
            self._release()
        self._finished = reply.finished

    def acknowledge(self, messages: int, new_inbox: str | None = None) -> None:
        """All that follows the first `messages` goes again to a `new_inbox`."""
        self.heard_at = time.monotonic()
        while self._unread and self._read_count < messages:
            payload, _ = self._unread.popleft()
            self._unread_bytes -= len(payload)
            self._read_count += 1
        if new_inbox:
            if messages != self._read_count:
                raise invalid(f"messages must be from {self._read_count} to {self.sent} to resume")
            self._inbox = new_inbox
            for message in self._unread:
                self._bus.send(new_inbox, *message)
        self._release()

    def _release(self) -> None:
        while self._backlog and self._unread_bytes < WINDOW_BYTES:
            payload, headers = self._backlog.popleft()
            self._backlog_bytes -= len(payload)
            self._put(payload, headers)

    def _put(self, payload: bytes, headers: Headers | None) -> None:
        if headers:
            headers = headers | {COUNT: str(self.sent)}
        self._unread_bytes += len(payload)
        self._unread.append((payload, headers))
        self._bus.send(self._inbox, payload, headers)
