"""A flat ragged batch: which rows belong to which sequence, and where their KV lives."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import TypeAlias

from msgspec import Struct

BLOCK_TOKENS = 32
ELSEWHERE = -1
"""In place of a block that another rank has."""
MOST_BRANCHES = 8
"""In one batch. Each has a spare block, past those that the scheduler gives out."""


class Span(Struct, frozen=True, gc=False):
    """Consecutive rows of one sequence from position `start`, of which the last `sampled` need logits."""

    start: int
    rows: int
    sampled: int
    blocks: "array[int]"
    source: int | None = None
    """Of a branch. At each layer, once the other spans have written, its row's block is copied from this one."""


Batch: TypeAlias = Sequence[Span]


def branch(blocks: "array[int]", position: int, spare: int) -> Span:
    """One row that sees a sequence's tokens before `position`, and leaves its KV alone."""
    own = blocks[: position // BLOCK_TOKENS + 1]
    source, own[-1] = own[-1], spare
    return Span(position, 1, 1, own, source)


def sampled_rows(batch: Batch) -> list[int]:
    ends = accumulate(span.rows for span in batch)
    return [row for span, end in zip(batch, ends, strict=True) for row in range(end - span.sampled, end)]


def narrowed(batch: Batch) -> list[Span]:
    """Of the sampled rows alone."""
    spans = (span for span in batch if span.sampled)
    return [Span(one.start + one.rows - one.sampled, one.sampled, one.sampled, one.blocks, one.source) for one in spans]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
