"""What a leader tells its ranks. Each follows every decision, in the order of their numbers."""

from array import array
from itertools import count
from typing import Self, TypeAlias

from msgspec import Struct, msgpack

from midspan.kernels.batch import Chunk, blocks_for
from midspan.shared.distributed.control_channel import ControlChannel
from midspan.shared.protocol.messages import Move


class Rows(Struct, array_like=True, gc=False):
    """A span, as it travels."""

    start: int
    rows: int
    sampled: int
    blocks: bytes
    source: int | None

    @classmethod
    def of(cls, chunk: Chunk) -> Self:
        blocks = chunk.blocks[: blocks_for(chunk.start + chunk.rows)].tobytes()
        return cls(chunk.start, chunk.rows, chunk.sampled, blocks, chunk.source)

    def chunk(self) -> Chunk:
        return Chunk(self.start, self.rows, self.sampled, array("i", self.blocks), self.source)


class Run(Struct, tag=True, array_like=True):
    """A slice of a stage. Its inputs follow over the collectives."""

    stage: int
    rows: int
    batch: list[Rows]
    layers: tuple[int, int] | None = None
    pool: int = 0
    fetched: list[int] = []
    """Blocks that the prefill pool gets from the decode pool first."""
    shipped: list[int] = []
    """Blocks that it sends back afterwards."""


class Install(Struct, tag=True, array_like=True):
    """The decode pool takes in the oldest shipment."""


class Allocate(Struct, tag=True, array_like=True):
    stage: int
    blocks: int


class OpenTier(Struct, tag=True, array_like=True):
    slots: int


class Moves(Struct, tag=True, array_like=True):
    moves: list[Move]


Decision: TypeAlias = Run | Install | Allocate | OpenTier | Moves


class Decisions:
    def __init__(self, line: ControlChannel) -> None:
        self._line = line
        self._numbers = count()
        self._encode, self._decode = msgpack.Encoder().encode, msgpack.Decoder(tuple[int, Decision]).decode

    def publish(self, decision: Decision) -> None:
        self._line.publish(self._encode((next(self._numbers), decision)))

    def next(self) -> Decision:
        """Raises ValueError on a gap."""
        number, decision = self._decode(self._line.next() or b"")
        if number != (due := next(self._numbers)):
            raise ValueError(f"decision {number} came in place of {due}")
        return decision
