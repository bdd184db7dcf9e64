"""A flat ragged batch: which rows belong to which sequence, and where their KV lives."""

from array import array
from collections.abc import Sequence
from typing import TypeAlias

from msgspec import Struct

BLOCK_TOKENS = 32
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


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
