"""The way to one job's reader. Core NATS has no back-pressure, so a reader that acknowledges is kept to a window."""

import time
from collections import deque

import msgspec

from midspan.shared.bus import Bus
from midspan.shared.errors import MidspanError
from midspan.shared.jobs import Reply
from midspan.shared.parts import Headers, cut

WINDOW_BYTES = 2 << 20
BACKLOG_BYTES = 64 << 20
"""A stream whose reader is further behind than this ends."""


class Outlet:
    def __init__(self, bus: Bus, inbox: str, acknowledged: bool) -> None:
        self._bus = bus
        self._inbox = inbox
        self._acknowledged = acknowledged
        self._backlog: deque[tuple[bytes, Headers | None]] = deque()
        self._unread: deque[int] = deque()
        self._backlog_bytes = self._unread_bytes = self._read = 0
        self._heard = time.monotonic()
        self._finished = False

    @property
    def drained(self) -> bool:
        return self._finished and not self._backlog

    def silent_for(self, now: float) -> float:
        return now - self._heard if self._acknowledged else 0.0

    def send(self, reply: Reply) -> None:
        """Raises MidspanError if the reply cannot go. A failure always goes, at once."""
        payload, limit = msgspec.json.encode(reply), self._bus.connection.max_payload
        if reply.error:
            self._backlog.clear()
            self._bus.send(self._inbox, payload)
        elif self._acknowledged:
            if self._backlog_bytes > BACKLOG_BYTES:
                raise MidspanError(f"the reader fell more than {BACKLOG_BYTES >> 20} MiB behind", "reader_stalled")
            self._backlog += cut(payload, limit)
            self._backlog_bytes += len(payload)
            self._release()
        elif len(payload) > limit:
            message = f'the reply takes {len(payload)} bytes and the broker carries {limit}; use a client, or "ack"'
            raise MidspanError(message, "reply_too_large")
        else:
            self._bus.send(self._inbox, payload)
        self._finished = reply.finished

    def acknowledge(self, messages: int) -> None:
        self._heard = time.monotonic()
        while self._unread and self._read < messages:
            self._unread_bytes -= self._unread.popleft()
            self._read += 1
        self._release()

    def _release(self) -> None:
        while self._backlog and self._unread_bytes < WINDOW_BYTES:
            payload, headers = self._backlog.popleft()
            self._backlog_bytes -= len(payload)
            self._unread_bytes += len(payload)
            self._unread.append(len(payload))
            self._bus.send(self._inbox, payload, headers)
