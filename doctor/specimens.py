"""Ops with random weights."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

import torch

from midspan.kernels.ops import Attention, Experts, GatedMlp, LatentAttention, Linear, Norm, Op, Rotary, Routing

AnyOp = TypeVar("AnyOp", bound=Op)

ROUTINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "normalised": {"normalise": True, "scale": 2.5},
    "grouped": {"groups": 4, "kept_groups": 2},
    "biased": {"groups": 4, "kept_groups": 3, "group_best": 2, "sigmoid": True, "normalise": True},
}
_names = count()


class Held:
    """A weight that is in memory."""

    def __init__(self, tensor: torch.Tensor, origin: str = "memory", version: str = "1") -> None:
        self.tensor, self.origin, self.version = tensor, origin, version
        self.name, self.shape, self.dtype = f"weight{next(_names)}", tuple(tensor.shape), tensor.dtype
        self.reads = 0

    def read(self, first: int = 0, end: int | None = None) -> torch.Tensor:
        self.reads += 1
        return self.tensor[first:end]


def linear(outputs: int, inputs: int, dtype: torch.dtype = torch.float32, bias: bool = False) -> Linear:
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    return Linear(Held(weight), Held(torch.randn(outputs).to(dtype)) if bias else None)


def norm(width: int) -> Norm:
    return Norm(Held(1 + 0.2 * torch.randn(width)), 1e-5)


def rotary(turned: int) -> Rotary:
    return Rotary(tuple((1000 ** -torch.linspace(0, 1, turned // 2)).tolist()), 1.1)


def attention(
    width: int,
    kv_heads: int,
    sharing: int,
    head_dim: int,
    dtype: torch.dtype = torch.float32,
    bias: bool = False,
    narrow: bool = False,
) -> Attention:
    own, queries, keys = norm(width), kv_heads * sharing * head_dim, kv_heads * head_dim
    shapes = (queries, width), (keys, width), (keys, width), (width, queries)
    query, key, value, output = (linear(*shape, dtype, bias) for shape in shapes)
    return Attention(own, query, key, value, output, rotary(head_dim), narrow)


def latent(
    width: int,
    heads: int,
    rank: int,
    plain: int,
    turned: int,
    value: int,
    low: int = 0,
    dtype: torch.dtype = torch.float32,
    bias: bool = False,
    narrow: bool = False,
) -> LatentAttention:
    return LatentAttention(
        norm=norm(width),
        query=linear(heads * (plain + turned), low or width, dtype),
        key=linear(rank + turned, width, dtype, bias),
        key_norm=norm(rank),
        keys=tuple(linear(rank, plain, dtype) for _ in range(heads)),
        values=tuple(linear(value, rank, dtype) for _ in range(heads)),
        output=linear(width, heads * value, dtype, bias),
        rotary=rotary(turned),
        scale=(rank + turned) ** -0.5,
        narrow=narrow,
        query_down=linear(low, width, dtype, bias) if low else None,
        query_norm=norm(low) if low else None,
    )


def mlp(width: int, inner: int, dtype: torch.dtype = torch.float32, bias: bool = False) -> GatedMlp:
    shapes = (inner, width), (inner, width), (width, inner)
    return GatedMlp(norm(width), *(linear(*shape, dtype, bias) for shape in shapes))


def experts(
    width: int,
    inner: int,
    count: int = 8,
    chosen: int = 3,
    routing: str = "plain",
    shared: int = 0,
    gated: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Experts:
    own, mlps = norm(width), [mlp(width, inner, dtype) for _ in range(count)]
    return Experts(
        own,
        replace(linear(count, width, dtype), exact=True),
        Routing(chosen, bias=Held(0.2 * torch.randn(count)) if routing == "biased" else None, **ROUTINGS[routing]),
        gates=tuple(one.gate for one in mlps),
        ups=tuple(one.up for one in mlps),
        downs=tuple(one.down for one in mlps),
        shared=replace(mlp(width, shared, dtype), norm=own) if shared else None,
        shared_gate=replace(linear(1, width, dtype), exact=True) if shared and gated else None,
    )


def with_weights(op: AnyOp, change: Callable[[Linear], torch.Tensor]) -> AnyOp:
    """The same op, with change(linear) as the values of each matrix."""

    def changed(value: Any) -> Any:
        if isinstance(value, Linear) and not value.exact:
            return replace(value, weight=Held(change(value)))
        if isinstance(value, tuple):
            return tuple(map(changed, value))
        return with_weights(value, change) if isinstance(value, GatedMlp) else value

    return replace(op, **{name: changed(value) for name, value in vars(op).items()})


def on_a_grid(matrix: Linear) -> torch.Tensor:
    """Random values that 4 bits and a scale for each 32 hold exactly, so that quantising excuses no error."""
    outputs, inputs = matrix.weight.shape
    groups = -(-inputs // 32)
    levels = torch.randint(-7, 8, (outputs, groups, 32))
    levels[..., 0] = 7 - 14 * torch.randint(2, (outputs, groups))
    scales = 2.0 ** (torch.randint(2, (outputs, groups, 1)) - 3 - (inputs.bit_length() - 1) // 2)
    return (levels * scales).flatten(1)[:, :inputs].to(matrix.weight.dtype).contiguous()
