"""The interface of every back end. A model is a list of fused ops, which a back end compiles into a program."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

import torch

from midspan.kernels.batch import Batch
from midspan.kernels.draw import Draw


class Weight(Protocol):
    """A tensor still on disk. Back ends read it in pieces, so that loading never holds two copies."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def origin(self) -> str:
        """Names the file that holds it."""

    @property
    def version(self) -> str:
        """Changes when that file does."""

    def read(self, first: int = 0, end: int | None = None) -> torch.Tensor: ...


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class Norm:
    weight: Weight
    epsilon: float


@dataclass(frozen=True)
class Rotary:
    """Turns dimensions i and i + half of each head by position x frequencies[i]."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class Embed:
    """Token ids to hidden states."""

    table: Linear


@dataclass(frozen=True)
class Attention:
    """Norm, QKV, rotary positions, KV write, paged causal attention and projection, added to the residual.

    With `narrow`, rows that are not sampled only write their KV, and are dropped from here on.
    """

    norm: Norm
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    rotary: Rotary
    narrow: bool = False

    @property
    def head_dim(self) -> int:
        return 2 * len(self.rotary.frequencies)

    @property
    def heads(self) -> int:
        return self.query.weight.shape[0] // self.head_dim

    @property
    def kv_heads(self) -> int:
        return self.key.weight.shape[0] // self.head_dim


@dataclass(frozen=True)
class GatedMlp:
    """Norm, then down(silu(gate x) * up x), added to the residual."""

    norm: Norm
    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Logits:
    """Norm, then a float32 score for every token."""

    norm: Norm
    table: Linear


Op: TypeAlias = Embed | Attention | GatedMlp | Logits


def linears(op: Op) -> Iterator[Linear]:
    """An op's matrices, in the order of its fields. The first one reads, or is, the hidden state."""
    return (value for value in vars(op).values() if isinstance(value, Linear))


def multiplied(ops: Sequence[Op]) -> Iterator[Linear]:
    return (linear for op in ops if not isinstance(op, Embed) for linear in linears(op))


def ops_of(ops: Sequence[Op], layers: range | None) -> range:
    """The ops that make up some of a stage's layers. A layer starts with its attention."""
    if layers is None:
        return range(len(ops))
    borders = [0, *[index for index, op in enumerate(ops) if isinstance(op, Attention)][1:], len(ops)]
    return range(borders[layers.start], borders[layers.stop])


@dataclass(slots=True)
class Taps:
    """What a run gives besides its rows."""

    states: torch.Tensor | None = None
    """float32 [rows, width], for the normed hidden states that Logits multiplies."""
    laps: list[int] = field(default_factory=list)
    """The nanoseconds that the embedding, each layer and the logits took, of those that ran."""

    def note_ends(self, ops: Sequence[Op], ends: Sequence[int]) -> None:
        """`ends` has each op's end, from the start of the run."""
        self.laps = []
        for op, began, ended in zip(ops, [0, *ends], ends, strict=False):
            if isinstance(op, Embed | Attention | Logits) or not self.laps:
                self.laps.append(0)
            self.laps[-1] += ended - began


class Program(Protocol):
    """Ops with their weights loaded, and the KV cache of their attention."""

    @property
    def layers(self) -> int: ...

    @property
    def block_bytes(self) -> int:
        """What one block of KV takes, over all the layers."""

    @property
    def step_bytes(self) -> int:
        """The weights that every step reads. An embedding gives a row, not its table."""

    def allocate(self, blocks: int) -> None: ...

    def block(self, number: int) -> list[torch.Tensor]:
        """A block's KV, as flat views of bytes."""

    def run(
        self,
        batch: Batch,
        inputs: Sequence[int] | torch.Tensor,
        out: torch.Tensor,
        layers: range | None = None,
        taps: Taps | None = None,
    ) -> int:
        """Write rows to the front of `out`, and return how many.

        `inputs` are token ids if the first op is Embed, else [rows, width] in the back end's dtype. `out` is
        float32 if the last op is Logits, else in that dtype. Tensors are contiguous. A batch that does not
        match the inputs or the cache raises ValueError.

        With `layers`, only that slice runs. Between slices, rows have the back end's `carry_dtype`, so that
        slicing changes no result, and `out` may be `inputs`.
        """


class Backend(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def dtype(self) -> torch.dtype:
        """Of the hidden states that enter and leave a program."""

    @property
    def carry_dtype(self) -> torch.dtype:
        """Of the hidden states within a program."""

    @property
    def weight_bytes(self) -> int:
        """Held for all the programs compiled so far."""

    def compile(self, ops: Sequence[Op]) -> Program: ...

    def wait(self) -> None:
        """Returns once the device has done all that it was given."""

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[int]:
        """A token for each draw, from the first rows of `logits`."""
