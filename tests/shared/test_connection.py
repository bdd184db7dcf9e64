import asyncio

import nats
import pytest
import uvloop
from processes import Services

from midspan.launcher.authority import Authority
from midspan.shared.link.credentials import AUTHORITY, CERTIFICATE, KEY
from midspan.shared.transport import event_loop
from midspan.shared.transport.bus import Bus
from midspan.shared.transport.connection import Connection


@pytest.fixture(scope="module")
def url():
    with Services() as services:
        services.broker()
        yield services.url


async def cut(connection):
    """As when the socket has died, and the reading task has yet to hear of it."""
    connection._reading_task.cancel()
    connection._transport._io_writer.transport.abort()
    await asyncio.sleep(0.01)


def test_publishing_into_a_dead_socket_loses_messages_and_nothing_else(url):
    async def publish():
        losses, heard = [], asyncio.Event()
        await (bus := Bus(losses.append)).connect(url)
        await bus.listen("echo", lambda _: heard.set())
        await bus.settle()
        await cut(bus.connection)
        async with asyncio.timeout(30):
            while not heard.is_set():
                bus.send("echo", b"")
                await bus.flush()
                await asyncio.sleep(0.01)
        await bus.connection.close()
        return losses

    assert event_loop.run(publish())


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run, event_loop.run])
def test_a_client_with_unsent_bytes_closes_on_a_dead_socket(url, run):
    async def close():
        await (connection := Connection()).connect(url, allow_reconnect=False)
        await cut(connection)
        await connection.publish("unsent", b"")
        await connection.close()
        return connection.is_closed

    assert run(close())


def test_a_caller_on_a_plain_uvloop_gets_nats_own_error_from_a_dead_socket(url):
    async def publish():
        await (connection := Connection()).connect(url, allow_reconnect=False)
        await cut(connection)
        with pytest.raises(nats.errors.ConnectionClosedError):
            for _ in range(100):
                await connection.publish("unsent", b"")
                await asyncio.sleep(0.01)
        await connection.close()

    uvloop.run(publish())


def test_a_service_reaches_a_broker_over_tls(tmp_path, monkeypatch):
    authority = Authority(tmp_path / "authority")
    authority.issue(tmp_path, "broker", "127.0.0.1", days=1)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority" / AUTHORITY))

    async def echo(url):
        heard = asyncio.Queue()
        async with asyncio.timeout(30):
            await (bus := Bus()).connect(url)
            await bus.listen("echo", heard.put_nowait)
            bus.send("echo", b"hello")
            await bus.flush()
            message = await heard.get()
        await bus.connection.close()
        return message.data

    with Services() as services:
        services.broker("--tls", "--tlscert", tmp_path / CERTIFICATE, "--tlskey", tmp_path / KEY)
        assert event_loop.run(echo(services.url.replace("nats://", "tls://"))) == b"hello"
