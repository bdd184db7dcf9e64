"""What the edge's core needs from a grammar."""

from typing import NamedTuple, Protocol

MAX_RETOKENIZED_TOKENS = 2
"""Where a grammar forces text, this many tokens before it may be retokenized, so they are held back from the reader."""


class Jump(NamedTuple):
    """What a sampled token leads to by jump-forward decoding: the tokens from `first` on become `tokens`."""

    first: int
    tokens: list[int]
    after_forced: bool = False
    """They end in forced text, so the next token may merge with their end."""


class Guide(Protocol):
    """A grammar. Each method is told the tokens, so it follows rollbacks by itself."""

    @property
    def problem(self) -> str | None: ...

    def mask(self, tokens: list[int], end: int) -> bytes:
        """A bit for each token that may follow the first `end`."""

    def jump(self, tokens: list[int], end: int, sampled: list[int], settled: int, after_forced: bool) -> Jump:
        """`sampled` follows the first `end`. Adds what is forced, and may retokenize all but the first `settled`."""


def shared_length(one: list[int], other: list[int]) -> int:
    """Of their common prefix."""
    size = min(len(one), len(other))
    if one[:size] == other[:size]:
        return size
    return next(index for index in range(size) if one[index] != other[index])
