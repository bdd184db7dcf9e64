"""Midspan as a contender: a whole local cluster, timed from the client's side of the job API."""

import asyncio
import time
from collections.abc import Sequence
from itertools import pairwise

from midspan.bench.cases import Case, Sample
from midspan.cli.cluster import Cluster, free_port
from midspan.shared.client import AsyncClient
from midspan.shared.errors import MidspanError
from midspan.shared.settings import Settings


def private_cluster(settings: Settings, **changes: object) -> Cluster:
    return Cluster(settings.model_copy(update={"nats_url": None, "nats_port": free_port()} | changes))


class Midspan:
    def __init__(self, cluster: Cluster, vocabulary: int) -> None:
        self._settings = cluster.settings
        self._vocabulary = vocabulary

    def variants(self, case: Case) -> Sequence[str]:
        return [""]

    def run(self, case: Case, variant: str) -> Sample:
        if case.kind == "start":
            began = time.perf_counter()
            with private_cluster(self._settings):
                return Sample(time.perf_counter() - began)
        streams = asyncio.run(self._stream_all(case))
        return Sample(
            case.rate(min(times[0] for times in streams), max(times[-1] for times in streams)),
            [times[0] * 1000 for times in streams],
            [(later - earlier) * 1000 for times in streams for earlier, later in pairwise(times)],
        )

    async def _stream_all(self, case: Case) -> list[list[float]]:
        """For each stream, the seconds from the start to each of its tokens."""

        async def stream(prompt: list[int]) -> list[float]:
            deltas = client.stream(prompt_token_ids=prompt, max_tokens=case.new_tokens, temperature=0, ignore_eos=True)
            times = [time.perf_counter() - began async for delta in deltas for _ in delta.choices[0].token_ids]
            if len(times) != case.new_tokens:
                raise MidspanError(f"{case.name} does not fit in the model's context or the KV cache")
            return times

        prompts = case.prompts(self._vocabulary)
        async with AsyncClient(self._settings.broker_url) as client:
            await client.status()
            began = time.perf_counter()
            return await asyncio.gather(*map(stream, prompts))
