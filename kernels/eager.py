"""A program that walks its ops in Python, and leaves the arithmetic to a few methods of its back end."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from midspan.kernels.batch import BLOCK_TOKENS, ELSEWHERE, Batch, blocks_for, narrowed, sampled_rows
from midspan.kernels.kv_cache import cache_shape
from midspan.kernels.ops import (
    Attending,
    Attention,
    Embed,
    Experts,
    GatedMlp,
    Logits,
    Op,
    Part,
    Taps,
    multiplied,
    ops_of,
    part_widths,
)
from midspan.kernels.stopwatch import Stopwatch

if TYPE_CHECKING:
    from midspan.kernels.reference import ReferenceBackend


def check_spans(batch: Batch, rows: int) -> None:
    fits = all(
        chunk.start >= 0 and 0 <= chunk.sampled <= chunk.rows > 0
        and blocks_for(chunk.start + chunk.rows) <= len(chunk.blocks)
        for chunk in batch
    )  # fmt: skip
    if not fits or sum(chunk.rows for chunk in batch) != rows:
        raise ValueError("the batch's spans do not match its rows and blocks")


class PagedProgram:
    """The KV cache of a program, as torch tensors."""

    def __init__(self, ops: Sequence[Op], dtype: torch.dtype, device: torch.device, int8_kv: bool = False) -> None:
        self._dtype, self._device = dtype, device
        self._kv_dtype = torch.int8 if int8_kv else dtype
        self._layers = {index: op for index, op in enumerate(ops) if isinstance(op, Attending)}
        self.layers = len(self._layers)
        shapes = [cache_shape(op, BLOCK_TOKENS, self._kv_dtype) for op in self._layers.values()]
        self.block_bytes = sum(map(math.prod, shapes)) * self._kv_dtype.itemsize
        self.allocate(0)

    def allocate(self, blocks: int) -> None:
        self._blocks = blocks
        self._caches: dict[int, torch.Tensor] = {}
        for index, op in self._layers.items():
            shape = cache_shape(op, blocks * BLOCK_TOKENS, self._kv_dtype)
            self._caches[index] = torch.empty(shape, dtype=self._kv_dtype, device=self._device)

    def block(self, number: int) -> list[torch.Tensor]:
        slots = slice(number * BLOCK_TOKENS, (number + 1) * BLOCK_TOKENS)
        return [half[slots].view(-1).view(torch.uint8) for cache in self._caches.values() for half in cache]

    def _check(self, batch: Batch, rows: int, least: int = 0) -> None:
        check_spans(batch, rows)
        blocks = np.frombuffer(b"".join(chunk.blocks for chunk in batch), np.int32)
        inside = not batch or least <= blocks.min() <= blocks.max() < self._blocks
        if not inside or not all(0 <= chunk.source < self._blocks for chunk in batch if chunk.source is not None):
            raise ValueError("a block number is outside the KV cache")


class EagerProgram(PagedProgram):
    def __init__(self, backend: "ReferenceBackend", ops: Sequence[Op]) -> None:
        self._backend = backend
        self._ops = ops
        self.step_bytes = sum(map(backend.size, multiplied(ops)))
        super().__init__(ops, backend.dtype, backend.device)

    def run(
        self,
        batch: Batch,
        inputs: Sequence[int] | torch.Tensor,
        out: torch.Tensor,
        layers: range | None = None,
        taps: Taps | None = None,
    ) -> int:
        if self._layers:
            self._check(batch, len(inputs))
        backend, chosen = self._backend, ops_of(self._ops, layers)
        stopwatch, hidden = taps and Stopwatch(backend.device), torch.as_tensor(inputs, device=backend.device)
        for index in chosen:
            if isinstance(op := self._ops[index], Embed):
                if not 0 <= hidden.min() <= hidden.max() < op.table.weight.shape[0]:
                    raise ValueError("a token id is outside the vocabulary")
                hidden = backend.embed(op.table, hidden)
            elif isinstance(op, Logits):
                normed = backend.norm(op.norm, hidden)
                if taps and taps.states is not None:
                    taps.states[: len(normed)] = normed
                hidden = backend.linear(op.table, normed[sampled_rows(batch)] if op.narrow else normed)
            elif isinstance(op, Attending) and op.narrow:
                queries = self._write(index, op, batch, self._open(op, backend.norm(op.norm, hidden)))
                kept, batch = sampled_rows(batch), narrowed(batch)
                if len(hidden := hidden[kept]):
                    hidden += self._close(op, backend.attend(op, self._caches[index], batch, queries[kept]))
            elif len(hidden):
                hidden = hidden + self._addition(index, batch, backend.norm(op.norm, hidden))
            if stopwatch:
                stopwatch.mark()
        out[: len(hidden)] = hidden
        if taps and stopwatch:
            taps.note_ends(self._ops[chosen.start : chosen.stop], stopwatch.read())
        return len(hidden)

    def part(
        self, index: int, part: Part, rows: torch.Tensor, batch: Batch = (), picks: torch.Tensor | None = None
    ) -> torch.Tensor:
        backend, op = self._backend, self._ops[index]
        assert not isinstance(op, Embed)
        if not len(rows):
            wide = part in (Part.ATTEND, Part.ROUTE)
            return rows.new_empty(0, part_widths(op, part)[1], dtype=torch.float32 if wide else backend.dtype)
        if isinstance(op, Attending) and part in (Part.WHOLE, Part.NORMED, Part.ATTEND):
            self._check(batch, len(rows), ELSEWHERE if part == Part.ATTEND else 0)
        match part, op:
            case Part.NORM, _:
                return backend.norm(op.norm, rows)
            case Part.WHOLE | Part.NORMED, _:
                return self._addition(index, batch, backend.norm(op.norm, rows) if part == Part.WHOLE else rows)
            case Part.ROUTE, Experts():
                return backend.route(op.routing, backend.linear(op.router, rows))
            case Part.ROUTED, Experts():
                assert picks is not None
                return backend.experts(op, rows, picks)
            case Part.SHARED, Experts():
                return self._shared(op, rows)
        assert isinstance(op, Attending)
        if part == Part.ATTEND:
            return backend.attend_partly(op, self._caches[index], batch, self._write(index, op, batch, rows)).flatten(1)
        return self._open(op, rows) if part == Part.OPEN else self._close(op, rows.unflatten(1, (op.heads, -1)))

    def _addition(self, index: int, batch: Batch, normed: torch.Tensor) -> torch.Tensor:
        backend, op = self._backend, self._ops[index]
        if isinstance(op, GatedMlp):
            return backend.mlp(op, normed)
        if isinstance(op, Experts):
            routed = backend.experts(op, normed, backend.route(op.routing, backend.linear(op.router, normed)))
            return routed + self._shared(op, normed) if op.shared else routed
        if isinstance(op, Embed | Logits):
            return backend.linear(op.table, normed)
        queries = self._write(index, op, batch, self._open(op, normed))
        return self._close(op, backend.attend(op, self._caches[index], batch, queries))

    def _shared(self, op: Experts, normed: torch.Tensor) -> torch.Tensor:
        added = self._backend.mlp(op.shared, normed) if op.shared else torch.zeros_like(normed)
        return added * self._backend.linear(op.shared_gate, normed).sigmoid().to(added) if op.shared_gate else added

    def _open(self, op: Attending, normed: torch.Tensor) -> torch.Tensor:
        backend = self._backend
        if isinstance(op, Attention):
            parts = [backend.linear(linear, normed) for linear in (op.query, op.key, op.value)]
            for at, norm in enumerate((op.query_norm, op.key_norm)):
                if norm:
                    parts[at] = backend.norm(norm, parts[at].unflatten(1, (-1, op.head_dim))).flatten(1)
            return torch.cat(parts, 1)
        key, turned = backend.linear(op.key, normed), op.head_dim - op.value_dim
        if op.query_down and op.query_norm:
            normed = backend.norm(op.query_norm, backend.linear(op.query_down, normed))
        queries = backend.linear(op.query, normed).unflatten(1, (op.heads, -1))
        queries = torch.cat([backend.by_head(op.keys, queries[..., :-turned]), queries[..., -turned:]], 2)
        return torch.cat([queries.flatten(1), backend.norm(op.key_norm, key[:, :-turned]), key[:, -turned:]], 1)

    def _write(self, index: int, op: Attending, batch: Batch, opened: torch.Tensor) -> torch.Tensor:
        return self._backend.turn_and_write(op, self._caches[index], batch, opened.unflatten(1, (-1, op.head_dim)))

    def _close(self, op: Attending, heads: torch.Tensor) -> torch.Tensor:
        heads = heads if isinstance(op, Attention) else self._backend.by_head(op.values, heads)
        return self._backend.linear(op.output, heads.flatten(1))
