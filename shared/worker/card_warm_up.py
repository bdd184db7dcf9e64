"""Compiles a worker's CUDA kernels and captures its graphs at start, so that no request waits for that."""

from array import array
from collections.abc import Iterator

import torch

from midspan.kernels.batch import Batch, Chunk, blocks_for, branch, narrowed
from midspan.kernels.cuda.made_up_steps import run_made_up
from midspan.kernels.cuda.step import BUCKETS, SHORT_SPAN
from midspan.kernels.ops import Logits
from midspan.kernels.sampling import SamplingParams
from midspan.shared.config.settings import Settings
from midspan.shared.cost_model.costs import doublings
from midspan.shared.runner.model_runner import ModelRunner

FAR_CONTEXT = 4096
"""Long enough for attention to split it."""
DRAWS = SamplingParams(), SamplingParams(temperature=1.0), SamplingParams(temperature=1.0, top_p=0.9, top_k=40)


def warm_up_card(runner: ModelRunner) -> None:
    """Call it once the KV cache is allocated, since graphs hold its address. It writes block 0."""
    for ops, stage in zip(runner.ops, runner.stages, strict=True):
        for batch in _batches(runner.deployment.settings):
            # A tail with no layers is sent the sampled rows alone.
            run_made_up(runner.backend, ops, stage, batch if stage.layers else narrowed(batch))
    for draw in DRAWS if isinstance(runner.ops[-1][-1], Logits) else ():
        logits = torch.zeros(2, runner.deployment.config.vocab_size, device=runner.backend.device)
        for rows in (1, 2):
            runner.backend.sample(logits, [draw] * rows)
    runner.backend.wait()


def _batches(settings: Settings) -> Iterator[Batch]:
    """The largest come first, so that the smaller graphs fit in the memory that those took."""
    table = array("i", [0]) * blocks_for(FAR_CONTEXT + settings.step_tokens)
    for rows in reversed(doublings(settings.step_tokens)):
        if rows > SHORT_SPAN:
            yield [Chunk(0, rows, 1, table)]
            yield [Chunk(FAR_CONTEXT, rows, 1, table)]
    for rows in sorted({min(bucket, settings.step_tokens) for bucket in BUCKETS}, reverse=True):
        yield [Chunk(0, 1, 1, table)] * rows
        if rows > 1 and settings.speculate != "off":
            yield [*[Chunk(0, 1, 1, table)] * (rows - 1), branch(table, 1, 0)]
