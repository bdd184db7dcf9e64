"""Every op in plain torch: the definition that other back ends are tested against, and the fallback."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from midspan.kernels.batch import BLOCK_TOKENS, Batch, Span, blocks_for
from midspan.kernels.draw import BROKEN, Draw
from midspan.kernels.ops import (
    Attention,
    Embed,
    GatedMlp,
    Linear,
    Logits,
    Norm,
    Op,
    Rotary,
    Taps,
    Weight,
    linears,
    multiplied,
    ops_of,
)


class ReferenceBackend:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.name = f"torch ({device.type})"
        self.device = device
        self.dtype = self.carry_dtype = dtype
        self.tensors: dict[str, torch.Tensor] = {}

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def compile(self, ops: Sequence[Op]) -> "ReferenceProgram":
        for op in ops:
            weights: list[Weight | None] = [] if isinstance(op, Embed) else [op.norm.weight]
            weights += [weight for linear in linears(op) for weight in (linear.weight, linear.bias)]
            for weight in weights:
                if weight and weight.name not in self.tensors:
                    self.tensors[weight.name] = weight.read().to(self.device, self.dtype, copy=True)
        return ReferenceProgram(self, ops)

    def wait(self) -> None:
        if self.device.type != "cpu":
            getattr(torch, self.device.type).current_stream(self.device).synchronize()

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[int]:
        return [_sample(row, draw) for row, draw in zip(logits[: len(draws)].cpu(), draws, strict=True)]


class ReferenceProgram:
    def __init__(self, backend: ReferenceBackend, ops: Sequence[Op]) -> None:
        self._backend = backend
        self._ops = ops
        self._layers = {index: op for index, op in enumerate(ops) if isinstance(op, Attention)}
        self.layers = len(self._layers)
        numbers = sum(2 * op.kv_heads * op.head_dim for op in self._layers.values())
        self.block_bytes = BLOCK_TOKENS * numbers * backend.dtype.itemsize
        self.step_bytes = sum(backend.tensors[linear.weight.name].nbytes for linear in multiplied(ops))
        self.allocate(0)

    def allocate(self, blocks: int) -> None:
        self._blocks = blocks
        backend, slots = self._backend, blocks * BLOCK_TOKENS
        self._caches = {
            index: torch.empty(2, slots, op.kv_heads, op.head_dim, dtype=backend.dtype, device=backend.device)
            for index, op in self._layers.items()
        }

    def block(self, number: int) -> list[torch.Tensor]:
        slots = slice(number * BLOCK_TOKENS, (number + 1) * BLOCK_TOKENS)
        return [half[slots].view(-1).view(torch.uint8) for cache in self._caches.values() for half in cache]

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
        stopwatch, chosen = taps and _Stopwatch(self._backend.device), ops_of(self._ops, layers)
        hidden = torch.as_tensor(inputs, device=self._backend.device)
        for index in chosen:
            match op := self._ops[index]:
                case Embed():
                    if not 0 <= hidden.min() <= hidden.max() < op.table.weight.shape[0]:
                        raise ValueError("a token id is outside the vocabulary")
                    hidden = self._backend.tensors[op.table.weight.name][hidden]
                case Attention():
                    hidden, batch = self._attention(op, self._caches[index], hidden, batch)
                case GatedMlp():
                    normed = self._norm(op.norm, hidden)
                    gated = functional.silu(self._linear(op.gate, normed)) * self._linear(op.up, normed)
                    hidden = hidden + self._linear(op.down, gated)
                case Logits():
                    normed = self._norm(op.norm, hidden)
                    if taps and taps.states is not None:
                        taps.states[: len(normed)] = normed
                    hidden = self._linear(op.table, normed)
            if stopwatch:
                stopwatch.mark()
        out[: len(hidden)] = hidden
        if taps and stopwatch:
            taps.note_ends(self._ops[chosen.start : chosen.stop], stopwatch.read())
        return len(hidden)

    def _check(self, batch: Batch, rows: int) -> None:
        fits = all(
            span.start >= 0 and 0 <= span.sampled <= span.rows > 0
            and blocks_for(span.start + span.rows) <= len(span.blocks)
            for span in batch
        )  # fmt: skip
        if not fits or sum(span.rows for span in batch) != rows:
            raise ValueError("the batch's spans do not match its rows and blocks")
        if not all(0 <= block < self._blocks for span in batch for block in (*span.blocks, span.source or 0)):
            raise ValueError("a block number is outside the KV cache")

    def _linear(self, linear: Linear, x: torch.Tensor) -> torch.Tensor:
        tensors = self._backend.tensors
        return functional.linear(x, tensors[linear.weight.name], tensors[linear.bias.name] if linear.bias else None)

    def _norm(self, norm: Norm, x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.epsilon)
        return wide.to(x.dtype) * self._backend.tensors[norm.weight.name]

    def _attention(
        self, op: Attention, cache: torch.Tensor, hidden: torch.Tensor, batch: Batch
    ) -> tuple[torch.Tensor, Batch]:
        normed = self._norm(op.norm, hidden)
        heads = (
            self._linear(linear, normed).unflatten(1, (-1, op.head_dim)) for linear in (op.query, op.key, op.value)
        )
        sizes = [span.rows for span in batch]
        residuals, attended, spans = [], [], []
        for span, residual, queries, keys, values in zip(
            batch, *(x.split(sizes) for x in (hidden, *heads)), strict=True
        ):
            end = span.start + span.rows
            positions = torch.arange(end, device=hidden.device)
            table = torch.tensor(span.blocks.tolist(), device=hidden.device)
            slots = table[positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
            if span.source is not None:  # It comes after the span that it branches from.
                by_block = cache.unflatten(1, (-1, BLOCK_TOKENS))
                by_block[:, span.blocks[span.start // BLOCK_TOKENS]] = by_block[:, span.source].clone()
            cache[0, slots[span.start :]] = _rotate(op.rotary, keys, positions[span.start :])
            cache[1, slots[span.start :]] = values
            kept = span.sampled if op.narrow else span.rows
            if not kept:
                continue
            output = functional.scaled_dot_product_attention(
                _rotate(op.rotary, queries[-kept:], positions[-kept:]).transpose(0, 1)[None],
                cache[0, slots].transpose(0, 1)[None],
                cache[1, slots].transpose(0, 1)[None],
                attn_mask=positions <= positions[-kept:, None],
                enable_gqa=True,
            )
            residuals.append(residual[-kept:])
            attended.append(output[0].transpose(0, 1).flatten(1))
            spans.append(Span(end - kept, kept, span.sampled, span.blocks, span.source))
        if not spans:
            return hidden[:0], spans
        return torch.cat(residuals) + self._linear(op.output, torch.cat(attended)), spans


class _Stopwatch:
    """An accelerator runs behind the host, so there the marks are events in its own stream."""

    def __init__(self, device: torch.device) -> None:
        self._event = None if device.type == "cpu" else getattr(torch, device.type).Event
        self._marks: list[Any] = []
        self.mark()

    def mark(self) -> None:
        if self._event:
            self._marks.append(event := self._event(enable_timing=True))
            event.record()
        else:
            self._marks.append(time.perf_counter_ns())

    def read(self) -> list[int]:
        first, *later = self._marks
        if not self._event:
            return [mark - first for mark in later]
        later[-1].synchronize()
        return [round(1e6 * first.elapsed_time(mark)) for mark in later]


def _rotate(rotary: Rotary, heads: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    angles = positions[:, None, None].float() * torch.tensor(rotary.frequencies, device=heads.device)
    cos, sin = angles.cos() * rotary.scale, angles.sin() * rotary.scale
    low, high = heads.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)


def _scramble(x: torch.Tensor) -> torch.Tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ x >> 16


def _sample(logits: torch.Tensor, draw: Draw) -> int:
    if not logits.max().isfinite():
        return BROKEN
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / draw.temperature).exp()
    if 0 < draw.top_k < len(logits):
        weights[weights < weights.topk(draw.top_k).values[-1]] = 0
    if draw.top_p < 1:
        ordered = weights.sort(descending=True).values
        mass = ordered.cumsum(0)
        weights[weights < ordered[torch.searchsorted(mass, draw.top_p * mass[-1])]] = 0
    weights[weights < draw.min_p] = 0
    noise = _scramble(_scramble(torch.arange(len(logits)) + (draw.key & 0xFFFFFFFF) & 0xFFFFFFFF) ^ draw.key >> 32)
    return int((weights / -torch.log1p((noise.double() + 0.5) / -(2**32))).argmax())
