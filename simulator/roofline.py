"""Stage times and sizes from a model's shapes and a machine's two roofs. It needs no weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from midspan.kernels.ops import Attending, Embed, Experts, Linear, Logits, Op, linears
from midspan.shared.cost_model.costs import StageCosts, doublings
from midspan.shared.distributed.rank_batch import MIN_PIECE
from midspan.shared.distributed.sharding import shard
from midspan.shared.models.families import Model, build_model
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.parallel_layout import ParallelLayout

STAGE_SECONDS = 0.0004
"""What a service adds to each stage."""
COLLECTIVE_SECONDS = 30e-6
ALONE = ParallelLayout()
KNEE = 3
"""Reading and multiplying overlap, but not wholly: their times combine in this norm."""
_QUANTISED_BYTES = {"int8": 8.5 / 8, "int4": 4.5 / 8}


class Hardware(NamedTuple):
    """What a machine sustains, which is less than its data sheet says."""

    bytes_per_second: float
    flops: float
    attention_flops: float
    fabric: float = 25e9
    """Bytes a second from one rank to the others."""


@dataclass(frozen=True)
class MadeUpWeight:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    origin: str = ""
    version: str = ""

    def read(self, first: int = 0, end: int | None = None) -> torch.Tensor:
        row = (torch.randn(self.shape[1:]) / self.shape[-1]).to(self.dtype)
        return row.expand(len(range(self.shape[0])[first:end]), *self.shape[1:])


def made_up_model(deployment: Deployment) -> Model:
    stored = getattr(torch, deployment.config.dtype)
    widened = deployment.config.schemes and deployment.dtype == "float32"

    def weight(name: str, *shape: int) -> MadeUpWeight:
        return MadeUpWeight(name, shape, torch.float32 if widened and name.startswith("model.layers.") else stored)

    return build_model(deployment.config, weight)


def parameters(matrices: Sequence[Linear]) -> int:
    return sum(math.prod(linear.weight.shape) for linear in matrices)


def pair_flops(ops: Sequence[Op]) -> int:
    """For one row to attend to one token, in the layers that do so for every row."""
    return sum(2 * op.heads * (op.head_dim + op.value_dim) for op in ops if isinstance(op, Attending) and not op.narrow)


class _Work(NamedTuple):
    """One rank's, for some of an op's matrices."""

    bytes: float
    parameters: float
    chance: float = 1.0
    """That a row needs any one of them."""


class Roofline:
    """Its sizes are those of the first rank of a pipeline stage, which has the largest shard."""

    def __init__(self, deployment: Deployment, layout: ParallelLayout = ALONE, streams: int = 1) -> None:
        self._deployment, self._layout = deployment, layout
        self._cells = min(layout.dp, streams)
        """The data-parallel cells that have a sequence."""

    def _own(self, ops: Sequence[Op]) -> list[Op]:
        return [shard(op, self._layout, 0) for op in ops]

    def weight_bytes(self, ops: Sequence[Op]) -> int:
        """A tied table counts once."""
        sizes = {linear.weight.name: self._bytes(op, linear) for op in self._own(ops) for linear in linears(op)}
        return round(sum(sizes.values()))

    def kv_bytes_per_token(self, ops: Sequence[Op]) -> int:
        exact, int8 = self._deployment.dtype == "float32", self._deployment.settings.kv_cache_dtype == "int8"
        layers = self._own([op for op in ops if isinstance(op, Attending)])
        sizes = ((op.cached_dims, op.head_dim) for op in layers if isinstance(op, Attending))
        return sum(dims + 4 * dims // head if int8 else dims * (4 if exact else 2) for dims, head in sizes)

    def _bytes(self, op: Op, linear: Linear) -> float:
        if (quantize := self._deployment.settings.quantize) == "none" or linear.exact:
            return parameters([linear]) * (4 if linear.exact else linear.weight.dtype.itemsize)
        return parameters([linear]) * _QUANTISED_BYTES["int8" if isinstance(op, Embed | Logits) else quantize]

    def costs(self, ops: Sequence[Op], hardware: Hardware) -> StageCosts:
        """Of a step through all the pipeline stages."""
        own, narrowed = self._own(ops), False
        every_row: list[_Work] = []
        sampled_rows: list[_Work] = []
        for op in (op for op in own if not isinstance(op, Embed)):
            narrowed |= isinstance(op, Logits) or (isinstance(op, Attending) and op.narrow)
            if isinstance(op, Experts):
                routed = self._work(op, [*op.gates, *op.ups, *op.downs])
                chance = op.routing.chosen / op.router.weight.shape[0]
                (sampled_rows if narrowed else every_row).append(routed._replace(chance=chance))
                op = replace(op, gates=(), ups=(), downs=())
            writes_kv = [getattr(op, name, None) for name in ("key", "value")]
            for linear in linears(op):
                (sampled_rows if narrowed and linear not in writes_kv else every_row).append(self._work(op, [linear]))

        counts, fixed = doublings(self._deployment.settings.step_tokens), STAGE_SECONDS * self._layout.pp * bool(ops)
        sharers = self._cells * self._layout.cp
        return StageCosts(
            layers=sum(isinstance(op, Attending) for op in ops),
            rows=[(n, fixed + self._seconds(every_row, n, hardware) + self._talk(ops, n, hardware)) for n in counts],
            sampled=[(count, self._seconds(sampled_rows, count, hardware)) for count in counts],
            read=self.kv_bytes_per_token(ops) / hardware.bytes_per_second / sharers,
            pair=pair_flops(own) / hardware.attention_flops / sharers,
        )

    def _work(self, op: Op, matrices: Sequence[Linear]) -> _Work:
        return _Work(sum(self._bytes(op, linear) for linear in matrices), parameters(matrices))

    def _rows(self, rows: int) -> float:
        """Of a step's, those that a rank multiplies by a matrix that is not an expert's."""
        layout, own = self._layout, -(-rows // self._cells)
        return own / layout.cp if own >= MIN_PIECE * layout.cp * layout.tp else own

    def _seconds(self, works: Sequence[_Work], rows: int, hardware: Hardware) -> float:
        layout, reading, multiplying = self._layout, 0.0, 0.0
        for work in works:
            spread = work.chance < 1 and layout.ep > 1
            own = max(1, rows * layout.ep / layout.stage_size) if spread else self._rows(rows)
            reading += work.bytes * (1 - (1 - work.chance) ** own) / hardware.bytes_per_second
            multiplying += 2 * work.parameters * work.chance * own / hardware.flops
        return float((reading**KNEE + multiplying**KNEE) ** (1 / KNEE))

    def _talk(self, ops: Sequence[Op], rows: int, hardware: Hardware) -> float:
        """In collectives, none of which overlaps with arithmetic."""
        layout, own, calls, size = self._layout, self._rows(rows), 0, 0.0
        for op in ops:
            if isinstance(op, Experts) and layout.ep > 1:
                calls += 3 + (layout.cp * layout.tp > 1)
                size += 2 * own / layout.tp * min(op.routing.chosen, layout.ep) * self._deployment.row_bytes
            elif layout.tp > 1:
                calls, size = calls + 1, size + 2 * own * self._deployment.row_bytes
            if isinstance(op, Attending) and layout.cp > 1:
                calls, size = calls + 2, size + own * layout.cp * op.heads / layout.tp * 6 * op.head_dim
        return calls * COLLECTIVE_SECONDS + size / hardware.fabric
