"""RoPE, the KV write and paged attention in plain torch. A batch here has one cache group's block tables."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from midspan.kernels.batch import BLOCK_TOKENS, ELSEWHERE, Batch, Chunk
from midspan.kernels.kv_cache import read_slots, write_slots
from midspan.kernels.primitives import Attend, CacheSpec, QueryScale, Rope


def apply_rope(op: Rope, frequencies: torch.Tensor, batch: Batch, x: torch.Tensor) -> torch.Tensor:
    positions = torch.cat([torch.arange(chunk.start, chunk.end) for chunk in batch]).to(x.device)
    angles = positions[:, None, None].float() * frequencies
    cos = angles.cos() * op.scale
    sin = angles.sin() * op.scale
    half = len(frequencies)
    rest, low, high = x.float().unflatten(1, (-1, op.head_dim)).split([op.head_dim - 2 * half, half, half], dim=2)
    return torch.cat([rest, low * cos - high * sin, high * cos + low * sin], dim=2).flatten(1).to(x.dtype)


def write_kv(spec: CacheSpec, lane: torch.Tensor, batch: Batch, *halves: torch.Tensor) -> None:
    """`halves` are the keys, and the values unless the cache is latent."""
    heads = torch.stack(halves).unflatten(2, (spec.kv_heads, spec.head_dim))
    for chunk, own in zip(batch, heads.split([chunk.rows for chunk in batch], 1), strict=True):
        positions, slots = held_slots(chunk, chunk.start)
        write_slots(spec, lane, slots.to(lane.device), own[:, (positions - chunk.start).to(lane.device)])


def attend(
    op: Attend, lane: torch.Tensor, batch: Batch, queries: torch.Tensor, sinks: torch.Tensor | None = None
) -> torch.Tensor:
    outputs = []
    for own, keys, values, seen in _contexts(op, lane, batch, queries):
        if op.partial:
            outputs.append(_attend_partly(op, own, keys, values, seen, sinks))
        elif sinks is not None:
            outputs.append(_attend_partly(op, own, keys, values, seen, sinks)[..., :-1].to(queries.dtype))
        else:
            attention = functional.scaled_dot_product_attention
            outputs.append(attention(own[None], keys[None], values[None], seen, scale=op.scale, enable_gqa=True)[0])
    return torch.cat(outputs, 1).transpose(0, 1).flatten(1)


def held_slots(chunk: Chunk, first: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The positions from `first` to the chunk's end whose blocks are on this rank, and their slots."""
    positions = torch.arange(first, chunk.end)
    blocks = torch.tensor(chunk.blocks.tolist())[positions // BLOCK_TOKENS]
    slots = blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS
    if path := chunk.path[-len(positions) :]:
        slots[-len(path) :] = torch.tensor(path)
    here = blocks != ELSEWHERE
    return positions[here], slots[here]


def _attend_partly(
    op: Attend,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    seen: torch.Tensor,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    scores = queries.float().unflatten(0, (op.cache.kv_heads, -1)) @ keys.float()[:, None].mT * op.scale
    scores = scores.masked_fill(~seen, -torch.inf)
    totals = scores.logsumexp(3, keepdim=True)
    if sinks is not None:
        totals = totals.logaddexp(sinks.float().view(op.cache.kv_heads, -1, 1, 1))
    weights = (scores - totals).exp().masked_fill(~seen, 0)
    return torch.cat([weights @ values.float()[:, None], totals], 3).flatten(0, 1)


def _query_factors(scale: QueryScale, positions: torch.Tensor) -> torch.Tensor:
    return 1 + scale.growth * ((positions + scale.offset) // scale.period).float().log1p()


def _contexts(
    op: Attend, lane: torch.Tensor, batch: Batch, queries: torch.Tensor
) -> Iterator[tuple[torch.Tensor, ...]]:
    """Each chunk's queries, keys and values, as [heads, tokens, dimensions], and which tokens each row sees."""
    spec = op.cache
    heads = queries.unflatten(1, (op.heads, spec.head_dim))
    for chunk, own in zip(batch, heads.split([chunk.rows for chunk in batch]), strict=True):
        positions, slots = held_slots(chunk, max(0, chunk.start + 1 - spec.window) if spec.window else 0)
        own_positions = torch.arange(chunk.start, chunk.end, device=lane.device)[:, None]
        back = own_positions - positions.to(lane.device)
        seen = (back >= 0) & (back < spec.window) if spec.window else back >= 0
        if op.chunk_size:
            seen &= back <= own_positions % op.chunk_size
        if op.query_scale:
            own = (own * _query_factors(op.query_scale, own_positions[..., None])).to(own.dtype)
        held = read_slots(spec, lane, slots.to(lane.device), queries.dtype).transpose(1, 2)
        yield own.transpose(0, 1), held[0], held[-1, ..., : spec.value_dim], seen
