"""Sampling in plain torch: the definition that other back ends' samplers are tested against."""

import torch

from midspan.kernels.sampling import BROKEN, SamplingParams


def _scramble(x: torch.Tensor) -> torch.Tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ x >> 16


def waits(tokens: torch.Tensor, low: torch.Tensor | int, high: torch.Tensor | int) -> torch.Tensor:
    """Each token's at a probability of 1, under the key that has these two halves."""
    noise = _scramble(_scramble(tokens + low & 0xFFFFFFFF) ^ high)
    return -torch.log1p((noise.double() + 0.5) / -(2**32))


def sample_row(logits: torch.Tensor, params: SamplingParams) -> int:
    if not logits.max().isfinite():
        return BROKEN
    if params.temperature == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / params.temperature).exp()
    if 0 < params.top_k < len(logits):
        weights[weights < weights.topk(params.top_k).values[-1]] = 0
    if params.top_p < 1:
        ordered = weights.sort(descending=True).values
        mass = ordered.cumsum(0)
        weights[weights < ordered[torch.searchsorted(mass, params.top_p * mass[-1])]] = 0
    weights[weights < params.min_p] = 0
    return int((weights / waits(torch.arange(len(logits)), params.key & 0xFFFFFFFF, params.key >> 32)).argmax())
