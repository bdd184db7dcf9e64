"""A Unix socket between an edge and a cloud of one host and one user, which carries messages on the event loop."""

import asyncio
import contextlib
import os
import secrets
import socket
import struct
from collections.abc import Callable

from midspan.shared.link.parser import MAX_MESSAGE_BYTES
from midspan.shared.link.rendezvous import RENDEZVOUS_SECONDS, Rendezvous

MAX_UNSENT_BYTES = 4 * MAX_MESSAGE_BYTES
READ_BYTES = 64 << 10
HUNG_UP = "the other end hung up"
_LENGTH = struct.Struct("<I")
_PEER = struct.Struct("iII")
"""As SO_PEERCRED gives it: the process, the user and the group."""


def accept_edge(store: Rendezvous, willing: bool) -> socket.socket | None:
    """The cloud's side. None unless both ends are willing, and are one user's, in one network namespace."""
    if not willing:
        store.set("socket", "")
        return None
    name = f"\0midspan-{secrets.token_hex(16)}"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(name)
        server.listen()
        server.settimeout(RENDEZVOUS_SECONDS)
        store.set("socket", name)
        if not store.get("dialled"):
            return None
        while True:
            connection, _ = server.accept()
            if _is_own_users(connection):
                return connection
            connection.close()


def dial_cloud(store: Rendezvous, willing: bool) -> socket.socket | None:
    """The edge's side."""
    name = store.get("socket") if willing else b""
    if name.startswith(b"\0midspan-"):
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(RENDEZVOUS_SECONDS)
        if connection.connect_ex(name) == 0 and _is_own_users(connection):
            store.set("dialled", "yes")
            return connection
        connection.close()
    store.set("dialled", "")
    return None


def _is_own_users(connection: socket.socket) -> bool:
    _, user, _ = _PEER.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))
    return bool(user == os.geteuid())


class MessageSocket:
    """Each message follows its length. The loop calls the handlers, and `on_message` may raise ValueError.

    It is no asyncio transport, since those hold a write back until the loop's next turn, and a stage may come first.
    """

    def __init__(
        self,
        connection: socket.socket,
        loop: asyncio.AbstractEventLoop,
        on_message: Callable[[bytes], None],
        on_break: Callable[[str], None],
    ) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._loop = loop
        self._on_message = on_message
        self._on_break = on_break
        self._unread = bytearray()
        self._unsent = bytearray()
        self._is_open = True

    def start(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.add_reader, self._socket, self.read)

    def write(self, *messages: bytes) -> None:
        """Never blocks. What the socket has no room for goes later."""
        was_idle = not self._unsent
        for message in messages:
            self._unsent += _LENGTH.pack(len(message)) + message
        if len(self._unsent) > MAX_UNSENT_BYTES:
            self._break("the other end reads nothing")
        elif was_idle:
            self._send()
            if self._unsent:
                self._loop.call_soon_threadsafe(self._send_when_ready)

    def _send(self) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                del self._unsent[: self._socket.send(self._unsent)]
        except OSError:
            self._break(HUNG_UP)

    def _send_when_ready(self) -> None:
        if self._is_open:
            self._send()
        if self._is_open and self._unsent:
            self._loop.add_writer(self._socket, self._send_when_ready)
        elif self._is_open:
            self._loop.remove_writer(self._socket)

    def read(self) -> None:
        try:
            data = self._socket.recv(READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._break(HUNG_UP)
        self._unread += data
        try:
            while self._is_open and (message := self._take_message()) is not None:
                self._on_message(message)
        except ValueError as error:
            self._break(str(error))

    def _take_message(self) -> bytes | None:
        if len(self._unread) < _LENGTH.size:
            return None
        (size,) = _LENGTH.unpack_from(self._unread)
        if size > MAX_MESSAGE_BYTES:
            raise ValueError(f"a message of {size} bytes came, and the limit is {MAX_MESSAGE_BYTES}")
        end = _LENGTH.size + size
        if len(self._unread) < end:
            return None
        message = bytes(self._unread[_LENGTH.size : end])
        del self._unread[:end]
        return message

    def _break(self, reason: str) -> None:
        if self._is_open:
            self.close()
            self._on_break(reason)

    def close(self) -> None:
        """Any thread may call this."""
        if self._is_open:
            self._is_open = False
            self._loop.call_soon_threadsafe(self._close)

    def _close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()
