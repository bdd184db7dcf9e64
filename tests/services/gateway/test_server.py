"""Connections that never ask, ask slowly, or never read, on a server with a short patience."""

import asyncio
import contextlib
import socket

import pytest
import uvloop
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from midspan.services.gateway import server

PATIENCE = 0.3
MEGABYTE = b"x" * (1 << 20)


async def app(scope, receive, send):
    async def pieces():
        while True:
            yield MEGABYTE
            await asyncio.sleep(0)

    path, body = scope["path"], b"done"
    if path == "/echo":
        with contextlib.suppress(ClientDisconnect):
            body = await Request(scope, receive).body()
    elif path == "/slow":
        await asyncio.sleep(2.5 * PATIENCE)
    elif path == "/large":
        body = 16 * MEGABYTE
    await (StreamingResponse(pieces()) if path == "/endless" else Response(body))(scope, receive, send)


def head(path, *lines):
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: localhost", *lines, "\r\n"]).encode()


@pytest.fixture
def run(monkeypatch, caplog):
    """Runs `talk(connect, state)` against a server, which must log no error."""

    async def serve(talk):
        listener, running, writers = socket.create_server(("127.0.0.1", 0)), server.Server(app), []

        async def connect(data=b""):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writers.append(writer)
            writer.write(data)
            return reader, writer

        serving = asyncio.create_task(running.serve_on(listener))
        try:
            return await asyncio.wait_for(talk(connect, running), 20)
        finally:
            for writer in writers:
                writer.transport.abort()
            serving.cancel()
            await asyncio.wait([serving])

    def run(talk, patience=PATIENCE):
        monkeypatch.setattr(server, "IDLE_SECONDS", patience)
        return uvloop.run(serve(talk))

    yield run
    assert not caplog.get_records("call")


async def until_closed(reader):
    received = b""
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            received += data
    return received


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


def test_a_connection_that_asks_nothing_is_closed_however_it_keeps_busy(run):
    async def replies(connect, first, drip):
        reader, writer = await connect(first)
        closed = asyncio.create_task(until_closed(reader))
        while not (await asyncio.wait([closed], timeout=PATIENCE / 10))[0]:
            if not writer.is_closing():
                writer.write(drip)
        return closed.result().count(b"200 OK")

    async def talk(connect, _):
        unfinished, unread_body = b"GET / HTTP/1.1\r\nX: ", head("/", "Content-Length: 1000000")
        silent, idle = (b"", b""), (head("/"), b"")
        ways = silent, (unfinished, b"a"), idle, (head("/") + unfinished, b"a"), (unread_body, b"a")
        return await asyncio.gather(*(replies(connect, *way) for way in ways))

    assert run(talk) == [0, 0, 1, 1, 1]


def test_a_slow_answer_is_not_cut_off_and_its_connection_serves_again(run):
    async def talk(connect, _):
        reader, writer = await connect(head("/slow"))
        first = await reader.readuntil(b"done")
        writer.write(head("/"))
        return first + await reader.readuntil(b"done")

    assert run(talk).count(b"200 OK") == 2


def test_a_peer_that_stops_reading_is_dropped_and_one_that_reads_slowly_is_not(run):
    async def talk(connect, state):
        for path in ("/large", "/endless"):
            await connect(head(path))
        reader, _ = await connect(head("/large"))
        await reader.readuntil(b"\r\n\r\n")
        for _ in range(8):
            await asyncio.sleep(PATIENCE / 3)
            last = await reader.readexactly(2 << 20)
        await until(lambda: not state.connections and not state.requests)
        return last

    assert run(talk) == 2 * MEGABYTE


def test_headers_have_a_limit(run):
    async def talk(connect, _):
        within, _ = await connect(head("/", "Cookie: " + "a" * 60_000))
        past, _ = await connect(b"GET / HTTP/1.1\r\nX: " + b"a" * server.MAX_HEADER_BYTES)
        return await within.readline(), await past.readline()

    assert run(talk, patience=60) == (b"HTTP/1.1 200 OK\r\n", b"HTTP/1.1 400 Bad Request\r\n")


def test_an_offer_of_http_2_as_java_makes_it_keeps_its_body(run):
    async def talk(connect, _):
        offer = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AA"
        reader, _ = await connect(head("/echo", *offer, "Content-Length: 5") + b"hello")
        return await reader.readuntil(b"hello")

    assert run(talk, patience=60).startswith(b"HTTP/1.1 200")


def test_a_malformed_body_closes_the_connection_before_or_after_the_answer(run):
    async def talk(connect, _):
        chunked = head("/", "Transfer-Encoding: chunked")
        early, _ = await connect(chunked + b"nonsense\r\n")
        late, writer = await connect(chunked)
        await late.readuntil(b"done")
        writer.write(b"nonsense\r\n")
        return (await until_closed(early))[:12], await until_closed(late)

    assert run(talk, patience=60) == (b"HTTP/1.1 400", b"")
