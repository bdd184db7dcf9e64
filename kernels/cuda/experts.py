"""Routing, and each expert's rows as one product. No size depends on the picks, so the host never waits for them."""
# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl

from midspan.kernels.cuda.matrices import Matrices
from midspan.kernels.cuda.norm import silu_mul
from midspan.kernels.cuda.product import Grouping, product_by_expert, tile_rows
from midspan.kernels.ops import Experts, Routing

AT_ONCE = 1024


def route(routing: Routing, logits: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """In the form of `Part.ROUTE`."""
    picks, groups = logits.new_empty(len(logits), 2 * routing.chosen), routing.groups
    groups, kept = (groups, routing.kept_groups) if routing.kept_groups < groups else (1, 1)
    members = logits.shape[1] // groups
    _route[(len(logits),)](
        logits, bias, picks, float(routing.scale), routing.sigmoid, routing.normalise, kept, routing.group_best,
        groups, members, routing.chosen, *map(triton.next_power_of_2, (groups, members, routing.chosen)),
        num_warps=1,
    )  # fmt: skip
    return picks


@triton.jit
def _route(
    logits: tl.tensor, bias: tl.tensor, picks: tl.tensor, scale: tl.tensor,
    SIGMOID: tl.constexpr, NORMALISE: tl.constexpr, KEPT: tl.constexpr, GROUP_BEST: tl.constexpr,
    GROUPS: tl.constexpr, MEMBERS: tl.constexpr, CHOSEN: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, MEMBER_BLOCK: tl.constexpr, CHOSEN_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, groups, members = tl.program_id(0), tl.arange(0, GROUP_BLOCK), tl.arange(0, MEMBER_BLOCK)[None, :]
    numbers, free = groups[:, None] * MEMBERS + members, (groups[:, None] < GROUPS) & (members < MEMBERS)
    scores = tl.load(logits + row * GROUPS * MEMBERS + numbers, free, -float("inf"))
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-scores))
    else:
        scores = tl.exp(scores - tl.max(tl.max(scores, 1), 0))
        scores /= tl.sum(tl.sum(scores, 1), 0)
    ranked = scores
    if bias is not None:
        ranked += tl.load(bias + numbers, free, 0.0)
    # A row of NaN still picks experts that exist, and keeps NaN for their weights.
    ranked = tl.where(free & (ranked == ranked), ranked, -float("inf"))

    if KEPT < GROUPS:
        merits = tl.max(ranked, 1)
        if GROUP_BEST == 2:
            best = tl.min(tl.where(ranked == merits[:, None], members, MEMBER_BLOCK), 1)
            merits += tl.max(tl.where(members == best[:, None], -float("inf"), ranked), 1)
        ties = (merits[None, :] == merits[:, None]) & (groups[None, :] < groups[:, None])
        ahead = tl.sum(((merits[None, :] > merits[:, None]) | ties).to(tl.int32), 1)
        ranked = tl.where(ahead[:, None] < KEPT, ranked, -float("inf"))

    places = tl.arange(0, CHOSEN_BLOCK)
    picked, weights = tl.full((CHOSEN_BLOCK,), 0.0, tl.float32), tl.full((CHOSEN_BLOCK,), 0.0, tl.float32)
    for place in range(CHOSEN):
        leading = free & (ranked == tl.max(tl.max(ranked, 1), 0))
        number = tl.min(tl.min(tl.where(leading, numbers, GROUPS * MEMBERS), 1), 0)
        taken = free & (numbers == number)
        picked = tl.where(places == place, number.to(tl.float32), picked)
        weights = tl.where(places == place, tl.sum(tl.sum(tl.where(taken, scores, 0.0), 1), 0), weights)
        free, ranked = free & (numbers != number), tl.where(taken, -float("inf"), ranked)
    if NORMALISE:
        weights /= tl.sum(weights, 0) + 1e-20
    tl.store(picks + row * 2 * CHOSEN + places, picked, places < CHOSEN)
    tl.store(picks + row * 2 * CHOSEN + CHOSEN + places, weights * scale, places < CHOSEN)


def mix(op: Experts, gates_and_ups: Matrices, downs: Matrices, x: torch.Tensor, picks: torch.Tensor) -> torch.Tensor:
    """What the experts that are held add."""
    chosen, held, width = op.routing.chosen, len(op.gates), x.shape[1]
    count = len(x) * chosen
    rows = tile_rows(count // op.router.weight.shape[0], x.dtype)
    tiles = min(count, count // rows + held)
    # One fill serves the picks, the tiles' experts and the number of the last tile that has been claimed.
    tables = torch.full((tiles * (rows + 1) + 1,), -1, dtype=torch.int32, device=x.device)
    grouping = Grouping(tables[tiles * rows : -1], tables[: tiles * rows].view(tiles, rows), count)
    _group[(held,)](picks, grouping.picks, grouping.experts, tables[-1:], count, op.first, chosen, rows, AT_ONCE)
    results = product_by_expert(downs, silu_mul(product_by_expert(gates_and_ups, x, grouping)), grouping)
    out = x.new_empty(x.shape)
    _weigh[len(x), triton.cdiv(width, AT_ONCE)](results, picks, out, op.first, held, width, chosen, AT_ONCE)
    return out


@triton.jit(do_not_specialize=["last_tile", "count", "first"])
def _group(
    picks: tl.tensor, tiled: tl.tensor, experts: tl.tensor, last_tile: tl.tensor, count: tl.tensor, first: tl.tensor,
    CHOSEN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One expert counts its picks, claims tiles for them and fills those. The tiles' order changes no result."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    found = 0
    for start in range(0, count, BLOCK):
        found += tl.sum(_picked(picks, start + lanes, count, first + expert, CHOSEN), 0)
    if found > 0:
        filled = (tl.atomic_add(last_tile, (found + ROWS - 1) // ROWS) + 1) * ROWS
        for start in range(0, count, BLOCK):
            own = _picked(picks, start + lanes, count, first + expert, CHOSEN)
            places = filled + tl.cumsum(own, 0) - 1
            tl.store(tiled + places, start + lanes, own == 1)
            tl.store(experts + places // ROWS, expert, (own == 1) & (places % ROWS == 0))
            filled += tl.sum(own, 0)


@triton.jit
def _picked(picks: tl.tensor, some: tl.tensor, count: tl.tensor, expert: tl.tensor, CHOSEN: tl.constexpr) -> tl.tensor:
    numbers = tl.load(picks + some // CHOSEN * 2 * CHOSEN + some % CHOSEN, some < count, -1.0)
    return (numbers.to(tl.int32) == expert).to(tl.int32)


@triton.jit(do_not_specialize=["first", "held"])
def _weigh(
    results: tl.tensor, picks: tl.tensor, out: tl.tensor, first: tl.tensor, held: tl.tensor, width: tl.tensor,
    CHOSEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.full((BLOCK,), 0.0, tl.float32)
    for place in tl.static_range(CHOSEN):
        expert = tl.load(picks + row * 2 * CHOSEN + place).to(tl.int32) - first
        written = (columns < width) & (expert >= 0) & (expert < held)
        result = tl.load(results + (row * CHOSEN + place) * width + columns, written, 0.0)
        total += result.to(tl.float32) * tl.load(picks + row * 2 * CHOSEN + CHOSEN + place)
    tl.store(out + row * width + columns, total, columns < width)
