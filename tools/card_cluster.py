"""Starts a real cluster on a made-up model, keeps some of its logits, and times it from a client's side."""

import asyncio
import random
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

from midspan.launcher.cluster import Cluster
from midspan.shared.clients.client import AsyncClient
from midspan.shared.config.settings import Settings
from midspan.shared.split.deployment import Deployment
from midspan.shared.transport.ports import free_port

PLACES = "head", "uplink", "cloud", "downlink", "tail"
CHECKED_TOKENS = 12
CHECKED_LOGITS = 256
CHECKED_PROMPTS = (300,), (5, 33, 70), tuple(range(20, 44))
"""The lengths of prompts that are sent together. Each size of batch has kernels of its own."""


class Workload(NamedTuple):
    prompt_tokens: int = 128
    new_tokens: int = 192
    streams: int = 64
    prefill_tokens: int = 2048
    rounds: int = 3


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logits: list[list[float]]
    """For each of `tokens`, those of the first CHECKED_LOGITS ids."""


class _Cluster(Cluster):
    def __init__(self, settings: Settings, edge_device: str) -> None:
        super().__init__(settings)
        self._overrides["edge"]["device"] = edge_device


def serve(model: Path, workload: Workload, edge_device: str, **changes: Any) -> tuple[dict[str, Any], list[Answer]]:
    """The figures, and answers to compare with the reference."""
    settings = Settings(
        model=str(model),
        nats_port=free_port(),
        data_dir=model.parent / "jobs",
        # A made-up model repeats itself, so speculation would flatter it.
        speculate="off",
        step_tokens=workload.prefill_tokens,
        **changes,
    )
    vocabulary = Deployment(settings).config.vocab_size
    began = time.perf_counter()
    with _Cluster(settings, edge_device):
        figures = {"start_s": time.perf_counter() - began}
        measured, answers = asyncio.run(_Driver(settings.client_url, vocabulary).run(workload))
    return figures | measured, answers


class _Driver:
    def __init__(self, url: str, vocabulary: int) -> None:
        self._client = AsyncClient(url)
        self._vocabulary = vocabulary
        self._random = random.Random()

    async def run(self, workload: Workload) -> tuple[dict[str, Any], list[Answer]]:
        async with self._client:
            figures: dict[str, Any] = {"first_request_ms": await self._first_token_ms(workload.prompt_tokens)}
            answers = []
            for lengths in CHECKED_PROMPTS:
                answers += await asyncio.gather(*map(self._answer, lengths))
            rounds = range(workload.rounds)
            samples = {
                "decode_tokens_per_s": [await self._decode_rate(workload, 1) for _ in rounds],
                "prefill_ms": [await self._first_token_ms(workload.prefill_tokens) for _ in rounds],
                "streams_tokens_per_s": [await self._decode_rate(workload, workload.streams) for _ in rounds],
            }
            figures |= {name: statistics.median(values) for name, values in samples.items()}
            figures["decode_step_ms"] = await self._timeline(workload.prompt_tokens, workload.new_tokens // 2)
            figures["prefill_step_ms"] = await self._timeline(workload.prefill_tokens, 1)
            return figures | {"samples": samples, "status": await self._client.status()}, answers

    def _prompt(self, length: int) -> list[int]:
        """No two are alike, so the prefix cache never helps."""
        return self._random.choices(range(self._vocabulary), k=length)

    async def _answer(self, length: int) -> Answer:
        reply = await self._client.generate(
            prompt_token_ids=(prompt := self._prompt(length)),
            max_tokens=CHECKED_TOKENS,
            temperature=0,
            ignore_eos=True,
            include=["logits"],
            select_token_ids=list(range(CHECKED_LOGITS)),
        )
        return Answer(prompt, reply.choices[0].token_ids, reply.choices[0].logits or [])

    async def _timeline(self, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
        """The median time that one request's steps spend in each place."""
        reply = await self._client.generate(
            prompt_token_ids=self._prompt(prompt_tokens),
            max_tokens=new_tokens,
            temperature=0,
            ignore_eos=True,
            include=["steps"],
        )
        steps = reply.steps or []
        spans = {place: [getattr(step, place) for step in steps] for place in PLACES}
        medians = {place: statistics.median(end - start for start, end in own) for place, own in spans.items()}
        return medians | {"steps": len(steps)}

    async def _token_times(self, prompt_tokens: int, new_tokens: int) -> list[float]:
        times: list[float] = []
        prompt = self._prompt(prompt_tokens)
        async for delta in self._client.stream(
            prompt_token_ids=prompt, max_tokens=new_tokens, temperature=0, ignore_eos=True
        ):
            times += [time.perf_counter()] * len(delta.choices[0].token_ids)
        return times

    async def _first_token_ms(self, prompt_tokens: int) -> float:
        began = time.perf_counter()
        return 1e3 * ((await self._token_times(prompt_tokens, 1))[0] - began)

    async def _decode_rate(self, workload: Workload, streams: int) -> float:
        """Tokens a second in all, from when the last stream has its first token until the last has ended."""
        every = await asyncio.gather(
            *(self._token_times(workload.prompt_tokens, workload.new_tokens) for _ in range(streams))
        )
        began = max(times[0] for times in every)
        ended = max(times[-1] for times in every)
        return sum(one > began for times in every for one in times) / (ended - began)
