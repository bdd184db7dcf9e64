"""A blocking connection to the ranks' own NATS server.

Decisions are made and followed in the middle of a step, where an event loop on another thread would cost two hops.
"""

import json
import select
import socket
import threading
from typing import NamedTuple


class RankBroker(NamedTuple):
    host: str
    port: int
    token: str


class ControlChannel:
    """Any thread may publish, and one may read. A lost connection raises OSError, and is never made again."""

    def __init__(self, broker: RankBroker, subject: str, listens: bool = True) -> None:
        self._subject = subject.encode()
        self._socket = socket.create_connection(broker[:2])
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._unread = bytearray()
        self._sending = threading.Lock()
        greeting = json.dumps({"auth_token": broker.token, "verbose": False, "echo": False}).encode()
        self._send(b"CONNECT %b\r\n%bPING\r\n" % (greeting, b"SUB %b 1\r\n" % self._subject if listens else b""))
        while (words := self._words()) != [b"PONG"]:
            self._payload(words)

    def publish(self, payload: bytes) -> None:
        self._send(b"PUB %b %d\r\n%b\r\n" % (self._subject, len(payload), payload))

    def next(self, seconds: float | None = None) -> bytes | None:
        """None if nothing came in that time."""
        while self._unread or seconds is None or select.select([self._socket], [], [], seconds)[0]:
            payload = self._payload(self._words())
            if payload is not None:
                return payload
        return None

    def close(self) -> None:
        self._socket.close()

    def _send(self, data: bytes) -> None:
        with self._sending:
            self._socket.sendall(data)

    def _words(self) -> list[bytes]:
        while (end := self._unread.find(b"\r\n")) < 0:
            self._fill()
        return self._take(end).split()

    def _payload(self, words: list[bytes]) -> bytes | None:
        if words[0] == b"-ERR":
            raise ConnectionError(f"the ranks' broker said {b' '.join(words[1:]).decode()}")
        if words[0] == b"PING":
            self._send(b"PONG\r\n")
        return self._take(int(words[-1])) if words[0] == b"MSG" else None

    def _take(self, size: int) -> bytes:
        while len(self._unread) < size + 2:
            self._fill()
        taken = bytes(self._unread[:size])
        del self._unread[: size + 2]
        return taken

    def _fill(self) -> None:
        if not (data := self._socket.recv(1 << 16)):
            raise ConnectionError("the leader has gone")
        self._unread += data
