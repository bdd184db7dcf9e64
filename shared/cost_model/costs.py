"""The cost model: how long a step takes in each stage and on the link. All times are in seconds."""

from bisect import bisect_left
from typing import Annotated, NamedTuple, Self, TypeAlias

from msgspec import Meta, Struct

from midspan.kernels.batch import Batch

Curve: TypeAlias = list[tuple[int, float]]
"""Seconds at some counts, in rising order from 1."""


def along(curve: Curve, count: int) -> float:
    """Straight between the curve's points, and in proportion past the last."""
    if not count or not curve:
        return 0.0
    at = bisect_left(curve, (count,))
    if at in (0, len(curve)):
        known, seconds = curve[max(at - 1, 0)]
        return seconds * count / known
    (low, quick), (high, slow) = curve[at - 1], curve[at]
    return quick + (slow - quick) * (count - low) / (high - low)


def doublings(most: int) -> list[int]:
    return [*(1 << power for power in range((most - 1).bit_length())), most]


class Load(NamedTuple):
    """What a step asks of a stage."""

    rows: int
    sampled: int
    reads: int
    """Tokens of KV that attention reads."""
    pairs: int
    """Pairs of a row and a token that it attends to."""

    @classmethod
    def of(cls, batch: Batch) -> Self:
        rows = sampled = reads = pairs = 0
        for span in batch:
            rows += span.rows
            sampled += span.sampled
            reads += span.start + span.rows
            pairs += span.rows * (span.start + span.rows // 2)
        return cls(rows, sampled, reads, pairs)

    @classmethod
    def decode(cls, streams: int, context: int) -> Self:
        return cls(streams, streams, streams * context, streams * context)

    @classmethod
    def chunk(cls, rows: int, start: int) -> Self:
        return cls(rows, 0, start + rows, rows * (start + rows // 2))


class StageCosts(Struct, frozen=True):
    layers: int = 0
    rows: Curve = []
    sampled: Curve = []
    """What logits and sampling add."""
    read: float = 0.0
    pair: float = 0.0
    working_bytes: int = 0
    """What the largest step adds to the memory of the stages before it."""

    def seconds(self, load: Load) -> float:
        attention = max(self.read * load.reads, self.pair * load.pairs)
        return along(self.rows, load.rows) + along(self.sampled, load.sampled) + attention


class Processors(Struct, frozen=True):
    """Where a worker computes."""

    machine: str
    cores: frozenset[int]
    threads: int

    def contend(self, other: "Processors") -> bool:
        return self.machine == other.machine and self.threads + other.threads > len(self.cores | other.cores)


class SiteCosts(Struct, frozen=True):
    stages: list[StageCosts]
    processors: Processors
    restore: float
    """To bring a block back from the second tier."""
    depth: Annotated[int, Meta(ge=1)] = 1
    """How many steps it works on at once, each in a part of its layers."""
    banks: Annotated[int, Meta(ge=1)] = 1


class LinkCosts(NamedTuple):
    rtt: float = 0.0
    bytes_per_second: float = float("inf")


class Trip(NamedTuple):
    """One step's time in each place, apart from the round trip."""

    head: float
    up: float
    middle: float
    down: float
    tail: float


class Route(NamedTuple):
    """All that a step passes through. An unsplit model has a middle of no layers."""

    head: StageCosts
    middle: StageCosts
    tail: StageCosts
    link: LinkCosts
    row_bytes: int
    shared: bool = False
    """Edge and cloud take turns on the same cores."""
    depth: int = 1
    banks: int = 1
    """Both are the cloud's."""

    def trip(self, load: Load) -> Trip:
        row = self.row_bytes / self.link.bytes_per_second
        up, down = row * load.rows, row * (load.rows if self.tail.layers else load.sampled)
        return Trip(self.head.seconds(load), up, self.middle.seconds(load), down, self.tail.seconds(load))

    def latency(self, trip: Trip) -> float:
        return sum(trip) + self.link.rtt

    def period(self, trip: Trip) -> float:
        """The time in the busiest place: how often such steps can follow each other."""
        edge, cloud = trip.head + trip.tail, trip.middle / self.depth
        return max(edge + cloud if self.shared else max(edge, cloud), trip.up, trip.down, 1e-6)
