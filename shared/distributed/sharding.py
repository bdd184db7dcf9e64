"""A rank's piece of each op. The model's files know nothing of it."""

from dataclasses import replace

from midspan.kernels.ops import Attention, Embed, Experts, GatedMlp, LatentAttention, Linear, Op
from midspan.shared.loader.views import inputs_of, outputs_of
from midspan.shared.split.parallel_layout import ParallelLayout, ranges

GROUP = 32
"""Cuts fall between quantisation groups where they can, so that a shard rounds as the whole does."""


def aligned(size: int, parts: int) -> list[range]:
    unit = GROUP if size >= GROUP * parts else 1
    return [range(one.start * unit, min(one.stop * unit, size)) for one in ranges(-(-size // unit), parts)]


def shard(op: Op, layout: ParallelLayout, rank: int) -> Op:
    """What the pieces on the ranks of a tensor-parallel team add to the residual sums to what the op adds."""
    index, parts = rank % layout.tp, layout.tp
    if isinstance(op, Experts) and layout.ep > 1:
        held = ranges(len(op.gates), layout.ep)[rank % layout.ep]
        own = slice(held.start, held.stop)
        return replace(op, gates=op.gates[own], ups=op.ups[own], downs=op.downs[own], first=held.start)
    if parts == 1:
        return op
    if isinstance(op, Attention):
        return _attention(op, index, parts)
    if isinstance(op, LatentAttention):
        return _latent(op, ranges(op.heads, parts)[index])
    if isinstance(op, GatedMlp):
        return _mlp(op, index, parts)
    if isinstance(op, Experts):
        inner = aligned(op.gates[0].weight.shape[0], parts)[index]
        gates, ups = (tuple(outputs_of(one, inner) for one in stack) for stack in (op.gates, op.ups))
        downs = tuple(inputs_of(one, inner) for one in op.downs)
        return replace(op, gates=gates, ups=ups, downs=downs, shared=op.shared and _mlp(op.shared, index, parts))
    table: Linear = outputs_of(op.table, aligned(op.table.weight.shape[0], parts)[index])
    return Embed(table) if isinstance(op, Embed) else replace(op, table=table)


def _scaled(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)


def _attention(op: Attention, index: int, parts: int) -> Attention:
    group = op.heads // op.kv_heads
    if parts <= op.kv_heads:
        heads = _scaled(kv_heads := ranges(op.kv_heads, parts)[index], group)
    else:  # Several ranks keep the same KV head, and divide its queries.
        head, sharers = next(pair for pair in enumerate(ranges(parts, op.kv_heads)) if index in pair[1])
        own, kv_heads = ranges(group, len(sharers))[sharers.index(index)], range(head, head + 1)
        heads = range(head * group + own.start, head * group + own.stop)
    queries, keys = _scaled(heads, op.head_dim), _scaled(kv_heads, op.head_dim)
    query, key, value = outputs_of(op.query, queries), outputs_of(op.key, keys), outputs_of(op.value, keys)
    return replace(op, query=query, key=key, value=value, output=inputs_of(op.output, queries))


def _latent(op: LatentAttention, heads: range) -> LatentAttention:
    query = outputs_of(op.query, _scaled(heads, op.query.weight.shape[0] // op.heads))
    output = inputs_of(op.output, _scaled(heads, op.output.weight.shape[1] // op.heads))
    own = slice(heads.start, heads.stop)
    return replace(op, query=query, output=output, keys=op.keys[own], values=op.values[own])


def _mlp(op: GatedMlp, index: int, parts: int) -> GatedMlp:
    inner = aligned(op.gate.weight.shape[0], parts)[index]
    return GatedMlp(op.norm, outputs_of(op.gate, inner), outputs_of(op.up, inner), inputs_of(op.down, inner))
