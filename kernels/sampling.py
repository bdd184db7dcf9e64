"""How a token is sampled from a row of logits, and the noise that decides it.

The noise depends on the key and the token alone, so a sample comes out the same in any batch and on any
back end. Token t waits -log(1 - u) / probability, where u is hash(key, t) scaled into (0, 1), and the
shortest wait wins. Ties at the edge of top-k or top-p are all kept.
"""

from typing import NamedTuple

BROKEN = -1
"""Sampled from a row that holds NaN or has no finite maximum."""

_MASK = 2**64 - 1


class SamplingParams(NamedTuple):
    key: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0


GREEDY = SamplingParams()


def sampling_key(seed: int, choice: int, position: int) -> int:
    key = 0
    for part in (seed, choice, position):
        # SplitMix64's step.
        key = ((key ^ part) + 0x9E3779B97F4A7C15) & _MASK
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        key = (key ^ key >> 27) * 0x94D049BB133111EB & _MASK
        key ^= key >> 31
    return key
