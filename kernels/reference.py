"""All the arithmetic in plain torch: the definition that other back ends are tested against, and the fallback."""

from collections.abc import Iterator, Sequence

import torch
from torch.nn import functional

from midspan.kernels.batch import BLOCK_TOKENS, ELSEWHERE, Batch, Chunk
from midspan.kernels.eager import EagerProgram
from midspan.kernels.kv_cache import read_slots, write_slots
from midspan.kernels.ops import Attending, Experts, GatedMlp, Linear, Norm, Op, Rotary, Routing, linears, vectors
from midspan.kernels.sampling import BROKEN, SamplingParams


class ReferenceBackend:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.name = f"torch ({device.type})"
        self.device = device
        self.dtype = self.carry_dtype = dtype
        self.tensors: dict[str, torch.Tensor] = {}
        self._stacks: dict[str, torch.Tensor] = {}
        """By the name of the first matrix. `tensors` has views of them."""

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def compile(self, ops: Sequence[Op]) -> EagerProgram:
        for op in ops:
            self._load(op)
        return EagerProgram(self, ops)

    def _load(self, op: Op) -> None:
        for stack in (value for value in vars(op).values() if isinstance(value, tuple)):
            if (first := stack[0].weight).name not in self._stacks:
                self._stacks[first.name] = torch.empty(len(stack), *first.shape, dtype=self.dtype, device=self.device)
                for linear, matrix in zip(stack, self._stacks[first.name], strict=True):
                    self.tensors[linear.weight.name] = matrix.copy_(linear.weight.read())
        exact = {linear.weight.name for linear in linears(op) if linear.exact}
        exact |= {op.routing.bias.name} if isinstance(op, Experts) and op.routing.bias else set()
        for weight in (*vectors(op), *(linear.weight for linear in linears(op))):
            if weight.name not in self.tensors:
                dtype = torch.float32 if weight.name in exact else self.dtype
                self.tensors[weight.name] = weight.read().to(self.device, dtype, copy=True)

    def size(self, linear: Linear) -> int:
        return self.tensors[linear.weight.name].nbytes

    def wait(self) -> None:
        if self.device.type != "cpu":
            getattr(torch, self.device.type).current_stream(self.device).synchronize()

    def sample(self, logits: torch.Tensor, draws: Sequence[SamplingParams]) -> list[int]:
        return [_sample(row, draw) for row, draw in zip(logits[: len(draws)].cpu(), draws, strict=True)]

    # What a program calls. An accelerator's back end replaces these.

    def embed(self, table: Linear, tokens: torch.Tensor) -> torch.Tensor:
        return self.tensors[table.weight.name][tokens]

    def norm(self, norm: Norm, x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.epsilon)
        return wide.to(x.dtype) * self.tensors[norm.weight.name]

    def linear(self, linear: Linear, x: torch.Tensor) -> torch.Tensor:
        weight = self.tensors[linear.weight.name]
        return functional.linear(x.to(weight.dtype), weight, self.tensors[linear.bias.name] if linear.bias else None)

    def by_head(self, stack: Sequence[Linear], x: torch.Tensor) -> torch.Tensor:
        """Multiplies [rows, heads, inputs] by a matrix for each head."""
        return torch.einsum("rhi,hoi->rho", x, self._stacks[stack[0].weight.name])

    def mlp(self, op: GatedMlp, x: torch.Tensor) -> torch.Tensor:
        return self.linear(op.down, functional.silu(self.linear(op.gate, x)) * self.linear(op.up, x))

    def route(self, routing: Routing, logits: torch.Tensor) -> torch.Tensor:
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        ranked = scores + self.tensors[routing.bias.name] if routing.bias else scores
        if routing.kept_groups < routing.groups:
            grouped = ranked.unflatten(1, (routing.groups, -1))
            merits = grouped.topk(routing.group_best).values.sum(2)
            dropped = torch.ones_like(merits, dtype=torch.bool).scatter(1, merits.topk(routing.kept_groups)[1], False)
            ranked = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
        weights = scores.gather(1, numbers := ranked.topk(routing.chosen).indices)
        if routing.normalise:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return torch.cat([numbers.float(), weights * routing.scale], 1)

    def experts(self, op: Experts, x: torch.Tensor, picks: torch.Tensor) -> torch.Tensor:
        numbers, weights = picks.chunk(2, 1)
        held, total = numbers.long() - op.first, torch.zeros_like(x, dtype=torch.float32)
        for expert in (expert for expert in held.unique().tolist() if 0 <= expert < len(op.gates)):
            rows, places = torch.where(held == expert)
            mlp = GatedMlp(op.norm, op.gates[expert], op.ups[expert], op.downs[expert])
            total.index_add_(0, rows, self.mlp(mlp, x[rows]) * weights[rows, places, None])
        return total.to(x.dtype)

    def turn_and_write(self, op: Attending, cache: torch.Tensor, batch: Batch, heads: torch.Tensor) -> torch.Tensor:
        """Takes [rows, the heads of queries, keys and values, head_dim], and returns the queries, turned."""
        positions = torch.cat([torch.arange(chunk.start, chunk.start + chunk.rows) for chunk in batch]).to(self.device)
        heads, turned = heads.clone(), op.heads + op.kv_heads
        heads[:, :turned] = _rotate(op.rotary, heads[:, :turned], positions)
        new = heads[:, op.heads :].unflatten(1, (len(cache), -1)).transpose(0, 1)
        for chunk, rows in zip(batch, new.split([chunk.rows for chunk in batch], 1), strict=True):
            if chunk.source is not None:  # It comes after the span that it branches from.
                by_block = cache.unflatten(1, (-1, BLOCK_TOKENS))
                by_block[:, chunk.blocks[chunk.start // BLOCK_TOKENS]] = by_block[:, chunk.source].clone()
            positions, slots = self._held(chunk, chunk.start)
            write_slots(op, cache, slots, rows[:, positions - chunk.start])
        return heads[:, : op.heads]

    def attend(self, op: Attending, cache: torch.Tensor, batch: Batch, queries: torch.Tensor) -> torch.Tensor:
        """From [rows, heads, head_dim] to [rows, heads, value_dim]."""
        outputs = [
            functional.scaled_dot_product_attention(
                own[None], keys[None], values[None], seen, scale=op.scale, enable_gqa=True
            )
            for own, keys, values, seen in self._contexts(op, cache, batch, queries)
        ]
        return torch.cat(outputs, 2)[0].transpose(0, 1)

    def attend_partly(self, op: Attending, cache: torch.Tensor, batch: Batch, queries: torch.Tensor) -> torch.Tensor:
        """The same over the blocks that are here, in the form of `Part.ATTEND`."""
        outputs = []
        for own, keys, values, seen in self._contexts(op, cache, batch, queries):
            scores = own.float().unflatten(0, (op.kv_heads, -1)) @ keys.float()[:, None].mT * op.scale
            totals = (scores := scores.masked_fill(~seen, -torch.inf)).logsumexp(3, keepdim=True)
            weights = (scores - totals).exp().masked_fill(~seen, 0)
            outputs.append(torch.cat([weights @ values.float()[:, None], totals], 3).flatten(0, 1))
        return torch.cat(outputs, 1).transpose(0, 1)

    def _contexts(
        self, op: Attending, cache: torch.Tensor, batch: Batch, queries: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, ...]]:
        """Each span's queries, keys and values, head first, and which tokens each row sees."""
        for chunk, own in zip(batch, queries.split([chunk.rows for chunk in batch]), strict=True):
            positions, slots = self._held(chunk, max(0, chunk.start + 1 - op.window) if op.window else 0)
            back = torch.arange(chunk.start, chunk.start + chunk.rows, device=self.device)[:, None] - positions
            seen = (back >= 0) & (back < op.window) if op.window else back >= 0
            held = read_slots(op, cache, slots, queries.dtype).transpose(1, 2)
            yield own.transpose(0, 1), held[0], held[-1, ..., : op.value_dim], seen

    def _held(self, chunk: Chunk, first: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The positions from `first` to the span's end whose blocks are here, and their slots."""
        positions = torch.arange(first, chunk.start + chunk.rows)
        blocks = torch.tensor(chunk.blocks.tolist())[positions // BLOCK_TOKENS]
        slots, here = blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS, blocks != ELSEWHERE
        return positions[here].to(self.device), slots[here].to(self.device)


def _rotate(rotary: Rotary, heads: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    angles = positions[:, None, None].float() * torch.tensor(rotary.frequencies, device=heads.device)
    cos, sin, half = angles.cos() * rotary.scale, angles.sin() * rotary.scale, len(rotary.frequencies)
    rest, low, high = heads.float().split([heads.shape[2] - 2 * half, half, half], dim=2)
    return torch.cat([rest, low * cos - high * sin, high * cos + low * sin], dim=2).to(heads.dtype)


def _scramble(x: torch.Tensor) -> torch.Tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ x >> 16


def waits(tokens: torch.Tensor, low: torch.Tensor | int, high: torch.Tensor | int) -> torch.Tensor:
    """Each token's at a probability of 1, under the key that has these two halves."""
    noise = _scramble(_scramble(tokens + low & 0xFFFFFFFF) ^ high)
    return -torch.log1p((noise.double() + 0.5) / -(2**32))


def _sample(logits: torch.Tensor, draw: SamplingParams) -> int:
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
    return int((weights / waits(torch.arange(len(logits)), draw.key & 0xFFFFFFFF, draw.key >> 32)).argmax())
