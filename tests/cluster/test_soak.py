"""200 clients of every kind, with faults. `./test -n 0 -s tests/cluster/test_soak.py --soak-minutes 30` runs longer."""

import asyncio
import json
import random
import statistics
import time
from collections import Counter, defaultdict

import psutil
import pytest
from processes import cluster, eventually

from midspan import AsyncClient, Client, MidspanError

CLIENTS = 200
SECONDS_BETWEEN_FAULTS = 45
KINDS = ["short"] * 4 + ["long", "schema", "cancel", "slow"]


def request_of(kind, chance):
    tokens = chance.randrange(500, 2000) if kind == "long" else chance.randrange(1, 40)
    request = {"prompt_token_ids": chance.choices(range(10, 40_000), k=tokens), "max_tokens": chance.randrange(1, 40)}
    if kind != "schema":
        return request | {"ignore_eos": True} | ({"max_tokens": 2000} if kind == "cancel" else {})
    schema = {"type": "object", "properties": {"n": {"const": chance.randrange(100)}}, "required": ["n"]}
    return request | {"structured_outputs": {"json": schema | {"additionalProperties": False}}, "max_tokens": 40}


async def ask(client, kind, request):
    deltas, stream = [], client.stream(**request)
    async for delta in stream:
        deltas.append(delta)
        if kind == "cancel":
            return await stream.aclose()
        await asyncio.sleep(0.1 * (kind == "slow"))
    assert [(one.seq, one.finished) for one in deltas] == [(at, at == len(deltas) - 1) for at in range(len(deltas))]
    if kind == "schema":
        number = request["structured_outputs"]["json"]["properties"]["n"]["const"]
        assert json.loads("".join(one.text for one in deltas)) == {"n": number}
    else:
        assert sum(len(choice.token_ids) for one in deltas for choice in one.choices) == request["max_tokens"]
    return None


@pytest.mark.timeout(0)
def test_every_request_is_answered_once_and_nothing_is_left_over(tiny, pytestconfig):
    seconds, answered, sizes = 60 * pytestconfig.getoption("soak_minutes") or 6, Counter(), defaultdict(list)

    async def keep_asking(client, chance):
        while time.monotonic() < end:
            async with asyncio.timeout(300):
                try:
                    await ask(client, kind := chance.choice(KINDS), request_of(kind, chance))
                    answered[kind] += 1
                except MidspanError as error:
                    assert error.message.startswith("cannot reach NATS"), "only a job that was never sent may fail"
                    await asyncio.sleep(0.05)

    async def disturb():
        """The scheduler's death would end streams, and a process that is killed shows no leak. So one worker lasts."""
        began = time.monotonic()
        for turn in range(max(1, int(seconds // SECONDS_BETWEEN_FAULTS))):
            await asyncio.sleep(began + turn * SECONDS_BETWEEN_FAULTS + 2 - time.monotonic())
            for name in ("scheduler", "edge"):
                sizes[name].append(psutil.Process(running.processes[name].pid).memory_info().rss >> 20)
            (victim := running.processes[("cloud", "nats-server", "relay")[turn % 3]]).kill()
            while victim in running.processes.values():
                await asyncio.sleep(0.2)
                running.restart_dead()

    async def soak():
        async with AsyncClient(running.settings.broker_url) as client:
            await asyncio.gather(disturb(), *(keep_asking(client, random.Random(seed)) for seed in range(CLIENTS)))

    with cluster(tiny, rtt_ms=2, kv_cache_tokens=16384) as running, Client(running.settings.broker_url) as client:
        end = time.monotonic() + seconds
        asyncio.run(soak())
        eventually(lambda: (status := client.status())["kv_free_tokens"] == status["kv_cache_tokens"], 60)
        assert set(answered) == set(KINDS) and client.status()["recoveries"] and not client.status()["waiting"]
        processes = [psutil.Process(process.pid) for process in running.processes.values()]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(3)
        idle = (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / 3
    print(f"\n{answered.total()} requests: {dict(answered)}; {idle:.1%} of a core when idle; MiB: {dict(sizes)}")
    assert idle < 0.2
    for series in (series for series in sizes.values() if len(series) >= 8):
        quarter = len(series) // 4
        assert statistics.median(series[-quarter:]) < 1.05 * statistics.median(series[quarter : 2 * quarter])
