"""Which of a checkpoint's tensors make up each of a transformers model's.

transformers renames some as it loads them, and stacks experts. We learn how from a random model that it has saved.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch

from midspan.kernels.primitives import Weight
from midspan.shared.loader.weights import Weights
from midspan.shared.protocol.errors import MidspanError

Sources: TypeAlias = Mapping[str, Sequence[Sequence[str]]]
"""For each tensor of the model, the ways that it may be stored. Each way lists tensors that lie end to end in it."""
FINGERPRINT = 4
"""So many random numbers tell a tensor from all others."""


def learn_sources(held: Mapping[str, torch.Tensor], saved: Mapping[str, torch.Tensor], base_prefix: str) -> Sources:
    by_start = {_start(tensor.flatten()[:FINGERPRINT]): name for name, tensor in saved.items()}
    pieces = {name: _pieces(name, tensor.flatten(), saved, by_start) for name, tensor in held.items()}
    tied: dict[tuple[str, ...], list[str]] = {}
    for name, own in pieces.items():
        tied.setdefault(own, []).append(name)
    sources = {}
    for name, own in pieces.items():
        ways = [(name,), own, *((other,) for other in tied[own])]
        # A checkpoint of the base model, as GPT-2's is, lacks the first part of each name.
        sources[name] = ways + [tuple(one.removeprefix(f"{base_prefix}.") for one in way) for way in ways]
    return sources


def _start(numbers: torch.Tensor) -> tuple[float, ...]:
    return tuple(numbers.tolist())


def _pieces(
    name: str, rest: torch.Tensor, saved: Mapping[str, torch.Tensor], by_start: Mapping[tuple[float, ...], str]
) -> tuple[str, ...]:
    if name in saved and torch.equal(saved[name].flatten(), rest):
        return (name,)
    pieces = []
    while len(rest):
        piece = by_start.get(_start(rest[:FINGERPRINT]))
        if not piece or not torch.equal(saved[piece].flatten(), rest[: saved[piece].numel()]):
            raise ValueError(f"transformers rearranges {name} as it loads it")
        pieces.append(piece)
        rest = rest[saved[piece].numel() :]
    return tuple(pieces)


def find_pieces(weights: Weights, ways: Sequence[Sequence[str]], shape: Sequence[int]) -> list[Weight]:
    """Downloads their files, and reads none of them."""
    way = next((way for way in ways if weights.entry(way[0])), ways[1])
    if len(way) == 1:
        return [weights.stored(way[0], *shape or (1,))]
    pieces = []
    for name in way:
        entry = weights.entry(name)
        pieces.append(weights.stored(name, *(entry.shape[:-1] if entry else ()), shape[-1]))
    if sum(math.prod(piece.shape) for piece in pieces) != math.prod(shape):
        raise MidspanError(f"{way[0]} and its like do not make up the {list(shape)} that config.json implies")
    return pieces
