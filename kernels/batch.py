"""A flat ragged batch: which rows belong to which sequence, and where their KV lives."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import TypeAlias

from msgspec import Struct

BLOCK_TOKENS = 32
ELSEWHERE = -1
"""In place of a block that another rank has."""
MAX_BRANCHES = 8
"""In one batch. Each has a spare block, past those that the scheduler gives out."""


class Chunk(Struct, frozen=True, gc=False):
    """Consecutive rows of one sequence from position `start`, of which the last `sampled` need logits."""

    start: int
    rows: int
    sampled: int
    blocks: "array[int]"
    source: int | None = None
    """Of a branch. At each layer, once the other spans have written, its row's block is copied from this one."""

    @property
    def is_branch(self) -> bool:
        return self.source is not None


Batch: TypeAlias = Sequence[Chunk]


def branch(blocks: "array[int]", position: int, spare: int) -> Chunk:
    """One row that sees a sequence's tokens before `position`, and leaves its KV alone."""
    own = blocks[: position // BLOCK_TOKENS + 1]
    source, own[-1] = own[-1], spare
    return Chunk(position, 1, 1, own, source)


def sampled_rows(batch: Batch) -> list[int]:
    ends = accumulate(chunk.rows for chunk in batch)
    return [row for chunk, end in zip(batch, ends, strict=True) for row in range(end - chunk.sampled, end)]


def narrowed(batch: Batch) -> list[Chunk]:
    """Of the sampled rows alone."""
    chunks = (chunk for chunk in batch if chunk.sampled)
    return [
        Chunk(one.start + one.rows - one.sampled, one.sampled, one.sampled, one.blocks, one.source) for one in chunks
    ]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
