"""Measures a short chat's TTFT while one other caller asks for far more than the cluster can run at once."""

import asyncio
import contextlib
import random
import statistics
import time
from collections.abc import AsyncIterator, Callable, Iterator

from midspan.bench.cases import Case
from midspan.bench.cluster import private_cluster
from midspan.shared.clients.client import AsyncClient
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import MAX_CHOICES
from midspan.shared.split.deployment import Deployment

NUM_CHATS = 20
CHAT_TOKENS = (32, 4)
"""The prompt of a short chat, and what is left of it when its system prompt is in the prefix cache."""
MAX_PAUSE_SECONDS = 0.1


@contextlib.contextmanager
def fairness(case: Case, deployment: Deployment) -> Iterator[Callable[[], dict[str, float]]]:
    """The bulk work is one request with `case.streams` choices, or that many stored jobs."""
    if case.kind == "choices" and case.streams > MAX_CHOICES:
        raise MidspanError(f"{case.name}: a request has {MAX_CHOICES} choices at most")
    with private_cluster(deployment.settings) as cluster:
        yield lambda: asyncio.run(_measure(cluster.settings.client_url, case, deployment))


async def _measure(url: str, case: Case, deployment: Deployment) -> dict[str, float]:
    vocab_size = deployment.config.vocab_size
    figures = {}
    async with AsyncClient(url) as client:
        for tokens in CHAT_TOKENS:
            idle = statistics.median(await _chat_ttfts_ms(client, tokens, vocab_size))
            async with _bulk_work(client, case, vocab_size, deployment.settings.max_running):
                loaded = await _chat_ttfts_ms(client, tokens, vocab_size)
            figures[f"idle_ms_of_{tokens}"] = idle
            figures[f"median_ratio_of_{tokens}"] = statistics.median(loaded) / idle
            figures[f"worst_ratio_of_{tokens}"] = max(loaded) / idle
    return figures


async def _chat_ttfts_ms(client: AsyncClient, tokens: int, vocab_size: int) -> list[float]:
    """Sends chats one after the other, at random moments."""
    ttfts = []
    for _ in range(NUM_CHATS):
        await asyncio.sleep(random.uniform(0, MAX_PAUSE_SECONDS))
        prompt = random.choices(range(vocab_size // 4, vocab_size), k=tokens)
        began = time.perf_counter()
        await client.generate(prompt_token_ids=prompt, max_tokens=1, temperature=0)
        ttfts.append(1000 * (time.perf_counter() - began))
    return ttfts


@contextlib.asynccontextmanager
async def _bulk_work(client: AsyncClient, case: Case, vocab_size: int, max_running: int) -> AsyncIterator[None]:
    """Keeps the batch full for the length of the block, and leaves the cluster idle after it."""
    prompts = case.prompts(vocab_size)
    job_ids: list[str] = []
    request = None
    if case.kind == "stored":
        job_ids = [await client.submit(prompt_token_ids=prompt, ignore_eos=True) for prompt in prompts]
    else:
        request = asyncio.create_task(client.generate(prompt_token_ids=prompts[0], n=case.streams, ignore_eos=True))
    while await _num_running(client) < min(case.streams, max_running):
        if request and request.done():
            request.result()
            raise MidspanError(f"{case.name} ended before all its choices ran")
        await asyncio.sleep(0.01)
    yield
    if not await _num_running(client):
        raise MidspanError(f"in {case.name}, the bulk work reached the end of the context")
    if request:
        request.cancel()
    for job_id in reversed(job_ids):
        await client.cancel(job_id)
    while await _num_running(client):
        await asyncio.sleep(0.05)


async def _num_running(client: AsyncClient) -> int:
    status = await client.status()
    return int(status["running"])
