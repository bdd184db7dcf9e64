"""Stage times and sizes from a model's shapes and a machine's two roofs. It needs no weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from midspan.kernels.ops import Attention, Embed, Linear, Logits, Op, linears
from midspan.shared.costs import StageCosts, doublings
from midspan.shared.deployment import Deployment
from midspan.shared.models.families import Model, build_model

STAGE_SECONDS = 0.0004
"""What a service adds to each stage."""
KNEE = 3
"""Reading and multiplying overlap, but not wholly: their times combine in this norm."""
_QUANTISED_BYTES = {"int8": 8.5 / 8, "int4": 4.5 / 8}


class Hardware(NamedTuple):
    """What a machine sustains, which is less than its data sheet says."""

    bytes_per_second: float
    flops: float
    attention_flops: float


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
    return build_model(deployment.config, lambda name, *shape: MadeUpWeight(name, shape, stored))


def parameters(matrices: Sequence[Linear]) -> int:
    return sum(math.prod(linear.weight.shape) for linear in matrices)


def pair_flops(ops: Sequence[Op]) -> int:
    """For one row to attend to one token, in the layers that do so for every row."""
    return sum(4 * op.heads * op.head_dim for op in ops if isinstance(op, Attention) and not op.narrow)


class Roofline:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment

    def weight_bytes(self, ops: Sequence[Op]) -> int:
        """A tied table counts once."""
        sizes = {linear.weight.name: self._bytes(op, linear) for op in ops for linear in linears(op)}
        return round(sum(sizes.values()))

    def kv_bytes_per_token(self, ops: Sequence[Op]) -> int:
        exact, int8 = self._deployment.dtype == "float32", self._deployment.settings.kv_cache_dtype == "int8"
        heads = [op for op in ops if isinstance(op, Attention)]
        return sum(2 * op.kv_heads * (op.head_dim + 4 if int8 else op.head_dim * (4 if exact else 2)) for op in heads)

    def _bytes(self, op: Op, linear: Linear) -> float:
        if (quantize := self._deployment.settings.quantize) == "none":
            return parameters([linear]) * linear.weight.dtype.itemsize
        return parameters([linear]) * _QUANTISED_BYTES["int8" if isinstance(op, Embed | Logits) else quantize]

    def costs(self, ops: Sequence[Op], hardware: Hardware) -> StageCosts:
        every_row: list[tuple[Op, Linear]] = []
        sampled_rows: list[tuple[Op, Linear]] = []
        narrowed = False
        for op in (op for op in ops if not isinstance(op, Embed)):
            narrowed |= isinstance(op, Logits) or (isinstance(op, Attention) and op.narrow)
            for linear in linears(op):
                writes_kv = isinstance(op, Attention) and linear in (op.key, op.value)
                (sampled_rows if narrowed and not writes_kv else every_row).append((op, linear))

        def curve(matrices: list[tuple[Op, Linear]], fixed: float) -> list[tuple[int, float]]:
            reading = sum(self._bytes(*pair) for pair in matrices) / hardware.bytes_per_second
            row = 2 * parameters([linear for _, linear in matrices]) / hardware.flops
            counts = doublings(self._deployment.settings.step_tokens)
            return [(rows, fixed + (reading**KNEE + (rows * row) ** KNEE) ** (1 / KNEE)) for rows in counts]

        return StageCosts(
            layers=sum(isinstance(op, Attention) for op in ops),
            rows=curve(every_row, STAGE_SECONDS if ops else 0.0),
            sampled=curve(sampled_rows, 0.0),
            read=self.kv_bytes_per_token(ops) / hardware.bytes_per_second,
            pair=pair_flops(ops) / hardware.attention_flops,
        )
