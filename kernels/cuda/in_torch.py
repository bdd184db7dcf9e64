"""Each Triton kernel's twin in plain torch, which it is compared with, and gives way to if it fails."""

from collections.abc import Iterator, Sequence

import torch
from torch.nn import functional

from midspan.kernels.batch import Batch, Chunk
from midspan.kernels.cuda.gemv import RowNorm
from midspan.kernels.cuda.matrices import GROUP, PIECE_WEIGHTS, Matrices
from midspan.kernels.cuda.staging import Staging
from midspan.kernels.cuda.step import CudaInputs
from midspan.kernels.ops import Attending, Experts, Routing
from midspan.kernels.reference import ReferenceBackend
from midspan.kernels.sampling import SamplingParams

ATTENDING_ROWS = 128
"""At once, since torch holds all their scores."""


def norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float, in_place: bool = False) -> torch.Tensor:
    out = functional.rms_norm(x.float(), x.shape[-1:], eps=epsilon).to(x.dtype) * weight
    return x.copy_(out) if in_place else out.contiguous()


def add_and_norm(
    x: torch.Tensor, added: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    total = x + added
    return total, norm(total, weight, epsilon)


def silu_mul(both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, 1)
    return functional.silu(gate) * up


def gemv(
    matrix: Matrices,
    x: torch.Tensor,
    row_norm: RowNorm | None = None,
    gated: bool = False,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    out = product(matrix, norm(x, *row_norm) if row_norm else x)
    out = silu_mul(out) if gated else out
    return out if residual is None else out + residual


def product(stack: Matrices, x: torch.Tensor, index: int = 0) -> torch.Tensor:
    out = torch.cat([functional.linear(x, piece.to(x.dtype)) for piece in _pieces(stack, index)], 1)
    return out if stack.bias is None else out + stack.bias


def product_by_head(stack: Matrices, x: torch.Tensor) -> torch.Tensor:
    return torch.stack([product(stack, x[:, head], head) for head in range(x.shape[1])], 1)


def _pieces(stack: Matrices, index: int) -> Iterator[torch.Tensor]:
    """A matrix's rows as floats, a few at a time."""
    if stack.scales is None:
        yield stack.values[index]
        return
    at_once = max(1, PIECE_WEIGHTS // stack.inputs)
    for codes, scales in zip(stack.values[index].split(at_once), stack.scales[index].split(at_once), strict=True):
        levels = torch.stack([codes & 15, codes >> 4], 2).float() - 8 if stack.bits == 4 else codes.float()
        yield (levels.view(len(codes), -1, GROUP) * scales[..., None]).flatten(1)[:, : stack.inputs]


def rotary(
    op: Attending, frequencies: torch.Tensor, cache: torch.Tensor, step: CudaInputs, opened: torch.Tensor
) -> torch.Tensor:
    heads = opened[: step.rows].unflatten(1, (-1, op.head_dim))
    return _padded(_reference(opened).turn_and_write(op, cache, step.batch, heads), len(opened))


def attention(
    op: Attending, cache: torch.Tensor, step: CudaInputs, queries: torch.Tensor, processors: int
) -> torch.Tensor:
    heads, _ = partial_attention(op, cache, step, queries[: step.rows], processors)
    return _padded(heads.to(queries.dtype), len(queries))


def partial_attention(
    op: Attending, cache: torch.Tensor, step: CudaInputs, queries: torch.Tensor, processors: int
) -> tuple[torch.Tensor, torch.Tensor]:
    both = _reference(queries).attend_partly(op, cache, _short_spans(step.batch), queries)
    return both[..., :-1], both[..., -1:]


def _short_spans(batch: Batch) -> Batch:
    return [
        Chunk(chunk.start + first, min(ATTENDING_ROWS, chunk.rows - first), 0, chunk.blocks)
        for chunk in batch
        for first in range(0, chunk.rows, ATTENDING_ROWS)
    ]


def routing(rule: Routing, logits: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    reference = _reference(logits)
    if rule.bias and bias is not None:
        reference.tensors[rule.bias.name] = bias
    return reference.route(rule, logits)


def experts(
    op: Experts, gates_and_ups: Matrices, downs: Matrices, x: torch.Tensor, picks: torch.Tensor
) -> torch.Tensor:
    numbers, weights = picks.chunk(2, 1)
    held, total = numbers.long() - op.first, torch.zeros_like(x, dtype=torch.float32)
    for expert in held[(held >= 0) & (held < len(op.gates))].unique().tolist():
        rows, places = torch.where(held == expert)
        added = product(downs, silu_mul(product(gates_and_ups, x[rows], expert)), expert)
        total.index_add_(0, rows, added * weights[rows, places, None])
    return total.to(x.dtype)


def sampling(logits: torch.Tensor, draws: Sequence[SamplingParams], staging: Staging) -> torch.Tensor:
    return torch.tensor(_reference(logits).sample(logits, draws), dtype=torch.int32, device=logits.device)


def _reference(like: torch.Tensor) -> ReferenceBackend:
    return ReferenceBackend(like.device, like.dtype)


def _padded(own: torch.Tensor, rows: int) -> torch.Tensor:
    return functional.pad(own, (0, 0, 0, 0, 0, rows - len(own))).contiguous()
