"""The interface of every back end. A model is a list of fused ops, which a back end compiles into a program."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Protocol, TypeAlias

import torch

from midspan.kernels.batch import Batch
from midspan.kernels.sampling import SamplingParams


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
    exact: bool = False
    """Held and multiplied in float32, whatever the others are."""


@dataclass(frozen=True)
class Norm:
    weight: Weight
    epsilon: float


@dataclass(frozen=True)
class Rotary:
    """Of a head's last dimensions, turns i and i + half by position x frequencies[i]."""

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
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    """Both act on each head, before it is turned."""
    window: int = 0
    """If not 0, a row sees only so many tokens, its own included."""

    @property
    def head_dim(self) -> int:
        return 2 * len(self.rotary.frequencies)

    @property
    def value_dim(self) -> int:
        return self.head_dim

    @property
    def scale(self) -> float:
        return float(self.head_dim**-0.5)

    @property
    def cached_dims(self) -> int:
        """Of one token."""
        return 2 * self.kv_heads * self.head_dim

    @property
    def heads(self) -> int:
        return self.query.weight.shape[0] // self.head_dim

    @property
    def kv_heads(self) -> int:
        return self.key.weight.shape[0] // self.head_dim


@dataclass(frozen=True)
class LatentAttention:
    """Attention whose cache holds one key for all heads: a normed latent, then the dimensions that are turned.

    The latent is the value too. Each head's query is brought into the latent's space by its matrix in `keys`, and
    what it attends to is brought out by its matrix in `values`, so the cache is never expanded.
    """

    norm: Norm
    query: Linear
    """For each head, the inputs of `keys` and then the dimensions that are turned."""
    key: Linear
    key_norm: Norm
    keys: tuple[Linear, ...]
    values: tuple[Linear, ...]
    output: Linear
    rotary: Rotary
    scale: float
    narrow: bool = False
    query_down: Linear | None = None
    query_norm: Norm | None = None
    """If given, these two come before `query`."""

    kv_heads = 1
    window = 0

    @property
    def heads(self) -> int:
        return len(self.keys)

    @property
    def head_dim(self) -> int:
        return self.key.weight.shape[0]

    @property
    def value_dim(self) -> int:
        return self.key_norm.weight.shape[0]

    @property
    def cached_dims(self) -> int:
        return self.head_dim


@dataclass(frozen=True)
class GatedMlp:
    """Norm, then down(silu(gate x) * up x), added to the residual."""

    norm: Norm
    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Routing:
    """How a row picks `chosen` experts from the router's scores, and weighs them."""

    chosen: int
    sigmoid: bool = False
    """Or else softmax."""
    bias: Weight | None = None
    """Added to the scores for picking, and not for weighing."""
    groups: int = 1
    kept_groups: int = 1
    group_best: int = 1
    """Experts are picked from the kept groups, which are ranked by the sum of their best one or two."""
    normalise: bool = False
    scale: float = 1.0


@dataclass(frozen=True)
class Experts:
    """Norm, then the weighted sum of the gated MLPs that each row picks and a shared one, added to the residual."""

    norm: Norm
    router: Linear
    routing: Routing
    gates: tuple[Linear, ...]
    ups: tuple[Linear, ...]
    downs: tuple[Linear, ...]
    shared: GatedMlp | None = None
    """Its norm is the same."""
    shared_gate: Linear | None = None
    """One output, whose sigmoid weighs the shared MLP."""
    first: int = 0
    """The number of the first expert that is held here. Those not held add nothing."""


@dataclass(frozen=True)
class Logits:
    """Norm, then a float32 score for every token. With `narrow`, every row is normed and the sampled ones scored."""

    norm: Norm
    table: Linear
    narrow: bool = False


Attending: TypeAlias = Attention | LatentAttention
Op: TypeAlias = Embed | Attending | GatedMlp | Experts | Logits


