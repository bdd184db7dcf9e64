"""Weights that are pieces or rearrangements of others. Each reads only the rows that it is asked for."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from midspan.kernels.ops import Linear, Weight


@dataclass(frozen=True)
class View:
    source: Weight

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    @property
    def origin(self) -> str:
        return self.source.origin

    @property
    def version(self) -> str:
        return self.source.version


@dataclass(frozen=True)
class Widened(View):
    @property
    def name(self) -> str:
        return self.source.name

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def read(self, first: int = 0, end: int | None = None) -> torch.Tensor:
        return self.source.read(first, end).float()


@dataclass(frozen=True)
class Cut(View):
    axis: int
    kept: range

    @cached_property
    def name(self) -> str:
        return f"{self.source.name}[{':,' * self.axis}{self.kept.start}:{self.kept.stop}]"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(self.kept) if axis == self.axis else size for axis, size in enumerate(self.source.shape))

    def read(self, first: int = 0, end: int | None = None) -> torch.Tensor:
        if self.axis:
            return self.source.read(first, end)[:, self.kept.start : self.kept.stop]
        return self.source.read((rows := self.kept[first:end]).start, rows.stop)


@dataclass(frozen=True)
class Transposed(View):
    @cached_property
    def name(self) -> str:
        return f"{self.source.name}.T"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[::-1]

    def read(self, first: int = 0, end: int | None = None) -> torch.Tensor:
        return self.source.read().T[first:end]


@dataclass(frozen=True)
class Unpaired(View):
    """Of the last `turned` rows of each head, the even ones and then the odd ones: the order that `Rotary` turns."""

    head_dim: int
    turned: int

    @cached_property
    def name(self) -> str:
        return f"{self.source.name}.unpaired"

    def read(self, first: int = 0, end: int | None = None) -> torch.Tensor:
        wanted, size, rest = range(self.shape[0])[first:end], self.head_dim, self.head_dim - self.turned
        heads = self.source.read(wanted.start // size * size, -(-wanted.stop // size) * size).unflatten(0, (-1, size))
        rows = torch.cat([heads[:, :rest], heads[:, rest::2], heads[:, rest + 1 :: 2]], 1).flatten(0, 1)
        return rows[wanted.start % size :][: len(wanted)]


def outputs_of(linear: Linear, kept: range) -> Linear:
    return replace(linear, weight=Cut(linear.weight, 0, kept), bias=linear.bias and Cut(linear.bias, 0, kept))


def inputs_of(linear: Linear, kept: range) -> Linear:
    """Its products are to be added to those of the other inputs, so only the first piece keeps the bias."""
    return replace(linear, weight=Cut(linear.weight, 1, kept), bias=None if kept.start else linear.bias)
