"""What each kind of cache group needs of its blocks. All counts and indices are of logical blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from midspan.kernels.batch import BLOCK_TOKENS, blocks_for
from midspan.shared.split.cache_groups import first_held_block

LOOKAHEAD_TOKENS = 16
"""A sequence gets its next block this many tokens early, so that the plan is there before the edge needs it."""
NEVER = 2**31
"""A position that no sequence reaches."""


class CacheSpec(Protocol):
    def first_held(self, written: int) -> int:
        """The blocks before this one are never read again once `written` tokens have their KV."""

    def next_free_at(self, written: int) -> int:
        """The lowest count of written tokens at which `first_held` is higher than it is now."""

    def peak(self, length: int) -> int:
        """The most blocks that a sequence must hold at one time in order to fill `length` of them."""

    def longest_hit(self, is_cached: Callable[[int], bool], limit: int) -> int:
        """The longest prefix, up to `limit`, after which a sequence can go on with the blocks that are cached."""


class FullAttention:
    def first_held(self, written: int) -> int:
        return 0

    def next_free_at(self, written: int) -> int:
        return NEVER

    def peak(self, length: int) -> int:
        return length

    def longest_hit(self, is_cached: Callable[[int], bool], limit: int) -> int:
        return next((index for index in range(limit) if not is_cached(index)), limit)


@dataclass(frozen=True)
class SlidingWindow:
    window: int

    def first_held(self, written: int) -> int:
        return first_held_block(written, self.window)

    def next_free_at(self, written: int) -> int:
        return (self.first_held(written) + 1) * BLOCK_TOKENS + self.window

    def peak(self, length: int) -> int:
        # The next block is granted while the window still ends up to LOOKAHEAD_TOKENS before it. That also covers the
        # few tokens that a grammar holds back, by which the reported count trails the edge's.
        return min(length, blocks_for(self.window + LOOKAHEAD_TOKENS) + 1)

    def longest_hit(self, is_cached: Callable[[int], bool], limit: int) -> int:
        hit = limit
        for index in reversed(range(limit)):
            if index < self.first_held(hit * BLOCK_TOKENS):
                break
            if not is_cached(index):
                hit = index
        return hit


def spec_of(window: int) -> CacheSpec:
    return SlidingWindow(window) if window else FullAttention()
