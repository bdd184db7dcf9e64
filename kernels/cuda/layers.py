"""Each kind of op with its weights on the card, as the few launches that it takes."""

from typing import TYPE_CHECKING, TypeAlias

import torch

from midspan.kernels.cuda.gemv import RowNorm, suits_gemv
from midspan.kernels.cuda.step import CudaInputs
from midspan.kernels.ops import Attending, Attention, Embed, Experts, GatedMlp, LatentAttention, Logits, Norm, Op

if TYPE_CHECKING:
    from midspan.kernels.cuda.backend import CudaBackend


class LoadedNorm:
    def __init__(self, backend: "CudaBackend", op: Norm) -> None:
        self._kernels = backend.kernels
        self.terms = RowNorm(backend.vector(op.weight), float(op.epsilon))

    def __call__(self, x: torch.Tensor, in_place: bool = False) -> torch.Tensor:
        return self._kernels.norm(x, *self.terms, in_place)

    def of_sum(self, x: torch.Tensor, added: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """The sum, and its norm."""
        return (x, self(x)) if added is None else self._kernels.add_and_norm(x, added, *self.terms)


class LoadedEmbed:
    def __init__(self, backend: "CudaBackend", op: Embed) -> None:
        self._table, self._dtype = backend.fused(op.table, table=True), backend.dtype

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._table.rows(tokens).to(self._dtype).contiguous()


class LoadedLogits:
    def __init__(self, backend: "CudaBackend", op: Logits) -> None:
        self._kernels = backend.kernels
        self.norm, self._table = LoadedNorm(backend, op.norm), backend.fused(op.table, table=True)

    def __call__(self, normed: torch.Tensor) -> torch.Tensor:
        return self._kernels.linear(self._table, normed)


class LoadedMlp:
    def __init__(self, backend: "CudaBackend", op: GatedMlp) -> None:
        self._kernels = backend.kernels
        self.norm = LoadedNorm(backend, op.norm)
        self._gate_and_up, self._down = backend.fused(op.gate, op.up), backend.fused(op.down)
        self.fuses_row = suits_gemv(self._gate_and_up) and suits_gemv(self._down)

    def add_to_row(self, hidden: torch.Tensor) -> torch.Tensor:
        """The whole op on a lone row, in two launches."""
        inner = self._kernels.gemv(self._gate_and_up, hidden, self.norm.terms, gated=True)
        return self._kernels.gemv(self._down, inner, residual=hidden)

    def __call__(self, normed: torch.Tensor) -> torch.Tensor:
        inner = self._kernels.silu_mul(self._kernels.linear(self._gate_and_up, normed))
        return self._kernels.linear(self._down, inner)


class LoadedExperts:
    def __init__(self, backend: "CudaBackend", op: Experts) -> None:
        self._kernels = backend.kernels
        self._op, self.norm, self._router = op, LoadedNorm(backend, op.norm), backend.fused(op.router)
        self._bias = backend.vector(op.routing.bias, torch.float32) if op.routing.bias else None
        self._gates_and_ups = backend.stacked(list(zip(op.gates, op.ups, strict=True)))
        self._downs = backend.stacked([[down] for down in op.downs])
        self._shared = LoadedMlp(backend, op.shared) if op.shared else None
        self._shared_gate = backend.fused(op.shared_gate) if op.shared_gate else None

    def __call__(self, normed: torch.Tensor) -> torch.Tensor:
        routed = self.routed(normed, self.route(normed))
        return routed.add_(self.shared(normed)) if self._shared else routed

    def route(self, normed: torch.Tensor) -> torch.Tensor:
        return self._kernels.routing(self._op.routing, self._kernels.linear(self._router, normed).float(), self._bias)

    def routed(self, normed: torch.Tensor, picks: torch.Tensor) -> torch.Tensor:
        return self._kernels.experts(self._op, self._gates_and_ups, self._downs, normed, picks)

    def shared(self, normed: torch.Tensor) -> torch.Tensor:
        added = self._shared(normed) if self._shared else torch.zeros_like(normed)
        return added.mul_(self._kernels.linear(self._shared_gate, normed).sigmoid_()) if self._shared_gate else added


class LoadedAttending:
    """What the two kinds share: all that lies between opening and closing."""

    def __init__(self, backend: "CudaBackend", op: Attending) -> None:
        self._kernels = backend.kernels
        self.op, self.norm, self._output = op, LoadedNorm(backend, op.norm), backend.fused(op.output)
        self._frequencies, self._processors = backend.frequencies(op.rotary), backend.processors

    def write(self, cache: torch.Tensor, step: CudaInputs, opened: torch.Tensor) -> torch.Tensor:
        return self._kernels.rotary(self.op, self._frequencies, cache, step, opened)

    def attend(self, cache: torch.Tensor, step: CudaInputs, queries: torch.Tensor) -> torch.Tensor:
        return self._kernels.attention(self.op, cache, step, queries, self._processors)

    def attend_partly(self, cache: torch.Tensor, step: CudaInputs, queries: torch.Tensor) -> torch.Tensor:
        return torch.cat(self._kernels.partial_attention(self.op, cache, step, queries, self._processors), 2).flatten(1)


class LoadedAttention(LoadedAttending):
    def __init__(self, backend: "CudaBackend", op: Attention) -> None:
        super().__init__(backend, op)
        self._opening = backend.fused(op.query, op.key, op.value)
        normed = (op.query_norm, slice(op.heads)), (op.key_norm, slice(op.heads, op.heads + op.kv_heads))
        self._head_norms = [(LoadedNorm(backend, one), heads) for one, heads in normed if one]
        self.fuses_row = suits_gemv(self._opening) and suits_gemv(self._output)

    def add_to_row(self, cache: torch.Tensor, step: CudaInputs, hidden: torch.Tensor) -> torch.Tensor:
        """The whole op on a lone row, with the norm and the residual inside the products."""
        opened = self._norm_heads(self._kernels.gemv(self._opening, hidden, self.norm.terms))
        heads = self.attend(cache, step, self.write(cache, step, opened))
        return self._kernels.gemv(self._output, heads.flatten(1), residual=hidden)

    def open(self, normed: torch.Tensor) -> torch.Tensor:
        return self._norm_heads(self._kernels.linear(self._opening, normed))

    def _norm_heads(self, opened: torch.Tensor) -> torch.Tensor:
        for head_norm, heads in self._head_norms:
            head_norm(opened.unflatten(1, (-1, self.op.head_dim))[:, heads], in_place=True)
        return opened

    def close(self, heads: torch.Tensor) -> torch.Tensor:
        return self._kernels.linear(self._output, heads.flatten(1))


class LoadedLatent(LoadedAttending):
    def __init__(self, backend: "CudaBackend", op: LatentAttention) -> None:
        super().__init__(backend, op)
        self._opening = backend.fused(op.key, op.query_down or op.query)
        self._key_norm = LoadedNorm(backend, op.key_norm)
        self._query_up = (LoadedNorm(backend, op.query_norm), backend.fused(op.query)) if op.query_norm else None
        self._keys, self._values = (backend.stacked([[one] for one in stack]) for stack in (op.keys, op.values))

    def open(self, normed: torch.Tensor) -> torch.Tensor:
        op, both = self.op, self._kernels.linear(self._opening, normed)
        queries, plain = both[:, op.head_dim :], self._keys.inputs
        if self._query_up:
            query_norm, query = self._query_up
            queries = self._kernels.linear(query, query_norm(queries))
        queries = queries.unflatten(1, (op.heads, -1))
        self._key_norm(both[:, : op.value_dim], in_place=True)
        opened = both.new_empty(len(both), op.heads + 1, op.head_dim)
        opened[:, :-1, : op.value_dim] = self._kernels.product_by_head(self._keys, queries[..., :plain])
        opened[:, :-1, op.value_dim :] = queries[..., plain:]
        opened[:, -1] = both[:, : op.head_dim]
        return opened.flatten(1)

    def close(self, heads: torch.Tensor) -> torch.Tensor:
        return self._kernels.linear(self._output, self._kernels.product_by_head(self._values, heads).flatten(1))


Loaded: TypeAlias = LoadedEmbed | LoadedAttention | LoadedLatent | LoadedMlp | LoadedExperts | LoadedLogits


def load(backend: "CudaBackend", op: Op) -> Loaded:
    match op:
        case Embed():
            return LoadedEmbed(backend, op)
        case Attention():
            return LoadedAttention(backend, op)
        case LatentAttention():
            return LoadedLatent(backend, op)
        case GatedMlp():
            return LoadedMlp(backend, op)
        case Experts():
            return LoadedExperts(backend, op)
    return LoadedLogits(backend, op)
