"""Compiles a worker's CUDA kernels and captures its graphs at start, so that no request waits for that."""

from array import array
from collections.abc import Iterator

import torch

from midspan.kernels.batch import Batch, Span, blocks_for, branch, narrowed
from midspan.kernels.cuda.made_up_steps import run_made_up
from midspan.kernels.cuda.step import BUCKETS, SHORT_SPAN
from midspan.kernels.draw import Draw
from midspan.kernels.ops import Logits
from midspan.shared.compute import Compute
from midspan.shared.costs import doublings
from midspan.shared.settings import Settings

FAR_CONTEXT = 4096
"""Long enough for attention to split it."""
DRAWS = Draw(), Draw(temperature=1.0), Draw(temperature=1.0, top_p=0.9, top_k=40)


def warm_up_card(compute: Compute) -> None:
    """Call it once the KV cache is allocated, since graphs hold its address. It writes block 0."""
    for ops, stage in zip(compute.ops, compute.stages, strict=True):
        for batch in _batches(compute.deployment.settings):
            # A tail with no layers is sent the sampled rows alone.
            run_made_up(compute.backend, ops, stage, batch if stage.layers else narrowed(batch))
    for draw in DRAWS if isinstance(compute.ops[-1][-1], Logits) else ():
        logits = torch.zeros(2, compute.deployment.config.vocab_size, device=compute.backend.device)
        for rows in (1, 2):
            compute.backend.sample(logits, [draw] * rows)
    compute.backend.wait()


def _batches(settings: Settings) -> Iterator[Batch]:
    """The largest come first, so that the smaller graphs fit in the memory that those took."""
    table = array("i", [0]) * blocks_for(FAR_CONTEXT + settings.step_tokens)
    for rows in reversed(doublings(settings.step_tokens)):
        if rows > SHORT_SPAN:
            yield [Span(0, rows, 1, table)]
            yield [Span(FAR_CONTEXT, rows, 1, table)]
    for rows in sorted({min(bucket, settings.step_tokens) for bucket in BUCKETS}, reverse=True):
        yield [Span(0, 1, 1, table)] * rows
        if rows > 1 and settings.speculate != "off":
            yield [*[Span(0, 1, 1, table)] * (rows - 1), branch(table, 1, 0)]
