"""Requests at and past each limit, with the memory of the scheduler and the gateway capped."""

import contextlib
import json
import resource
import socket
import urllib.error
import urllib.request

import psutil
import pytest
from processes import cluster, eventually

from midspan import Client, MidspanError

pytestmark = [pytest.mark.timeout(90), pytest.mark.skipif(not psutil.LINUX, reason="needs prlimit")]
KV_TOKENS = 4096
SHORT = {"prompt": "Hello", "max_tokens": 3}


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return {"structured_outputs": {"json": schema}}


def wide(words):
    return {"structured_outputs": {"json": {"enum": [f"word{number:06}" for number in range(words)]}}}


@contextlib.contextmanager
def open_files(count):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > before[1]:
        pytest.skip(f"needs {count} open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.fixture(scope="module")
def running(tiny):
    with contextlib.ExitStack() as stack:
        with open_files(1024):  # As in most shells.
            running = stack.enter_context(cluster(tiny, gateway=True, kv_cache_tokens=KV_TOKENS))
        for name in ("scheduler", "gateway"):
            process = psutil.Process(running.processes[name].pid)
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + (512 << 20),) * 2)
        yield running


@pytest.fixture
def client(running):
    with Client(running.settings.broker_url) as client:
        yield client
        assert client.generate(**SHORT).usage.completion_tokens == 3 and not client.status()["recoveries"]


AT_AND_PAST = {
    "prompt": (lambda size: {"prompt": None, "prompt_token_ids": [7] * size}, KV_TOKENS - 1, KV_TOKENS, "no room"),
    "text": (lambda size: {"prompt": " word" * size}, KV_TOKENS - 1, 200_000, "tokens or more"),
    "bytes": (lambda size: {"prompt": " " * size}, 100_000, 1 << 20, "the broker carries"),
    "n": (lambda size: {"n": size}, 128, 129, "128"),
    "beams": (lambda size: {"beam_width": size}, 32, 33, "32"),
    "stops": (lambda size: {"stop": [f"{at:a>256}" for at in range(size)]}, 32, 33, "32"),
    "stop": (lambda size: {"stop": "a" * size}, 256, 257, "256"),
    "schema size": (wide, 8000, 12_000, "131072"),
    "schema depth": (nested, 20, 400, "deep|recursion"),
    "tools": (
        lambda size: {
            "prompt": None,
            "messages": [{"role": "user", "content": "Hi"}],
            "tools": [{"type": "function", "function": {"name": f"t{at}"}} for at in range(size)],
        },
        8,
        513,
        "512",
    ),
}


@pytest.mark.parametrize("limit", AT_AND_PAST)
def test_a_request_within_a_limit_is_served_and_one_past_it_is_refused(client, limit):
    request, within, past, cause = AT_AND_PAST[limit]
    assert client.generate(**SHORT | request(within)).usage.completion_tokens
    with pytest.raises(MidspanError, match=cause):
        client.generate(**SHORT | request(past))


def test_connections_past_the_limit_get_503_until_some_close(running, client):
    def ask():
        body = json.dumps(SHORT).encode()
        try:
            return urllib.request.urlopen(f"{running.settings.http_url}/v1/completions", body, 10).status
        except urllib.error.HTTPError as error:
            return error.code

    with open_files(5000), contextlib.ExitStack() as held:
        for count, status in ((4000, 200), (100, 503)):
            for _ in range(count):
                held.enter_context(socket.create_connection(running.settings.http_address))
            assert ask() == status
    eventually(lambda: ask() == 200, 10)
