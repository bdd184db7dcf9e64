"""Rotary positions and the KV write, in one kernel; and the copy that gives a branch its context."""
# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl

from midspan.kernels.batch import BLOCK_TOKENS
from midspan.kernels.cuda.pdl import pdl_options, wait_for_inputs
from midspan.kernels.cuda.step import CudaInputs
from midspan.kernels.kv_cache import MAX_CODE, kv_scales
from midspan.kernels.ops import Attending

HEADS_AT_ONCE, COPIED_AT_ONCE = 16, 2048


def turn_and_write(
    op: Attending, frequencies: torch.Tensor, cache: torch.Tensor, step: CudaInputs, opened: torch.Tensor
) -> torch.Tensor:
    """From contiguous rows in the form of `Part.OPEN` to the turned queries, [rows, heads, head_dim]."""
    queries, half = opened.new_empty(len(opened), op.heads, op.head_dim), len(frequencies)
    all_heads, rest = opened.shape[1] // op.head_dim, op.head_dim - 2 * half
    _turn_and_write[len(opened), triton.cdiv(all_heads, HEADS_AT_ONCE)](
        opened, frequencies, step.places, queries, cache[0], cache[-1], *kv_scales(op, cache), float(op.rotary.scale),
        op.heads, op.kv_heads, all_heads, rest, half, cache.stride(1), MAX_CODE,
        HEADS_AT_ONCE, triton.next_power_of_2(max(1, rest)), triton.next_power_of_2(half),
        **pdl_options(opened.device),
    )  # fmt: skip
    if len(step.copies):
        # Only the tokens before a branch's own are copied, so it can come after every row's write.
        width = cache.stride(1)
        _inherit[len(step.copies), triton.cdiv(BLOCK_TOKENS * width, COPIED_AT_ONCE), len(cache)](
            cache, step.copies, cache.shape[1], width, BLOCK_TOKENS, COPIED_AT_ONCE
        )
    return queries


@triton.jit
def _turn_and_write(
    opened: tl.tensor, frequencies: tl.tensor, places: tl.tensor, queries: tl.tensor,
    keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, ALL_HEADS: tl.constexpr, REST: tl.constexpr, HALF: tl.constexpr,
    SLOT_STRIDE: tl.constexpr, MAX_CODE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A head is a REST that is not turned, and then the low and the high HALF of its pairs."""
    wait_for_inputs(PDL)
    row, size = tl.program_id(0).to(tl.int64), REST + 2 * HALF
    heads = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    position, slot = tl.load(places + 2 * row), tl.load(places + 2 * row + 1).to(tl.int64)
    is_query, is_turned, exists = heads < HEADS, heads < HEADS + KV_HEADS, heads < ALL_HEADS
    rests, pairs = tl.arange(0, REST_BLOCK)[None, :], tl.arange(0, HALF_BLOCK)[None, :]
    sources = opened + (row * ALL_HEADS + heads) * size
    rest = tl.load(sources + rests, exists & (rests < REST), 0.0).to(tl.float32)
    low = tl.load(sources + REST + pairs, exists & (pairs < HALF), 0.0).to(tl.float32)
    high = tl.load(sources + REST + HALF + pairs, exists & (pairs < HALF), 0.0).to(tl.float32)

    angles = position.to(tl.float32) * tl.load(frequencies + pairs, pairs < HALF, 0.0)
    cos, sin = tl.cos(angles) * scale, tl.sin(angles) * scale
    low, high = tl.where(is_turned, low * cos - high * sin, low), tl.where(is_turned, high * cos + low * sin, high)
    _store_heads(queries + (row * HEADS + heads) * size, is_query, rest, low, high, REST, HALF)

    kv_heads, is_cached = (heads - HEADS) % KV_HEADS, (heads >= HEADS) & exists & (slot >= 0)
    if key_scales is not None:
        peaks = tl.maximum(tl.max(tl.abs(rest), 1), tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1))
        scales, scale_places = peaks[:, None] / MAX_CODE, slot * (SLOT_STRIDE // 4) + kv_heads
        tl.store(tl.where(is_turned, key_scales + scale_places, value_scales + scale_places), scales, is_cached)
        scales = tl.where(scales > 0, scales, 1.0)
        rest, low, high = tl.floor(rest / scales + 0.5), tl.floor(low / scales + 0.5), tl.floor(high / scales + 0.5)
    cached = slot * SLOT_STRIDE + kv_heads * size
    _store_heads(tl.where(is_turned, keys + cached, values + cached), is_cached, rest, low, high, REST, HALF)


@triton.jit
def _store_heads(
    targets: tl.tensor, wanted: tl.tensor, rest: tl.tensor, low: tl.tensor, high: tl.tensor,
    REST: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    rests, pairs = tl.arange(0, rest.shape[1])[None, :], tl.arange(0, low.shape[1])[None, :]
    if REST > 0:
        tl.store(targets + rests, rest, wanted & (rests < REST))
    tl.store(targets + REST + pairs, low, wanted & (pairs < HALF))
    tl.store(targets + REST + HALF + pairs, high, wanted & (pairs < HALF))


@triton.jit
def _inherit(
    cache: tl.tensor, copies: tl.tensor, slots: tl.tensor, width: tl.tensor, TOKENS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    copy, places = copies + 3 * tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    half = cache + tl.program_id(2).to(tl.int64) * slots * width
    source, target = tl.load(copy).to(tl.int64) * TOKENS * width, tl.load(copy + 1).to(tl.int64) * TOKENS * width
    inherited = places < tl.load(copy + 2) * width
    tl.store(half + target + places, tl.load(half + source + places, inherited), inherited)
