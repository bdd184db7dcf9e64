"""A flat ragged batch: each row's position, its KV slot, and the row that it follows."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

BLOCK_TOKENS = 32
ELSEWHERE = -1
"""In place of a block that another rank has."""
MAX_BRANCHES = 8
"""In one step."""

CacheGroups: TypeAlias = tuple[int, ...]
"""Each cache group's sliding window, or 0 for full attention. A sequence has blocks of its own in each group."""
FULL_ATTENTION: CacheGroups = (0,)


class Chunk(Struct, frozen=True, gc=False):
    """Consecutive rows of one sequence from position `start`, of which the last `sampled` need logits.

    With G cache groups, `blocks[i * G + g]` is group g's block for the positions from `i * BLOCK_TOKENS`.
    No kernel touches a block that lies wholly behind the first row's window.
    """

    start: int
    rows: int
    sampled: int
    blocks: "array[int]"
    slot: int | None = None
    """Where a branch of a draft tree keeps its KV during the step. Other rows' slots follow from `blocks`."""
    parent: "Chunk | None" = None
    """The branch that this one follows, earlier in the batch. With None it follows the sequence's own token."""

    @property
    def is_branch(self) -> bool:
        return self.slot is not None

    @property
    def end(self) -> int:
        return self.start + self.rows

    @property
    def path(self) -> list[int]:
        """The slots of the last tokens that a branch sees, which are off its table: its ancestors' and its own."""
        if self.slot is None:
            return []
        return [*self.parent.path, self.slot] if self.parent else [self.slot]


Batch: TypeAlias = Sequence[Chunk]


def branch(blocks: "array[int]", position: int, slot: int, parent: Chunk | None = None) -> Chunk:
    """One row that sees a sequence's earlier tokens, and leaves its KV alone."""
    return Chunk(position, 1, 1, blocks, slot, parent)


def in_group(batch: Batch, group: int, groups: int) -> Batch:
    """With one cache group's block tables alone."""
    return batch if groups == 1 else [replace(chunk, blocks=chunk.blocks[group::groups]) for chunk in batch]


def sampled_rows(batch: Batch) -> list[int]:
    ends = accumulate(chunk.rows for chunk in batch)
    return [row for chunk, end in zip(batch, ends, strict=True) for row in range(end - chunk.sampled, end)]


def sampled_chunks(batch: Batch) -> list[Chunk]:
    """The batch of the sampled rows alone."""
    return [replace(chunk, start=chunk.end - chunk.sampled, rows=chunk.sampled) for chunk in batch if chunk.sampled]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
