"""Cases that ask how the pipeline behaves, not who is faster. Each run gives a few named figures."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, pairwise

from midspan.bench.cases import STREAM_PROMPT, Case
from midspan.bench.crowd import crowd
from midspan.bench.own import private_cluster
from midspan.bench.planning import planning
from midspan.bench.report import percentiles
from midspan.launcher.cluster import Cluster
from midspan.shared.clients.client import AsyncClient, Client
from midspan.shared.host.machine import allowed_cores
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Reply
from midspan.shared.split.deployment import Deployment

Run = Callable[[], dict[str, float]]
MIXED_STREAMS, QUIET_TOKENS = 4, 48
SUFFIX_TOKENS = 16


def _first_token(cluster: Cluster, prompt: list[int], salt: str | None = None) -> tuple[float, Reply]:
    with Client(cluster.settings.client_url) as client:
        client.status()
        began = time.perf_counter()
        reply = client.generate(prompt_token_ids=prompt, max_tokens=1, temperature=0, cache_salt=salt)
        return 1000 * (time.perf_counter() - began), reply


@contextlib.contextmanager
def prefix(case: Case, deployment: Deployment) -> Iterator[Run]:
    """Two prompts that differ only in a short ending."""
    (shared,), salts = case.prompts(deployment.config.vocab_size), map(str, count())

    def run() -> dict[str, float]:
        salt = next(salts)
        first, again = (_first_token(cluster, shared + [ending] * SUFFIX_TOKENS, salt)[0] for ending in (0, 1))
        return {"first_ms": first, "repeated_ms": again, "speed_up": first / again}

    with private_cluster(deployment.settings, prefix_cache=True) as cluster:
        yield run


@contextlib.contextmanager
def mixed(case: Case, deployment: Deployment) -> Iterator[Run]:
    """A long prompt arrives while other streams decode."""
    (long,) = case.prompts(deployment.config.vocab_size)
    shorts = replace(case, prompt_tokens=STREAM_PROMPT, streams=MIXED_STREAMS).prompts(deployment.config.vocab_size)

    async def together() -> tuple[float, float, list[float]]:
        times: list[list[float]] = [[] for _ in shorts]

        async def decode(prompt: list[int], own: list[float]) -> None:
            async for _ in client.stream(prompt_token_ids=prompt, temperature=0, ignore_eos=True):
                own.append(time.perf_counter())
            raise MidspanError(f"in {case.name}, the streams reached the end of the context")

        async def all_reach(condition: Callable[[list[float]], bool]) -> None:
            while not all(map(condition, times)):
                for ended in (await asyncio.wait(streams, timeout=0.05))[0]:
                    ended.result()

        async with AsyncClient(cluster.settings.client_url) as client:
            streams = [asyncio.create_task(decode(*pair)) for pair in zip(shorts, times, strict=True)]
            await all_reach(lambda own: len(own) >= QUIET_TOKENS)
            began = time.perf_counter()
            await client.generate(prompt_token_ids=long, max_tokens=1, temperature=0)
            ended = time.perf_counter()
            await all_reach(lambda own: own[-1] > ended)
            for stream in streams:
                stream.cancel()
            await asyncio.wait(streams)
        gaps = [pair for own in times for pair in pairwise(own)]
        quiet = statistics.median(later - earlier for earlier, later in gaps if later < began)
        return ended - began, quiet, [later - earlier for earlier, later in gaps if later >= began and earlier <= ended]

    def run() -> dict[str, float]:
        alone, (first, quiet, busy) = _first_token(cluster, long)[0], asyncio.run(together())
        worst = percentiles(busy)["p99"]
        return {
            **{"quiet_gap_ms": 1000 * quiet, "p99_gap_ms": 1000 * worst, "gap_ratio": worst / quiet},
            **{"alone_ms": alone, "first_token_ms": 1000 * first, "first_token_ratio": 1000 * first / alone},
        }

    with private_cluster(deployment.settings, prefix_cache=False) as cluster:
        yield run


@contextlib.contextmanager
def overlap(case: Case, deployment: Deployment) -> Iterator[Run]:
    """A core and half of the layers for each site, and a link that takes as long as the slower of them."""
    config, settings, cores = deployment.config, deployment.settings, sorted(allowed_cores())
    if len(cores) < 2:
        raise MidspanError(f"{case.name} needs two cores")
    (prompt,), half = case.prompts(config.vocab_size), config.num_hidden_layers // 2
    pinned = {"edge": {cores[0]}, "cloud": {cores[-1]}}
    halves = {"edge_layers": (half // 2, half - half // 2), "threads": 1, "prefix_cache": False, "unsplit": False}
    halves["wire"] = "full"
    megabits = len(prompt) * deployment.row_bytes * 8e-6

    def compute_ms() -> float:
        """With nothing else running, in the largest chunks."""
        stats = _first_token(one_by_one, prompt)[1].stats
        assert stats
        return max(stats.edge_ms, stats.cloud_ms)

    def run() -> dict[str, float]:
        runner, taken = compute_ms(), _first_token(throttled, prompt)[0]
        share = max(runner, transfer) / taken
        return {"compute_ms": runner, "transfer_ms": transfer, "first_token_ms": taken, "share_of_slowest": share}

    alone = {"overlap": False, "chunk_tokens": settings.step_tokens, "bandwidth_mbit": None}
    with private_cluster(settings, pinned, **halves, **alone) as one_by_one:
        transfer = compute_ms()
        with private_cluster(settings, pinned, **halves, bandwidth_mbit=1000 * megabits / transfer) as throttled:
            yield run


SCENARIOS = {
    "prefix": prefix,
    "mixed": mixed,
    "overlap": overlap,
    "planning": planning,
    "choices": crowd,
    "stored": crowd,
}
