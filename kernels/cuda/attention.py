"""Paged attention with an online softmax. Where rows are too few to fill the card, their contexts are split."""
# mypy: allow-untyped-decorators

import math

import torch
import triton
import triton.language as tl

from midspan.kernels.batch import BLOCK_TOKENS
from midspan.kernels.cuda.pdl import pdl_options, wait_for_inputs
from midspan.kernels.cuda.step import CudaInputs
from midspan.kernels.kv_cache import kv_scales
from midspan.kernels.primitives import Attend, QueryScale

MAX_SPLITS = 32
PROGRAMS_EACH = 2
MIN_SPLIT_TOKENS = 512
"""Of a prefill's context, whose pieces cost much more to merge than a decode's."""


def attend(
    op: Attend,
    lane: torch.Tensor,
    group: int,
    step: CudaInputs,
    queries: torch.Tensor,
    processors: int,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """From contiguous [rows, heads, head_dim] to each head's output."""
    return attend_partly(op, lane, group, step, queries, processors, sinks)[0]


def attend_partly(
    op: Attend,
    lane: torch.Tensor,
    group: int,
    step: CudaInputs,
    queries: torch.Tensor,
    processors: int,
    sinks: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each head's output, in float32 if the op is partial, and the log-sum-exp of its scores."""
    spec = op.cache
    rows = len(queries)
    sharing = op.heads // spec.kv_heads
    rest = spec.head_dim - spec.value_dim
    pairs, tokens, warps, stages = _tile(spec.value_dim, queries.itemsize, step.tile_rows * sharing)
    bundles = triton.cdiv(step.tile_rows * sharing, pairs)
    splits = min(MAX_SPLITS, PROGRAMS_EACH * processors // (len(step.tiles) * bundles * spec.kv_heads))
    if step.tile_rows > 1:
        splits = min(splits, min(step.context, spec.window or step.context) // MIN_SPLIT_TOKENS)
    splits = max(1, splits)
    out = queries.new_empty(rows, op.heads, spec.value_dim, dtype=torch.float32 if op.partial else queries.dtype)
    logs = queries.new_empty(rows, op.heads, 1, dtype=torch.float32)
    pieces = out
    piece_logs = logs
    if splits > 1:
        pieces = logs.new_empty(rows, op.heads, splits, spec.value_dim)
        piece_logs = logs.new_empty(rows, op.heads, splits, 1)
    skips_masks = step.tile_rows > 1 and not op.partial and not spec.window and not op.chunk_size
    query_scale = op.query_scale or QueryScale(growth=0.0, period=0)
    values = lane[1] if len(lane) > 1 else None
    _attend[len(step.tiles) * bundles, spec.kv_heads, splits](
        queries, lane[0], values, *kv_scales(spec, lane), sinks, step.tiles, step.blocks, pieces, piece_logs,
        op.scale * math.log2(math.e), bundles, group, step.groups, spec.window, spec.kv_heads, sharing,
        spec.value_dim, rest, BLOCK_TOKENS, lane.stride(1), pairs, tokens, _block(spec.value_dim), _block(rest),
        skips_masks, step.may_branch, op.chunk_size, float(query_scale.growth), query_scale.period, query_scale.offset,
        num_warps=warps, num_stages=stages, **pdl_options(queries.device),
    )  # fmt: skip
    if splits > 1:
        _merge[(rows * op.heads,)](
            pieces, piece_logs, out, logs, splits, spec.value_dim, MAX_SPLITS, _block(spec.value_dim),
            **pdl_options(queries.device),
        )  # fmt: skip
    return out, logs


def _block(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


def _tile(value_dim: int, itemsize: int, wanted: int) -> tuple[int, int, int, int]:
    """How many (row, head) pairs meet how many tokens at once, and the warps that do it. Shared memory bounds both."""
    row_bytes = _block(value_dim) * itemsize
    pairs = min(_block(wanted), max(16, min(128 if itemsize == 2 else 32, (32 << 10) // row_bytes)))
    tokens = max(16, min(64, (16 << 10) // row_bytes))
    return pairs, tokens, 8 if pairs * _block(value_dim) > 8192 else 4, 2


@triton.jit(do_not_specialize=["bundles", "group"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    sinks: tl.tensor, tiles: tl.tensor, blocks: tl.tensor, out: tl.tensor, logs: tl.tensor, scale: tl.tensor,
    bundles: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr,
    WINDOW: tl.constexpr, KV_HEADS: tl.constexpr, SHARING: tl.constexpr, VALUE: tl.constexpr, REST: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, SLOT_STRIDE: tl.constexpr, PAIRS: tl.constexpr, TOKENS: tl.constexpr,
    VALUE_BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr, SKIPS_MASKS: tl.constexpr, MAY_BRANCH: tl.constexpr,
    CHUNK_SIZE: tl.constexpr, GROWTH: tl.constexpr, PERIOD: tl.constexpr, OFFSET: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The query heads that share a KV head share its loads. A key is as wide as a value, and then has a REST."""
    # Later rows see more tokens, so they start first.
    work = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    tile = tiles + 6 * (work // bundles)
    first_pair = work % bundles * PAIRS
    pair_count = tl.load(tile + 1) * SHARING
    start = tl.load(tile + 2)
    table = blocks + tl.load(tile + 3) + group
    fork = tl.load(tile + 4)
    path = blocks + tl.load(tile + 5)
    wait_for_inputs(PDL)
    if first_pair >= pair_count:
        return
    pairs = first_pair + tl.arange(0, PAIRS)
    live = pairs < pair_count
    positions = start + pairs // SHARING
    heads = ((tl.load(tile) + pairs // SHARING).to(tl.int64) * KV_HEADS + kv_head) * SHARING + pairs % SHARING
    dims = tl.arange(0, VALUE_BLOCK)[None, :]
    rest = tl.arange(0, REST_BLOCK)[None, :]
    own = queries + heads[:, None] * (VALUE + REST)
    query = tl.load(own + dims, live[:, None] & (dims < VALUE), 0.0)
    if REST > 0:
        query_rest = tl.load(own + VALUE + rest, live[:, None] & (rest < REST), 0.0)
    scales = tl.full((PAIRS,), 1.0, tl.float32) * scale
    if PERIOD > 0:
        scales *= 1 + GROWTH * tl.log((1 + (positions + OFFSET) // PERIOD).to(tl.float32))

    first = 0
    end = start + (tl.minimum(first_pair + PAIRS, pair_count) - 1) // SHARING + 1
    if WINDOW > 0:
        first = tl.maximum(0, start + first_pair // SHARING + 1 - WINDOW)
    if CHUNK_SIZE > 0:
        first = tl.maximum(first, (start + first_pair // SHARING) // CHUNK_SIZE * CHUNK_SIZE)
    share = (end - first + splits * TOKENS - 1) // (splits * TOKENS) * TOKENS
    first += split * share
    end = tl.minimum(end, first + share)

    # The peak starts finite, so that a head that has seen nothing gets weights of zero and not NaN.
    peak = tl.full((PAIRS,), -1e30, tl.float32)
    total = tl.full((PAIRS,), 0.0, tl.float32)
    sums = tl.full((PAIRS, VALUE_BLOCK), 0.0, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + kv_head * SHARING + pairs % SHARING) * 1.4426950408889634
        peak = tl.where(split == 0, sink, peak)
        total = tl.where(split == 0, 1.0, total)
    # Every row sees all the tokens before the first row's, so a prefill's tiles of those need no masks.
    border = first
    if SKIPS_MASKS:
        border += tl.maximum(0, tl.minimum(end, start + first_pair // SHARING + 1) - first) // TOKENS * TOKENS
    for masked in tl.static_range(0 if SKIPS_MASKS else 1, 2):
        for base in range(border if masked else first, end if masked else border, TOKENS):
            tokens = base + tl.arange(0, TOKENS)
            if masked:
                # Slots that were never written may hold NaN, so they are not read.
                block = tl.load(table + tokens // BLOCK_TOKENS * GROUPS, tokens < end, -1)
                here = block >= 0
            else:
                block = tl.load(table + tokens // BLOCK_TOKENS * GROUPS)
                here = tl.full((TOKENS,), True, tl.int1)
            slots = block.to(tl.int64) * BLOCK_TOKENS + tokens % BLOCK_TOKENS
            if MAY_BRANCH:
                on_path = here & (tokens >= fork)
                slots = tl.where(on_path, tl.load(path + tokens - fork, on_path, 0).to(tl.int64), slots)
            lines = (slots * SLOT_STRIDE + kv_head * (VALUE + REST))[:, None]
            scale_places = slots * (SLOT_STRIDE // 4) + kv_head
            key = _load(keys + lines + dims, here, dims < VALUE, key_scales, scale_places).to(query.dtype)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if REST > 0:
                key_rest = _load(keys + lines + VALUE + rest, here, rest < REST, key_scales, scale_places)
                scores = tl.dot(query_rest, tl.trans(key_rest.to(query.dtype)), scores, input_precision="ieee")
            if masked:
                back = positions[:, None] - tokens[None, :]
                seen = here[None, :] & (back >= 0)
                if WINDOW > 0:
                    seen &= back < WINDOW
                if CHUNK_SIZE > 0:
                    seen &= back <= positions[:, None] % CHUNK_SIZE
                scores = tl.where(seen, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1) * scales)
            weights = tl.exp2(scores * scales[:, None] - higher[:, None])
            fade = tl.exp2(peak - higher)
            value = key
            if values is not None:
                value = _load(values + lines + dims, here, dims < VALUE, value_scales, scale_places).to(query.dtype)
            sums = tl.dot(weights.to(value.dtype), value, sums * fade[:, None], input_precision="ieee")
            peak = higher
            total = total * fade + tl.sum(weights, 1)

    places = heads * splits + split
    divisor = tl.where(total == 0, 1.0, total)
    tl.store(out + places[:, None] * VALUE + dims, sums / divisor[:, None], live[:, None] & (dims < VALUE))
    tl.store(logs + places, tl.where(total == 0, -float("inf"), peak * 0.6931471805599453 + tl.log(divisor)), live)


@triton.jit
def _load(places: tl.tensor, here: tl.tensor, dims: tl.tensor, scales: tl.tensor, scale_places: tl.tensor) -> tl.tensor:
    """[tokens, dimensions] from the cache. `here` masks the tokens, and `dims` the dimensions."""
    held = tl.load(places, here[:, None] & dims, 0.0)
    if scales is not None:
        held = held.to(tl.float32) * tl.load(scales + scale_places, here, 0.0)[:, None]
    return held


@triton.jit(do_not_specialize=["splits"])
def _merge(
    pieces: tl.tensor, piece_logs: tl.tensor, out: tl.tensor, logs: tl.tensor, splits: tl.tensor,
    VALUE: tl.constexpr, SPLIT_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(PDL)
    head = tl.program_id(0).to(tl.int64)
    numbers = tl.arange(0, SPLIT_BLOCK)
    dims = tl.arange(0, VALUE_BLOCK)
    places = head * splits + numbers
    used = numbers < splits
    own_logs = tl.load(piece_logs + places, used, -float("inf"))
    own = tl.load(pieces + places[:, None] * VALUE + dims[None, :], used[:, None] & (dims < VALUE)[None, :], 0.0)
    peak = tl.maximum(tl.max(own_logs, 0), -1e30)
    weights = tl.exp(own_logs - peak)
    total = tl.sum(weights, 0)
    divisor = tl.where(total == 0, 1.0, total)
    tl.store(out + head * VALUE + dims, tl.sum(own * weights[:, None], 0) / divisor, dims < VALUE)
    tl.store(logs + head, tl.where(total == 0, -float("inf"), peak + tl.log(divisor)))
