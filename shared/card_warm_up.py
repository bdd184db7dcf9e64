"""Compiles a worker's CUDA kernels and captures its graphs at start, so that no request waits for that."""

from array import array
from collections.abc import Iterator, Sequence

import torch

from midspan.kernels.batch import Batch, Span, blocks_for, branch, narrowed
from midspan.kernels.cuda.step import BUCKETS, SHORT_SPAN
from midspan.kernels.draw import Draw
from midspan.kernels.ops import Backend, Embed, Logits, Op, Program, width_of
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
            _run(compute.backend, ops, stage, batch if stage.layers else narrowed(batch))
    for draw in DRAWS if isinstance(compute.ops[-1][-1], Logits) else ():
        logits = torch.zeros(2, compute.deployment.config.vocab_size, device=compute.backend.device)
        for rows in (1, 2):
            compute.backend.sample(logits, [draw] * rows)
    compute.backend.wait()


def _run(backend: Backend, ops: Sequence[Op], stage: Program, batch: Batch) -> None:
    first, last = ops[0], ops[-1]
    rows = sum(span.rows for span in batch)
    hidden = torch.ones(rows, width_of(first), dtype=backend.dtype, device=backend.device)
    out = torch.empty_like(hidden)
    if isinstance(last, Logits):
        out = torch.empty(sum(span.sampled for span in batch), last.table.weight.shape[0], device=backend.device)
    stage.run(batch, [0] * rows if isinstance(first, Embed) else hidden, out)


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
