"""Rotary positions and the KV write, in one kernel; and the copy that gives a branch its context."""
# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl

from midspan.kernels.batch import BLOCK_TOKENS
from midspan.kernels.cuda.pdl import pdl_options, wait_for_inputs
from midspan.kernels.cuda.step import Step
from midspan.kernels.ops import Attending

HEADS_AT_ONCE, COPIED_AT_ONCE = 16, 2048


def turn_and_write(
    op: Attending, frequencies: torch.Tensor, cache: torch.Tensor, step: Step, opened: torch.Tensor
) -> torch.Tensor:
    """From contiguous rows in the form of `Part.OPEN` to the turned queries, [rows, heads, head_dim]."""
    queries, half = opened.new_empty(len(opened), op.heads, op.head_dim), len(frequencies)
    all_heads, rest = opened.shape[1] // op.head_dim, op.head_dim - 2 * half
    _turn_and_write[len(opened), triton.cdiv(all_heads, HEADS_AT_ONCE)](
        opened, frequencies, step.places, queries, cache[0], cache[-1], float(op.rotary.scale),
        op.heads, op.kv_heads, all_heads, rest, half,
        HEADS_AT_ONCE, triton.next_power_of_2(rest), triton.next_power_of_2(half), **pdl_options(opened.device),
    )  # fmt: skip
    if len(step.copies):
        # Only the tokens before a branch's own are copied, so it can come after every row's write.
        width = op.kv_heads * op.head_dim
        _inherit[len(step.copies), triton.cdiv(BLOCK_TOKENS * width, COPIED_AT_ONCE), len(cache)](
            cache, step.copies, cache.shape[1], width, BLOCK_TOKENS, COPIED_AT_ONCE
        )
    return queries


@triton.jit
def _turn_and_write(
    opened: tl.tensor, frequencies: tl.tensor, places: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, ALL_HEADS: tl.constexpr, REST: tl.constexpr, HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(PDL)
    row, size = tl.program_id(0).to(tl.int64), REST + 2 * HALF
    heads = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    position, slot = tl.load(places + 2 * row), tl.load(places + 2 * row + 1).to(tl.int64)
    is_query, is_turned = heads < HEADS, heads < HEADS + KV_HEADS
    stored = is_query | ((heads < ALL_HEADS) & (slot >= 0))
    sources = opened + (row * ALL_HEADS + heads) * size
    cached = (slot * KV_HEADS + heads - HEADS) * size
    targets = tl.where(is_turned, keys + cached, values + (cached - KV_HEADS * size))
    targets = tl.where(is_query, queries + (row * HEADS + heads) * size, targets)
    if REST > 0:
        plain = tl.arange(0, REST_BLOCK)[None, :]
        tl.store(targets + plain, tl.load(sources + plain, stored & (plain < REST)), stored & (plain < REST))

    pairs = tl.arange(0, HALF_BLOCK)
    angles = position.to(tl.float32) * tl.load(frequencies + pairs, pairs < HALF, 0.0)
    cos, sin = (tl.cos(angles) * scale)[None, :], (tl.sin(angles) * scale)[None, :]
    lows, inside = REST + pairs[None, :], stored & (pairs < HALF)[None, :]
    low = tl.load(sources + lows, inside, 0.0).to(tl.float32)
    high = tl.load(sources + lows + HALF, inside, 0.0).to(tl.float32)
    tl.store(targets + lows, tl.where(is_turned, low * cos - high * sin, low), inside)
    tl.store(targets + lows + HALF, tl.where(is_turned, high * cos + low * sin, high), inside)


@triton.jit
def _inherit(
    cache: tl.tensor, copies: tl.tensor, slots: tl.tensor, width: tl.tensor, TOKENS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    copy, places = copies + 3 * tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    half = cache + tl.program_id(2).to(tl.int64) * slots * width
    source, target = tl.load(copy).to(tl.int64) * TOKENS * width, tl.load(copy + 1).to(tl.int64) * TOKENS * width
    inherited = places < tl.load(copy + 2) * width
    tl.store(half + target + places, tl.load(half + source + places, inherited), inherited)