class Part(IntEnum):
    """A piece of one op, for ranks that exchange rows in the middle of it. None narrows, or adds the residual."""

    NORM = 0
    WHOLE = 1
    """All that the op would add to the residual, or the logits."""
    NORMED = 2
    """The same, from rows that have been normed."""
    OPEN = 3
    """From normed rows to their queries, keys and, unless they are latent, values, side by side and not yet turned."""
    ATTEND = 4
    """From those to float32: for each head its output, then the log of its sum of weights. A block number of -1 means
    that another rank has the block. A head that sees no token gives zeros and minus infinity."""
    CLOSE = 5
    """From the heads' outputs to the addition."""
    ROUTE = 6
    """From normed rows to their *picks*, in float32: the experts' numbers, then their weights."""
    ROUTED = 7
    """From normed rows and their picks to what the experts held here add."""
    SHARED = 8
    """From normed rows to what the shared MLP adds."""


def width_of(op: Op) -> int:
    """Of the hidden state."""
    return op.table.weight.shape[1] if isinstance(op, Embed) else op.norm.weight.shape[0]


def part_widths(op: Op, part: Part) -> tuple[int, int]:
    """Of the rows that it takes and gives."""
    width = width_of(op)
    if isinstance(op, Attending):
        opened = op.heads * op.head_dim + op.cached_dims
        own = {
            Part.OPEN: (width, opened),
            Part.ATTEND: (opened, op.heads * (op.value_dim + 1)),
            Part.CLOSE: (op.heads * op.value_dim, width),
        }
    elif isinstance(op, Experts):
        own = {Part.ROUTE: (width, 2 * op.routing.chosen), Part.ROUTED: (width, width), Part.SHARED: (width, width)}
    else:
        own = {}
    whole = width, op.table.weight.shape[0] if isinstance(op, Logits) else width
    return ({Part.NORM: (width, width), Part.WHOLE: whole, Part.NORMED: whole} | own)[part]


def linears(op: Op) -> Iterator[Linear]:
    """An op's matrices, in the order of its fields."""
    for value in vars(op).values():
        if isinstance(value, Linear):
            yield value
        elif isinstance(value, tuple):
            yield from value
        elif isinstance(value, GatedMlp):
            yield from linears(value)


def vectors(op: Op) -> Iterator[Weight]:
    """Its norms' weights and its biases."""
    yield from (value.weight for value in vars(op).values() if isinstance(value, Norm))
    yield from (linear.bias for linear in linears(op) if linear.bias)
    if isinstance(op, Experts) and op.routing.bias:
        yield op.routing.bias


def multiplied(ops: Sequence[Op]) -> Iterator[Linear]:
    """The matrices that one row meets. The first experts stand for those that it picks."""
    for op in ops:
        if isinstance(op, Experts):
            count = op.routing.chosen
            op = replace(op, gates=op.gates[:count], ups=op.ups[:count], downs=op.downs[:count])
        yield from () if isinstance(op, Embed) else linears(op)


def ops_of(ops: Sequence[Op], layers: range | None) -> range:
    """The ops that make up some of a stage's layers. A layer starts with its attention."""
    if layers is None:
        return range(len(ops))
    borders = [0, *[index for index, op in enumerate(ops) if isinstance(op, Attending)][1:], len(ops)]
    return range(borders[layers.start], borders[layers.stop])


@dataclass(slots=True)
class Taps:
    """What a run gives besides its rows."""

    states: torch.Tensor | None = None
    """float32 [rows, width], for the hidden states that Logits has normed."""
    laps: list[int] = field(default_factory=list)
    """The nanoseconds that the embedding, each layer and the logits took, of those that ran."""

    def note_ends(self, ops: Sequence[Op], ends: Sequence[int]) -> None:
        """`ends` has each op's end, from the start of the run."""
        self.laps = []
        for op, began, ended in zip(ops, [0, *ends], ends, strict=False):
            if isinstance(op, Embed | Attending | Logits) or not self.laps:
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


class LocalProgram(Program, Protocol):
    """One whose weights and KV are in this process."""

    def block(self, number: int) -> list[torch.Tensor]:
        """A block's KV, as flat views of bytes."""

    def part(
        self, index: int, part: Part, rows: torch.Tensor, batch: Batch = (), picks: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Runs a part of the op at `index`. Rows, of which there may be none, default to the `carry_dtype`."""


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

    def compile(self, ops: Sequence[Op]) -> LocalProgram: ...

    def wait(self) -> None:
        """Returns once the device has done all that it was given."""

    def sample(self, logits: torch.Tensor, draws: Sequence[SamplingParams]) -> list[int]:
        """A token for each draw, from the first rows of `logits`."""
