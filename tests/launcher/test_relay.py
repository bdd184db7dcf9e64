"""The relay as a process, between plain sockets. Only lower bounds on time are tested."""

import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import Services, eventually

from midspan.launcher.relay import EmulatedLink
from midspan.shared.transport.ports import free_port


@pytest.fixture
def relay():
    """Starts a relay in front of an echo server, and returns a function that makes one exchange through it."""

    def echo(connection):
        with connection:
            while data := connection.recv(65536):
                connection.sendall(data)

    def serve():
        while True:
            try:
                connection, _ = server.accept()
            except OSError:
                return
            threading.Thread(target=echo, args=[connection], daemon=True).start()

    def start(*wire, nats=False):
        def connect():
            client = socket.socket()
            return client.close() if client.connect_ex(("127.0.0.1", port)) else client

        def exchange(*pieces):
            with eventually(connect) as client:
                began = time.monotonic()
                for piece in pieces:
                    client.sendall(piece)
                    time.sleep(0.002)
                client.shutdown(socket.SHUT_WR)
                return b"".join(iter(lambda: client.recv(65536), b"")), time.monotonic() - began

        services.spawn(*EmulatedLink(*wire).command(port := free_port(), server.getsockname()[1], nats))
        return exchange

    with Services() as services, socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield start


def test_bytes_are_delayed_and_keep_their_order_under_jitter(relay):
    pieces = [random.Random(size).randbytes(size) for size in (1, 3_000_000, *range(1, 40))]
    exchange = relay(200, 150, float("inf"))
    assert exchange(*pieces)[0] == b"".join(pieces)
    assert exchange(b"a")[1] >= 0.05


def test_connections_share_the_bandwidth(relay):
    exchange, began = relay(0, 0, 8), time.monotonic()
    with ThreadPoolExecutor(2) as threads:
        assert [len(data) for data, _ in threads.map(exchange, [bytes(300_000)] * 2)] == [300_000] * 2
    assert time.monotonic() - began >= 0.6


def test_only_a_link_keys_address_is_replaced_however_it_is_cut(relay):
    address = b"\x02\x00\x00\x09\x7f\x00\x00\x02" + bytes(8)
    other, key = (b"PUB %s 18\r\n\r\n%s\r\n" % (subject, address) for subject in (b"a.up.control", b"a.down.link"))
    answer, _ = relay(0, 0, 100, nats=True)(*(bytes([byte]) for byte in b"PING\r\n" + other + key))
    assert answer.startswith(b"PING\r\n" + other + key[:-16]) and answer.endswith(key[-14:])
    assert len(answer) == len(b"PING\r\n" + other + key) and answer[-16:-14] != b"\x00\x09"
