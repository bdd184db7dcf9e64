"""How a TLS link's connections come about: the edge dials, and the cloud listens."""

import contextlib
import logging
import select
import socket
import ssl
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from midspan.shared.link.congestion import keep_window_open
from midspan.shared.link.credentials import Credentials, explain
from midspan.shared.link.parser import Parser, record_of
from midspan.shared.protocol.addresses import split_address
from midspan.shared.protocol.messages import CHANNELS, PROTOCOL, Connect, Heartbeat, Hello

log = logging.getLogger(__name__)

CONNECT_SECONDS = 2.0
HANDSHAKE_SECONDS = 10.0
DEAD_PATH_SECONDS = 2.0
"""And four round trips. TCP backs off for minutes on a dead path, where a new connection is made as soon as it can."""
ABANDONED_SECONDS = 60.0
MAX_CALLERS, MAX_CALLERS_FROM_A_HOST = 256, 32
"""Of those that have not yet proved who they are."""
HELLO_BYTES, WELCOME_BYTES = 1024, 64 << 10


class Welcome(msgspec.Struct):
    problem: str | None
    heartbeat: bytes = b""


class Refused(OSError):
    """A cloud that has been started again gives its heartbeat, since the leaf node may be slow to notice."""

    def __init__(self, reason: str, heartbeat: bytes) -> None:
        super().__init__(reason)
        self.heartbeat = heartbeat


class _Greeter:
    def __init__(self, connection: ssl.SSLSocket) -> None:
        self._connection = connection
        self._deadline = time.monotonic() + HANDSHAKE_SECONDS

    def fill(self, view: memoryview) -> None:
        while view:
            self._connection.settimeout(max(self._deadline - time.monotonic(), 0.001))
            if not (count := self._connection.recv_into(view)):
                raise OSError("the other end hung up")
            view = view[count:]

    def read(self, kind: Any, most_bytes: int) -> Any:
        parser = Parser(self, kind, most_bytes)
        return parser.message(parser.header())


def _tune(connection: socket.socket, patience: float) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * patience))
    keep_window_open(connection)
    connection.settimeout(HANDSHAKE_SECONDS)


def dial(credentials: Credentials, site: str, order: Connect) -> list[ssl.SSLSocket]:
    """A connection for each channel. Raises OSError with the cause."""

    def connect(channel: int) -> ssl.SSLSocket:
        (host, port), began = split_address(order.address or ""), time.monotonic()
        with socket.create_connection((host, port), CONNECT_SECONDS) as plain:
            # Longer than this, it was a lost packet and not the path.
            _tune(plain, DEAD_PATH_SECONDS + 4 * (taken if (taken := time.monotonic() - began) < 1 else 0.25))
            connection = credentials.context.wrap_socket(plain, server_hostname=host)
        connections.append(connection)
        connection.sendall(record_of(Hello(PROTOCOL, site, channel, order)))
        if (welcome := _Greeter(connection).read(Welcome, WELCOME_BYTES)).problem:
            raise Refused(f"dialling {order.address}: the cloud says: {welcome.problem[:200]!r}", welcome.heartbeat)
        return connection

    connections: list[ssl.SSLSocket] = []
    try:
        credentials.refresh()
        with ThreadPoolExecutor(len(CHANNELS)) as threads:
            return list(threads.map(connect, CHANNELS))
    except (OSError, ValueError) as error:
        for connection in connections:
            connection.close()
        if isinstance(error, Refused):
            raise
        raise OSError(f"dialling {order.address}: {explain(error, 'cloud')}") from None


