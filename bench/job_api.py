"""Midspan as a contender: a whole local cluster, timed from the client's side of the job API."""

import asyncio
import time
from collections.abc import Mapping, Sequence, Set
from typing import Any

import msgspec

from midspan.bench import texts
from midspan.bench.cases import Case, Sample, latencies_ms
from midspan.launcher.cluster import Cluster
from midspan.shared.clients.client import AsyncClient
from midspan.shared.config.settings import Settings
from midspan.shared.config.sites import SERVICES
from midspan.shared.link.encoding import BITS
from midspan.shared.link.frames import FrameShape
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Stats
from midspan.shared.split.deployment import Deployment
from midspan.shared.transport.ports import free_port

ONE_RANK = {**dict.fromkeys(("tp", "pp", "dp", "cp", "ep", "edge_tp"), 1), "disaggregate": False}


def private_cluster(
    settings: Settings, cores: Mapping[str, Set[int]] = {}, gateway: bool = False, /, **changes: object
) -> Cluster:
    own = {
        "nats_url": None,
        "nats_port": free_port(),
        "http_host": "127.0.0.1",
        "http_port": free_port(),
        "api_key": None,
        **dict.fromkeys(("data_dir", "nats_config", "certificates", "sites", "link_address", "leader")),
        "hosts": 1,
        "host_index": 0,
        "services": ",".join(SERVICES),
    }
    return Cluster(settings.model_copy(update=own | changes), cores, gateway)


class Midspan:
    def __init__(self, cluster: Cluster, deployment: Deployment, jump_forward: bool = True) -> None:
        self._settings = cluster.settings
        self._jump_forward = jump_forward
        self._vocabulary = deployment.config.vocab_size
        self._row_bytes = {wire: FrameShape.of(deployment).row_bytes_in(wire) for wire in BITS}
        self._wire = "full"
        self._stats = Stats()

    def variants(self, case: Case) -> Sequence[str]:
        return [""] if self._jump_forward or case.kind == "json" else []

    def run(self, case: Case, variant: str) -> Sample:
        if case.kind == "start":
            began = time.perf_counter()
            with private_cluster(self._settings):
                return Sample(time.perf_counter() - began)
        if case.has_text:
            requests = [msgspec.to_builtins(one) | {"jump_forward": self._jump_forward} for one in texts.requests(case)]
            return Sample.of_answers(asyncio.run(self._stream_all(requests)), self._settings.rtt_ms)
        options = {"max_tokens": case.new_tokens, "temperature": 0, "ignore_eos": True}
        streams = asyncio.run(
            self._stream_all([{"prompt_token_ids": one, **options} for one in case.prompts(self._vocabulary)])
        )
        if any(len(times) != case.new_tokens for times in streams):
            raise MidspanError(f"{case.name} does not fit in the model's context or the KV cache")
        rate = case.rate(min(times[0] for times in streams), max(times[-1] for times in streams))
        overhead = self._overhead_ms(case, 1000 * streams[0][-1]) if case.streams == 1 else None
        return Sample(rate, *latencies_ms(streams), overhead)

    def _overhead_ms(self, case: Case, total_ms: float) -> float:
        settings, stats = self._settings, self._stats
        crossings = 2 if settings.edge_layers[1] else 1
        bits = crossings * case.prompt_tokens * 8 * self._row_bytes[self._wire] if case.kind == "prefill" else 0
        transfer_ms = bits / 1000 / settings.bandwidth_mbit if settings.bandwidth_mbit else 0
        return (total_ms - stats.edge_ms - stats.cloud_ms - transfer_ms) / case.new_tokens - settings.rtt_ms

    async def _stream_all(self, requests: list[dict[str, Any]]) -> list[list[float]]:
        """For each stream, the seconds from the start to each of its tokens."""

        async def stream(request: dict[str, Any]) -> list[float]:
            times: list[float] = []
            async for delta in client.stream(**request):
                times += [time.perf_counter() - began] * len(delta.choices[0].token_ids)
                self._stats = delta.stats or self._stats
            return times

        async with AsyncClient(self._settings.client_url) as client:
            self._wire = (await client.status())["pipeline"]["chosen"]["wire"]
            began = time.perf_counter()
            return await asyncio.gather(*map(stream, requests))
