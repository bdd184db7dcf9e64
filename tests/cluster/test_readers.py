"""Readers that are slow, stall or vanish, and requests that run out of time."""

import asyncio
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import nats
import pytest
from processes import Services, cluster, eventually, raw_request

from midspan import Client, MidspanError
from midspan.services.scheduler.outlet import WINDOW_BYTES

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


def test_a_slow_reader_gets_a_large_stream_whole(client):
    rows = []
    for delta in client.stream(**ENDLESS, max_tokens=10, include=["logits", "all_probs"]):
        time.sleep(0.45)
        rows += delta.choices[0].logits
    assert [len(row) for row in rows] == [49152] * 10


def test_a_reader_that_falls_far_behind_is_dropped(client):
    stream = client.stream(**ENDLESS, n=4, include=["logits", "all_probs"])
    with pytest.raises(MidspanError, match=r"MiB behind"):
        for _ in stream:
            time.sleep(1.1)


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


def test_time_bounds_a_plain_request_and_any_that_asks(url, client):
    assert raw_request(url, GENERATE, ENDLESS)["error"] == {
        "code": "timeout",
        "message": "the job did not finish within 2000 ms",
    }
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


def test_a_client_notices_a_missing_delta_or_part():
    def delta(seq):
        return json.dumps({"seq": seq, "finished": False}).encode(), None

    async def serve(url, messages, ready):
        async with await nats.connect(url) as connection:
            requests = await connection.subscribe(GENERATE)
            await connection.flush()
            reading = asyncio.create_task(asyncio.to_thread(ready))
            request = await requests.next_msg(20)
            for payload, headers in messages:
                await connection.publish(request.reply, payload, headers=headers)
            await reading

    parts = [(b"{", {"Midspan-Part": "1/3"}), (b"}", {"Midspan-Part": "3/3"})]
    with Services() as services, Client(services.url) as client:
        broker = services.broker()
        eventually(lambda: "Server is ready" in broker.log())
        for messages, cause in (([delta(0), delta(2)], "delta 1 of"), (parts, "part 2 of 3 was lost")):
            with pytest.raises(MidspanError, match=cause):
                asyncio.run(serve(services.url, messages, lambda: list(client.stream("a"))))
