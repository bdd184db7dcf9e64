"""One rank's KV blocks and offload slots, and their ways to other ranks."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from midspan.kernels.backend import LocalProgram
from midspan.shared.distributed.mesh import Mesh
from midspan.shared.protocol.messages import Move
from midspan.shared.runner.kv_offload import KVOffload
from midspan.shared.split.parallel_layout import DECODE_POOL


class RankKVCache:
    """It takes the worker's block numbers."""

    def __init__(self, mesh: Mesh, stages: Sequence[LocalProgram]) -> None:
        self._mesh = mesh
        self._stages = stages
        self._shards = mesh.layout.shards
        self._block_bytes = sum(stage.block_bytes for stage in stages)
        self._twin = mesh.layout.rank(mesh.coordinates._replace(pool=1 - mesh.coordinates.pool))
        self._expected: deque[tuple[list[int], torch.Tensor, Any]] = deque()
        self._transit = 0
        """One more block, through which those pass that change their shard."""

    def allocate(self, stage: int, blocks: int) -> None:
        self._transit = -(-blocks // self._shards)
        self._stages[stage].allocate(self._transit + 1)

    def open_tier(self, slots: int, folder: Path | None) -> None:
        own_slots = -(-slots // self._shards) if self._mesh.coordinates.pool == DECODE_POOL else 0
        self.offload = KVOffload(self._stages, own_slots, folder)

    def move(self, moves: Sequence[Move]) -> None:
        mesh = self._mesh
        transit = self._transit
        if mesh.coordinates.pool != DECODE_POOL:
            return
        for move in moves:
            giver, taker = (mesh.layout.holder(number, mesh.coordinates) for number in (move.source, move.target))
            source = move.source // self._shards
            target = move.target // self._shards
            if mesh.rank == giver == taker:
                self.offload.apply([Move(move.way, source, target)])
            elif mesh.rank == giver:
                self.offload.apply([Move("restore" if move.way == "restore" else "copy", source, transit)])
                mesh.blocks.send(self._read([transit]), taker)
            elif mesh.rank == taker:
                self._write([transit], mesh.blocks.receive(self._room(1), giver))
                self.offload.apply([Move("spill" if move.way == "spill" else "copy", transit, target)])

    def ship(self, blocks: Sequence[int]) -> None:
        """To the other pool."""
        self._mesh.blocks.send(self._read(self._own(blocks)), self._twin)

    def expect(self, blocks: Sequence[int]) -> None:
        own = self._own(blocks)
        room = self._room(len(own))
        self._expected.append((own, room, self._mesh.blocks.expect(room, self._twin)))

    def install(self) -> None:
        own, room, work = self._expected.popleft()
        if work:
            work.wait()
            self._write(own, room)

    def _own(self, blocks: Sequence[int]) -> list[int]:
        mesh = self._mesh
        return [block // self._shards for block in blocks if mesh.layout.holder(block, mesh.coordinates) == mesh.rank]

    def _room(self, blocks: int) -> torch.Tensor:
        return torch.empty(blocks * self._block_bytes, dtype=torch.uint8, device=self._mesh.device)

    def _parts(self, blocks: Sequence[int]) -> list[torch.Tensor]:
        return [part for block in blocks for stage in self._stages for part in stage.block(block)]

    def _read(self, blocks: Sequence[int]) -> torch.Tensor:
        parts = self._parts(blocks)
        return torch.cat(parts) if parts else self._room(0)

    def _write(self, blocks: Sequence[int], data: torch.Tensor) -> None:
        if parts := self._parts(blocks):
            for part, piece in zip(parts, data.split([len(part) for part in parts]), strict=True):
                part.copy_(piece)
