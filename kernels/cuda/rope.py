"""RoPE and the KV write, in one kernel."""
# mypy: allow-untyped-decorators

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from midspan.kernels.batch import BLOCK_TOKENS
from midspan.kernels.cuda.pdl import pdl_options, wait_for_inputs
from midspan.kernels.cuda.step import CudaInputs
from midspan.kernels.kv_cache import MAX_CODE, kv_scales
from midspan.kernels.primitives import CacheSpec, Rope

HEADS_AT_ONCE = 16


class Rotation(NamedTuple):
    op: Rope
    frequencies: torch.Tensor


def rope_and_write(
    spec: CacheSpec | None,
    lane: torch.Tensor | None,
    group: int,
    rotation: Rotation | None,
    step: CudaInputs,
    queries: torch.Tensor,
    *halves: torch.Tensor,
) -> torch.Tensor:
    """Returns the queries, rotated. It rotates the keys too, and writes them and any values to the lane.

    Each input may be some of a wider tensor's columns. There may be no query heads, no rotation, or no cache.
    """
    head_dim = rotation.op.head_dim if rotation else spec.head_dim if spec else 0
    # With no rotation a head still goes as two halves, which keeps the blocks small.
    half = len(rotation.frequencies) if rotation else head_dim // 2
    rest = head_dim - 2 * half
    heads = queries.shape[1] // head_dim
    kv_heads = spec.kv_heads if spec else 0
    all_heads = heads + len(halves) * kv_heads
    out = queries.new_empty(queries.shape)
    keys, values = (halves[0], halves[-1]) if halves else (queries, queries)
    cached = (lane[0], lane[-1], *kv_scales(spec, lane)) if spec and lane is not None else (None,) * 4
    _rope_and_write[len(queries), triton.cdiv(all_heads, HEADS_AT_ONCE)](
        queries if heads else keys, keys, values, queries.stride(0), keys.stride(0), values.stride(0),
        out if heads else None, *cached, step.places, step.blocks, group,
        rotation.frequencies if rotation else None, float(rotation.op.scale) if rotation else 1.0,
        heads, kv_heads, all_heads, rest, half, step.groups, BLOCK_TOKENS, 0 if lane is None else lane.stride(1),
        MAX_CODE, HEADS_AT_ONCE, triton.next_power_of_2(max(1, rest)), triton.next_power_of_2(max(1, half)),
        **pdl_options(queries.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["group"])
def _rope_and_write(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    query_stride: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor, out: tl.tensor,
    key_cache: tl.tensor, value_cache: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    places: tl.tensor, blocks: tl.tensor, group: tl.tensor, frequencies: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, ALL_HEADS: tl.constexpr, REST: tl.constexpr, HALF: tl.constexpr,
    GROUPS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, SLOT_STRIDE: tl.constexpr, MAX_CODE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Heads count through the queries, the keys and the values. Each is a REST, then the two HALFs of its pairs."""
    SIZE: tl.constexpr = REST + 2 * HALF
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(places + 3 * row)
    heads = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    is_query = heads < HEADS
    is_rotated = heads < HEADS + KV_HEADS
    exists = heads < ALL_HEADS
    kv_heads = tl.where(is_rotated, heads - HEADS, heads - HEADS - KV_HEADS)
    sources = tl.where(
        is_rotated, keys + row * key_stride + kv_heads * SIZE, values + row * value_stride + kv_heads * SIZE
    )
    sources = tl.where(is_query, queries + row * query_stride + heads * SIZE, sources)
    rests = tl.arange(0, REST_BLOCK)[None, :]
    pairs = tl.arange(0, HALF_BLOCK)[None, :]
    if frequencies is not None:
        angles = position.to(tl.float32) * tl.load(frequencies + pairs, pairs < HALF, 0.0)
        cos = tl.cos(angles) * scale
        sin = tl.sin(angles) * scale
    if key_cache is not None:
        table = tl.load(places + 3 * row + 1)
        own_slot = tl.load(places + 3 * row + 2).to(tl.int64)
        block = tl.load(blocks + table + position // BLOCK_TOKENS * GROUPS + group, table >= 0, -1).to(tl.int64)

    wait_for_inputs(PDL)
    rest = tl.load(sources + rests, exists & (rests < REST), 0.0).to(tl.float32)
    low = tl.load(sources + REST + pairs, exists & (pairs < HALF), 0.0).to(tl.float32)
    high = tl.load(sources + REST + HALF + pairs, exists & (pairs < HALF), 0.0).to(tl.float32)
    if frequencies is not None:
        rotated_low = tl.where(is_rotated, low * cos - high * sin, low)
        high = tl.where(is_rotated, high * cos + low * sin, high)
        low = rotated_low
    if out is not None:
        _store_heads(out + (row * HEADS + heads) * SIZE, is_query, rest, low, high, REST, HALF)

    if key_cache is not None:
        slot = tl.where(own_slot >= 0, own_slot, block * BLOCK_TOKENS + position % BLOCK_TOKENS)
        is_cached = (heads >= HEADS) & exists & (block >= 0)
        if key_scales is not None:
            peaks = tl.maximum(tl.max(tl.abs(rest), 1), tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1))
            scales = peaks[:, None] / MAX_CODE
            scale_places = slot * (SLOT_STRIDE // 4) + kv_heads
            tl.store(tl.where(is_rotated, key_scales + scale_places, value_scales + scale_places), scales, is_cached)
            scales = tl.where(scales > 0, scales, 1.0)
            rest = tl.floor(rest / scales + 0.5)
            low = tl.floor(low / scales + 0.5)
            high = tl.floor(high / scales + 0.5)
        cached = slot * SLOT_STRIDE + kv_heads * SIZE
        targets = tl.where(is_rotated, key_cache + cached, value_cache + cached)
        _store_heads(targets, is_cached, rest, low, high, REST, HALF)


@triton.jit
def _store_heads(
    targets: tl.tensor, wanted: tl.tensor, rest: tl.tensor, low: tl.tensor, high: tl.tensor,
    REST: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    rests = tl.arange(0, rest.shape[1])[None, :]
    pairs = tl.arange(0, low.shape[1])[None, :]
    if REST > 0:
        tl.store(targets + rests, rest, wanted & (rests < REST))
    tl.store(targets + REST + pairs, low, wanted & (pairs < HALF))
    tl.store(targets + REST + HALF + pairs, high, wanted & (pairs < HALF))
