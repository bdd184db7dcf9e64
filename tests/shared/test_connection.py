"""A client's connection to a real broker."""

import asyncio

import pytest
from processes import Services

from midspan.shared.transport.connection import Connection


@pytest.mark.parametrize("call", ["request", "flush"])
def test_a_cancellation_is_never_lost_at_whichever_turn_of_the_loop_it_comes(call):
    async def lost_turns():
        await (connection := Connection()).connect(services.url)
        await connection.subscribe("echo", cb=answer)
        calls = {"request": lambda: connection.request_alone("echo", b"a", 5, None), "flush": connection.flush}
        lost = []
        for turns in list(range(40)) * 5:
            task = asyncio.create_task(calls[call]())
            for _ in range(turns):
                await asyncio.sleep(0)
            was_running = task.cancel()
            await asyncio.wait([task])
            if was_running and not task.cancelled():
                lost.append(turns)
        await connection.close()
        return lost

    async def answer(message):
        await message.respond(b"b")

    with Services() as services:
        services.broker()
        assert asyncio.run(lost_turns()) == []
