"""Brings a worker's ranks together on torch.distributed, and forms their process groups."""

import logging
import os
import secrets
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from msgspec import msgpack

from midspan.kernels.native import library
from midspan.kernels.native.rings import Rings
from midspan.shared.distributed.control_channel import ControlChannel, RankBroker
from midspan.shared.distributed.decisions import Decisions
from midspan.shared.distributed.process_group import PointToPoint, ProcessGroup
from midspan.shared.distributed.watchdog import Watchdog
from midspan.shared.link.groups import interface_of
from midspan.shared.split.parallel_layout import ParallelLayout

log = logging.getLogger(__name__)
T = TypeVar("T")

SHARED_MEMORY = Path("/dev/shm")
PATIENCE = timedelta(days=7)
"""A rank may be slow to come or to load. That it is still alive is for the `Watchdog` to say."""
COLLECTIVES = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


class Place(NamedTuple):
    """Where a rank is, and how it finds the others."""

    rank: int
    local_rank: int
    local_ranks: int
    address: str
    """Its own."""
    store: tuple[str, int]
    listener: int | None = None
    """A socket for the store, if this rank is to serve it."""
    broker: RankBroker | None = None
    """Known at first to the leader alone."""
    attempt: str = ""
    """Sets this start apart in a store that outlives it."""


class Mesh:
    def __init__(self, layout: ParallelLayout, place: Place, watchdog: Watchdog) -> None:
        self.layout = layout
        self.place = place
        self.watchdog = watchdog
        self.rank = place.rank
        self.coordinates = layout.all_coordinates[place.rank]
        serves = place.listener is not None
        store = dist.TCPStore(  # type: ignore[attr-defined]
            *place.store, is_master=serves, timeout=PATIENCE, wait_for_workers=False, master_listen_fd=place.listener
        )
        self._store = dist.PrefixStore(f"midspan{place.attempt}", store)  # type: ignore[attr-defined]
        if place.broker:
            self._store.set("broker", msgpack.encode(place.broker))  # type: ignore[arg-type]
        broker = msgpack.decode(self._store.get("broker"), type=RankBroker)
        watchdog.connect(ControlChannel(broker, "pulses"))
        if self._store.add(f"joined/{self.rank}", 1) > 1:
            watchdog.end(1, f"rank {self.rank} has started again, or has been started twice")
        self.decisions = Decisions(ControlChannel(broker, "decisions", listens=self.rank > 0))

    def compare(self, topic: str, note: T) -> list[T]:
        """Every rank's note on a topic, once all have given it."""
        self._store.set(f"{topic}/{self.rank}", msgpack.encode(note))  # type: ignore[arg-type]
        notes = (self._store.get(f"{topic}/{rank}") for rank in range(self.layout.size))
        return [msgpack.decode(one, type=type(note)) for one in notes]

    def form_groups(self, device: torch.device, shared_memory: bool) -> None:
        self._shares_memory = shared_memory and device.type == "cpu" and sys.platform == "linux"
        layout = self.layout
        collectives = COLLECTIVES[device.type]
        self.device = device
        os.environ.setdefault(f"{collectives.upper()}_SOCKET_IFNAME", interface_of(self.place.address))
        dist.init_process_group(
            collectives, store=self._store, rank=self.rank, world_size=layout.size, timeout=PATIENCE
        )
        self._groups: dict[tuple[int, int], ProcessGroup] = {}
        self.tp = self._group(layout.tp)
        self.cp = self._group(layout.cp, layout.tp)
        self.ep = self._group(layout.ep)
        self.stage = self._group(layout.stage_size)
        # Each kind of traffic between two ranks has its own order, and so its own group.
        self.rows = PointToPoint(dist.group.WORLD, layout.pp + 1)
        self.answers = PointToPoint(self._everyone(layout.pipelined), layout.pp + 1)
        self.blocks = PointToPoint(self._everyone(layout.pools * layout.shards > 1), layout.pp + 1)

    def _everyone(self, needed: bool) -> Any:
        return dist.new_group(timeout=PATIENCE) if needed else None

    def _group(self, size: int, step: int = 1) -> ProcessGroup:
        if size == 1:
            return ProcessGroup(None, 1, 0)
        if (size, step) not in self._groups:
            group, _ = dist.new_subgroups_by_enumeration(self.layout.groups(size, step), PATIENCE)
            index = self.rank // step % size
            self._groups[size, step] = ProcessGroup(group, size, index, self._rings(size, step, index))
        return self._groups[size, step]

    def _rings(self, size: int, step: int, index: int) -> Rings | None:
        """For groups that each lie on one host. gloo's thread would wait for a core, which takes a millisecond."""
        token = self.compare(f"rings/{size}/{step}", secrets.token_hex(16))[self.rank - index * step]
        path = SHARED_MEMORY / f"midspan-{token}"
        rings = None
        if self._shares_memory and self.place.local_ranks % (size * step) == 0:
            try:
                rings = Rings(library.load(), path, size, index)
            except OSError as error:
                log.warning("the ranks exchange rows over gloo, which is slower than shared memory: %s", error)
        # Containers on one machine may each have a /dev/shm of their own.
        files = self.compare(f"files/{size}/{step}", str(path.stat()[1:3]) if rings else "")
        path.unlink(missing_ok=True)
        groups = ({files[rank] for rank in group} for group in self.layout.groups(size, step))
        return rings if all(len(group) == 1 for group in groups) else None
