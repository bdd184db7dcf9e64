"""Callers share the running places and the queue, through real processes."""

import asyncio
import contextlib

import pytest
from processes import cluster, eventually, raw_request

from midspan import AsyncClient, Client, MidspanError

ENDLESS = {"prompt": "Hello", "ignore_eos": True}
CHAT = {"prompt": "Hi", "max_tokens": 4, "ignore_eos": True, "timeout_ms": 60_000}


@pytest.fixture(scope="module")
def url(tiny):
    # With this delay, no answer reaches the end of the context within a test.
    with cluster(tiny, max_running=2, max_waiting=6, request_timeout=1, rtt_ms=30, speculate="off") as running:
        yield running.settings.broker_url


@contextlib.asynccontextmanager
async def crowd(url, requests):
    async with AsyncClient(url) as client:
        tasks, choices = [], 0
        for request in requests:
            tasks.append(asyncio.create_task(client.generate(**ENDLESS, **request)))
            choices += request.get("n", 1)
            while (status := await client.status())["running"] + status["waiting"] < choices:
                assert not tasks[-1].done()
        yield client, tasks
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        while (status := await client.status())["running"] + status["waiting"]:
            await asyncio.sleep(0.02)


@pytest.mark.parametrize(
    "requests",
    [[{"n": 128, "priority": -1000}], [{"user": "a"}] * 8, [{"id": f"file/{line}"} for line in range(8)]],
    ids=["choices", "user", "group"],
)
def test_a_chat_passes_a_caller_who_has_filled_the_places_and_the_queue(url, requests):
    async def run():
        async with crowd(url, requests) as (client, tasks):
            assert (await client.generate(**CHAT)).usage.completion_tokens == 4
            assert not any(task.done() for task in tasks)
            with pytest.raises(MidspanError, match="the queue is full"):
                await client.generate(**ENDLESS, **requests[0] | {"id": "file/more"})

    asyncio.run(run())


def test_a_better_priority_takes_a_place_in_a_full_queue_and_then_among_the_running(url):
    async def run():
        async with crowd(url, [{"priority": 100}] * 8) as (client, tasks):
            assert (await client.generate(**CHAT)).usage.completion_tokens == 4
            assert [task.done() for task in tasks] == [False] * 7 + [True]
            assert tasks[-1].exception().code == "overloaded"

    asyncio.run(run())


def test_a_plain_request_that_never_gets_a_place_times_out(url):
    async def run():
        async with crowd(url, [{}, {}]):
            return await asyncio.to_thread(raw_request, url, "midspan.v1.generate", ENDLESS)

    assert asyncio.run(run())["error"] == {"code": "timeout", "message": "the job made no progress for 1 seconds"}


def test_a_chat_displaces_a_stored_job_whose_answer_stays_the_same(url):
    job = {"prompt": "Hello", "max_tokens": 40, "seed": 1, "ignore_eos": True}
    with Client(url) as client:
        ids = [client.submit(**job) for _ in range(2)]
        eventually(lambda: client.status()["running"] == 2)
        client.generate(**CHAT)
        first, second = (eventually(lambda id=id: client.result(id)) for id in ids)
    assert first.choices == second.choices and first.stats.preemptions + second.stats.preemptions == 1
