"""A layer's KV cache as one torch tensor, of floats or of int8. A latent has keys, and no values of its own.

Floats are [keys and values, slot, head, dimension].
int8 is [keys and values, slot, byte]. A slot has each head's codes, and then a float32 scale for each head.
"""

import torch

from midspan.kernels.ops import Attending, Attention

MAX_CODE = 127
ALIGNMENT = 16
"""Of each int8 slot, so that a thread can load that many bytes at once."""


def cache_shape(op: Attending, slots: int, dtype: torch.dtype) -> tuple[int, ...]:
    halves = 2 if isinstance(op, Attention) else 1
    if dtype != torch.int8:
        return halves, slots, op.kv_heads, op.head_dim
    return halves, slots, _round_up(op.kv_heads * (op.head_dim + torch.float32.itemsize), ALIGNMENT)


def codes_of(op: Attending, cache: torch.Tensor) -> torch.Tensor:
    """Of an int8 cache: a view, [keys and values, slot, head, dimension]."""
    return torch.unflatten(cache[..., : op.kv_heads * op.head_dim], 2, (op.kv_heads, op.head_dim))


def scales_of(op: Attending, cache: torch.Tensor) -> torch.Tensor:
    """Of an int8 cache: a view, [keys and values, slot, head]."""
    return cache.view(torch.float32)[..., -op.kv_heads :]


def kv_scales(op: Attending, cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | tuple[None, None]:
    """The keys' and the values', if the cache is int8."""
    if cache.dtype != torch.int8:
        return None, None
    scales = scales_of(op, cache)
    return scales[0], scales[-1]


def write_slots(op: Attending, cache: torch.Tensor, slots: torch.Tensor, heads: torch.Tensor) -> None:
    """Takes [keys and values, slot, head, dimension]."""
    if cache.dtype != torch.int8:
        cache[:, slots] = heads
        return
    scales = heads.float().abs().amax(3, keepdim=True) / MAX_CODE
    codes_of(op, cache)[:, slots] = (heads / scales.where(scales > 0, 1)).round().to(torch.int8)
    scales_of(op, cache)[:, slots] = scales[..., 0]


def read_slots(op: Attending, cache: torch.Tensor, slots: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    held = cache[:, slots]
    if cache.dtype != torch.int8:
        return held
    return (codes_of(op, held) * scales_of(op, held)[..., None]).to(dtype)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