class Listener:
    """Calls `on_call` when a site has made all of an epoch's connections, and `on_change` for new credentials."""

    on_call: Callable[[str, Connect, list[ssl.SSLSocket]], None]
    on_change: Callable[[], None]

    def __init__(
        self, server: socket.socket, credentials: Credentials, sites: Mapping[str, Callable[[], Heartbeat]]
    ) -> None:
        self._server = server
        self._credentials = credentials
        self._sites = sites
        self._lock = threading.Lock()
        self._callers: Counter[str] = Counter()
        self._halves: dict[str, tuple[int, dict[int, ssl.SSLSocket]]] = {}
        self._complaints: set[str] = set()
        self._complained = time.monotonic()

    def run(self) -> None:
        self._server.setblocking(False)
        poll = select.poll()
        poll.register(self._server, select.POLLIN)
        while True:
            calling = poll.poll(1000)
            try:
                if self._credentials.refresh():
                    self.on_change()
            except OSError as error:
                self._complain(f"the earlier certificates stay in use: {error}")
            try:
                if calling:
                    self._admit(*self._server.accept())
            except OSError:
                time.sleep(0.01)  # The caller has gone, or no file can be opened.

    def _admit(self, plain: socket.socket, address: tuple[str, int]) -> None:
        with self._lock:
            if self._callers.total() >= MAX_CALLERS or self._callers[address[0]] >= MAX_CALLERS_FROM_A_HOST:
                return plain.close()
            self._callers[address[0]] += 1
        return threading.Thread(target=self._answer, args=(plain, address[0]), daemon=True).start()

    def _answer(self, plain: socket.socket, host: str) -> None:
        connection = plain
        try:
            _tune(plain, ABANDONED_SECONDS)
            connection = self._credentials.context.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
            connection.do_handshake()
            hello = _Greeter(connection).read(Hello, HELLO_BYTES)
            problem = self._vet(hello, _name_in(connection))
            if problem:
                connection.sendall(record_of(Welcome(problem)))
                raise ValueError(problem)
            if (own := self._sites[hello.site]()).instance in hello.order.instances:
                connection.sendall(record_of(Welcome(None)))
                self._pair(hello, connection)
            else:
                connection.sendall(record_of(Welcome("it has been started again", msgspec.msgpack.encode(own))))
                _linger(connection)
        except (OSError, ValueError) as error:
            self._complain(f"refused a caller at {host}: {explain(error, 'edge')}")
            _linger(connection)
        finally:
            with self._lock:
                self._callers -= Counter([host])

    def _vet(self, hello: Hello, name: str) -> str | None:
        if hello.protocol != PROTOCOL:
            return f"its protocol version is {hello.protocol}, but the cloud's is {PROTOCOL}"
        if hello.site != name:
            return f"the certificate is for the site {name!r}, not {hello.site[:64]!r}"
        return None if name in self._sites else f"the site {name!r} is not among its --sites"

    def _pair(self, hello: Hello, connection: ssl.SSLSocket) -> None:
        """A connection that is let go of is closed."""
        with self._lock:
            epoch, found = self._halves.get(hello.site, (-1, {}))
            if hello.order.epoch < epoch:
                return
            found = (found if hello.order.epoch == epoch else {}) | {hello.channel: connection}
            self._halves[hello.site] = hello.order.epoch, found
            if len(found) < len(CHANNELS):
                return
            del self._halves[hello.site]
        self.on_call(hello.site, hello.order, [found[channel] for channel in CHANNELS])

    def _complain(self, text: str) -> None:
        """A caller tries again and again, so each complaint is made once a minute, and few in all."""
        if (now := time.monotonic()) - self._complained > 60:
            self._complaints, self._complained = set(), now
        if text not in self._complaints and len(self._complaints) < 32:
            self._complaints.add(text)
            log.warning("%s", text)


def _name_in(connection: ssl.SSLSocket) -> str:
    certificate: Any = connection.getpeercert()
    return str(dict(pair for part in certificate["subject"] for pair in part).get("commonName"))


def _linger(connection: socket.socket) -> None:
    """Closing with bytes unread would send a reset, which can overtake the alert that names the cause."""
    with connection, contextlib.suppress(OSError):
        connection.settimeout(0.5)
        connection.shutdown(socket.SHUT_WR)
        for _ in range(4):
            if not connection.recv(65536):
                break
