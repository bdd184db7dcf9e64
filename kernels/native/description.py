"""Describes ops to the native library, as src/api.h has them."""

from collections.abc import Sequence

from midspan.kernels.native import library
from midspan.kernels.native.library import MAX_EXPERTS, MAX_HEAD_DIM, Matrix
from midspan.kernels.native.packing import PackedWeights
from midspan.kernels.ops import (
    Attending,
    Attention,
    Embed,
    Experts,
    GatedMlp,
    LatentAttention,
    Linear,
    Logits,
    Norm,
    Op,
    linears,
)

_KINDS = (Embed, Attention, LatentAttention, GatedMlp, Experts, Logits)


def describe(op: Op, weights: PackedWeights) -> library.Op:
    """Raises ValueError for one that the library cannot run."""

    def norm(norm: Norm | None) -> library.Norm:
        return library.Norm(weights.vector(norm.weight), norm.epsilon) if norm else library.Norm()

    if len({weights.matrix(linear).format for linear in linears(op) if not linear.exact}) > 1:
        raise ValueError(f"{next(linears(op)).weight.name} and its neighbours are stored in different dtypes")
    own, stack = ([weights.matrix(linear) if linear else Matrix() for linear in some] for some in _matrices(op))
    described = library.Op(_KINDS.index(type(op)), matrices=tuple(own), stack=(Matrix * len(stack))(*stack))
    if not isinstance(op, Embed):
        described.norm = norm(op.norm)
    if isinstance(op, Logits):
        described.narrow = op.narrow
    if isinstance(op, Attending):
        if op.head_dim > MAX_HEAD_DIM:
            raise ValueError(f"heads of {op.head_dim} dimensions are over the limit of {MAX_HEAD_DIM}")
        for name in "heads", "kv_heads", "head_dim", "value_dim", "scale", "narrow", "window":
            setattr(described, name, getattr(op, name))
        described.frequencies, described.rotary_scale = weights.vector(op.rotary.frequencies), op.rotary.scale
        described.turned_dim = 2 * len(op.rotary.frequencies)
        described.query_norm, described.key_norm = norm(op.query_norm), norm(op.key_norm)
    if isinstance(op, Experts):
        if (count := op.router.weight.shape[0]) > MAX_EXPERTS:
            raise ValueError(f"{count} experts in a layer are over the limit of {MAX_EXPERTS}")
        bias = op.routing.bias and weights.vector(op.routing.bias)
        described.routing = library.Routing(**vars(op.routing) | {"bias": bias}, first=op.first, held=len(op.gates))
    return described


def _matrices(op: Op) -> tuple[Sequence[Linear | None], Sequence[Linear | None]]:
    if isinstance(op, LatentAttention):
        return (op.query, op.key, op.query_down, op.output), op.keys + op.values
    if isinstance(op, Experts):
        shared = linears(op.shared) if op.shared else (None, None, None)
        return (*shared, op.router, op.shared_gate), op.gates + op.ups + op.downs
    return tuple(linears(op)), ()
