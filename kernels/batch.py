"""A flat ragged batch: which rows belong to which sequence, and where their KV lives."""

from array import array
from collections.abc import Sequence
from typing import TypeAlias

from msgspec import Struct

BLOCK_TOKENS = 32


class Span(Struct, frozen=True, gc=False):
    """Consecutive rows of one sequence from position `start`, of which the last `sampled` need logits."""

    start: int
    rows: int
    sampled: int
    blocks: "array[int]"


Batch: TypeAlias = Sequence[Span]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
