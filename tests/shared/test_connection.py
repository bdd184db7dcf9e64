import asyncio

import pytest
import uvloop
from processes import Services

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

    assert uvloop.run(publish())


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_client_with_unsent_bytes_closes_on_a_dead_socket(url, run):
    async def close():
        await (connection := Connection()).connect(url, allow_reconnect=False)
        await cut(connection)
        await connection.publish("unsent", b"")
        await connection.close()
        return connection.is_closed

    assert run(close())
