"""Readers that are slow, stall or vanish, and requests that run out of time."""

import asyncio
import itertools
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import nats
import pytest
from processes import Services, cluster, eventually, raw_request

from midspan import AsyncClient, Choice, Client, MidspanError, Reply
from midspan.services.scheduler.jobs.response_stream import WINDOW_BYTES, ResponseStream
from midspan.shared.transport.bus import Bus

GENERATE = "midspan.v1.generate"
ENDLESS = {"prompt": "Hello", "ignore_eos": True}


@pytest.fixture(scope="module")
def url(tiny):
    # With this delay, no answer reaches the end of the context within a test.
    with cluster(tiny, reader_timeout=3, request_timeout=2, rtt_ms=10, speculate="off") as running:
        yield running.settings.broker_url


@pytest.fixture
def client(url):
    with Client(url) as client:
        yield client
        eventually(lambda: (s := client.status())["kv_free_tokens"] == s["kv_cache_tokens"] and not s["running"], 20)


def test_a_reader_that_stalls_ends_its_own_request_only(client):
    stalled, steady = client.stream(**ENDLESS), client.stream(**ENDLESS)
    next(stalled)
    eventually(lambda: next(steady) and client.status()["running"] == 2)
    eventually(lambda: next(steady) and client.status()["running"] == 1)
    with pytest.raises(MidspanError, match="acknowledged nothing for 3 seconds") as error:
        list(stalled)
    assert error.value.code == "reader_stalled" and not next(steady).finished
    steady.close()


@pytest.mark.slow
@pytest.mark.parametrize("call", ["list(client.stream(**request))", "client.generate(**request)"])
def test_a_reader_that_vanishes_frees_its_blocks(url, client, call):
    with Services() as services:
        code = f"import midspan; client, request = midspan.Client({url!r}), {ENDLESS}; {call}"
        reader = services.spawn(sys.executable, "-P", "-c", code)
        eventually(lambda: client.status()["running"])
        time.sleep(4)
        assert client.status()["running"] == 1, "a reader that waits is no stalled one, and has no time limit"
        reader.kill()
    eventually(lambda: not client.status()["running"], 20)


@pytest.mark.slow
def test_a_slow_reader_gets_a_large_stream_whole(client):
    rows = []
    for delta in client.stream(**ENDLESS, max_tokens=10, include=["logits", "all_probs"]):
        time.sleep(0.45)
        rows += delta.choices[0].logits
    assert [len(row) for row in rows] == [49152] * 10


@pytest.mark.slow
def test_slow_readers_share_one_bound_and_a_steady_one_is_left_alone(client):
    """No slow reader alone gets 64 MiB behind: each of its 40 tokens takes about 1 MiB."""

    def read_slowly(_):
        try:
            for _ in client.stream(**ENDLESS, max_tokens=40, include=["all_probs"]):
                time.sleep(0 if dropped else 1.1)
        except MidspanError as error:
            dropped.append(error)

    dropped = []
    with ThreadPoolExecutor() as pool:
        slow = pool.map(read_slowly, range(4))
        assert client.generate(**ENDLESS, max_tokens=100).usage.completion_tokens == 100
        list(slow)
    assert dropped and all(error.code == "reader_stalled" and "MiB behind" in str(error) for error in dropped)


def test_no_more_than_the_window_goes_to_a_reader_that_acknowledges_nothing(url, client):
    async def listen():
        async with await nats.connect(url) as connection:
            inbox, sizes = await connection.subscribe(connection.new_inbox()), []
            request = ENDLESS | {"ack": True, "max_tokens": 20, "include": ["logits"]}
            await connection.publish(GENERATE, json.dumps(request).encode(), inbox.subject)
            while (message := await inbox.next_msg(30)).headers:
                sizes.append(len(message.data))
            return sizes, json.loads(message.data)

    sizes, last = asyncio.run(listen())
    assert sum(sizes[:-1]) < WINDOW_BYTES <= sum(sizes) and last["error"]["code"] == "reader_stalled"


@pytest.mark.slow
def test_a_plain_request_that_makes_progress_outlasts_the_timeout(url, client):
    reply = raw_request(url, GENERATE, ENDLESS | {"max_tokens": 220})
    assert reply["usage"]["completion_tokens"] == 220 and reply["stats"]["total_ms"] > 2000


def test_time_bounds_any_request_that_asks(client):
    for request in (ENDLESS, ENDLESS | {"beam_width": 3}, {"prompt": "word " * 30000}):
        with pytest.raises(MidspanError, match="within 40 ms") as error:
            client.generate(**request, timeout_ms=40)
        assert error.value.code == "timeout"
    assert client.generate(**ENDLESS, max_tokens=2, timeout_ms=60_000).usage.completion_tokens == 2


def test_a_cancelled_search_gives_its_best_so_far(client):
    with ThreadPoolExecutor() as pool:
        search = pool.submit(client.generate, **ENDLESS, id="search", beam_width=3, n=2)
        eventually(lambda: client.status()["running"] > 1)
        assert client.cancel("search")
        first, second = search.result().choices
    assert first.finish_reason == "cancelled" and first.token_ids and first.beam_score >= second.beam_score


@pytest.mark.parametrize("lost", [{0}, {1}, {2, 3, 4}, {3, 4}, {5, 6}, {7}], ids=str)
def test_a_client_asks_again_for_whatever_was_lost(lost):
    """The messages are a delta, two deltas in three parts each, and the last delta."""
    texts = ["a", "b" * 200, "c" * 200, "d"]

    async def serve_and_read():
        await (bus := Bus()).connect(services.url)
        bus.connection._max_payload, send, numbers, responses = 200, bus.send, itertools.count(), []
        bus.send = lambda *message: next(numbers) in lost or send(*message)

        def generate(message):
            responses.append(response := ResponseStream(bus, message.reply, True))
            for seq, text in enumerate(texts):
                response.send(Reply(id="x", seq=seq, finished=seq == 3, choices=[Choice(0, text, [], None)]))
            assert response.sent == 8

        def acknowledge(message):
            ack = json.loads(message.data)
            responses[0].acknowledge(ack["messages"], ack.get("resume") and message.reply)
            if message.reply and not ack.get("resume"):
                send(message.reply, json.dumps({"id": "x", "has_job": True, "sent": 8}).encode())

        await bus.listen(GENERATE, generate)
        await bus.listen("midspan.v1.ack", acknowledge)
        await bus.settle()
        async with bus.connection, AsyncClient(services.url) as client:
            return [delta.text async for delta in client.stream("a")]

    with Services() as services:
        services.broker()
        assert asyncio.run(serve_and_read()) == texts
