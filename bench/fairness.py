"""A short chat's first token beside one caller who asks for far more than the cluster can run at once."""

import asyncio
import contextlib
import random
import statistics
import time
from collections.abc import AsyncIterator, Callable, Iterator

from midspan.bench.cases import Case
from midspan.bench.own import private_cluster
from midspan.shared.clients.client import AsyncClient
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import MAX_CHOICES
from midspan.shared.split.deployment import Deployment

CHATS = 20
CHAT_TOKENS = 32, 4
"""A short chat, and what is left of one whose system prompt is in the prefix cache."""
MAX_PAUSE_SECONDS = 0.1


async def _first_tokens(client: AsyncClient, tokens: int, vocabulary: int) -> list[float]:
    """In ms, of chats that come at random moments."""
    times = []
    for _ in range(CHATS):
        await asyncio.sleep(random.uniform(0, MAX_PAUSE_SECONDS))
        prompt = random.choices(range(vocabulary // 4, vocabulary), k=tokens)
        began = time.perf_counter()
        await client.generate(prompt_token_ids=prompt, max_tokens=1, temperature=0)
        times.append(1000 * (time.perf_counter() - began))
    return times


@contextlib.asynccontextmanager
async def _crowding(client: AsyncClient, case: Case, vocabulary: int, max_running: int) -> AsyncIterator[None]:
    prompts = case.prompts(vocabulary)
    ids: list[str] = []
    if case.kind == "stored":
        ids = [await client.submit(prompt_token_ids=prompt, ignore_eos=True) for prompt in prompts]
        answers = []
    else:
        answers = [asyncio.create_task(client.generate(prompt_token_ids=prompts[0], n=case.streams, ignore_eos=True))]
    while (await client.status())["running"] < min(case.streams, max_running):
        for answer in answers:
            if answer.done():
                answer.result()
                raise MidspanError(f"{case.name} ended before all its choices ran")
        await asyncio.sleep(0.01)
    yield
    if not (await client.status())["running"]:
        raise MidspanError(f"in {case.name}, the crowd reached the end of the context")
    for answer in answers:
        answer.cancel()
    for id in reversed(ids):
        await client.cancel(id)
    while (await client.status())["running"]:
        await asyncio.sleep(0.05)


@contextlib.contextmanager
def crowd(case: Case, deployment: Deployment) -> Iterator[Callable[[], dict[str, float]]]:
    """The crowd is one request of that many choices, or that many stored jobs."""
    if case.kind == "choices" and case.streams > MAX_CHOICES:
        raise MidspanError(f"{case.name}: a request has {MAX_CHOICES} choices at most")
    vocabulary = deployment.config.vocab_size

    async def run() -> dict[str, float]:
        figures = {}
        async with AsyncClient(cluster.settings.client_url) as client:
            for tokens in CHAT_TOKENS:
                idle = statistics.median(await _first_tokens(client, tokens, vocabulary))
                async with _crowding(client, case, vocabulary, deployment.settings.max_running):
                    crowded = await _first_tokens(client, tokens, vocabulary)
                figures[f"idle_ms_of_{tokens}"] = idle
                figures[f"median_ratio_of_{tokens}"] = statistics.median(crowded) / idle
                figures[f"worst_ratio_of_{tokens}"] = max(crowded) / idle
        return figures

    with private_cluster(deployment.settings) as cluster:
        yield lambda: asyncio.run(run())
