"""The leader's side: stages that look like any others to its worker, and run on all the ranks."""

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from midspan.kernels.batch import BLOCK_TOKENS, Batch, blocks_for
from midspan.kernels.ops import Taps
from midspan.kernels.streams import take_own_stream
from midspan.shared.distributed.decisions import Allocate, Decision, Install, Moves, OpenTier, Rows, Run
from midspan.shared.distributed.mesh import Mesh
from midspan.shared.distributed.rank import Rank
from midspan.shared.host.machine import free_memory
from midspan.shared.protocol.jobs import RankStatus
from midspan.shared.protocol.messages import Move
from midspan.shared.runner.model_runner import ModelRunner, Room
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.parallel_layout import DECODE_POOL, PREFILL_POOL
from midspan.shared.split.stages import Stages


class Leader(ModelRunner):
    def __init__(self, deployment: Deployment, mesh: Mesh, stages: Stages) -> None:
        self.deployment, self.ops, self.layout, self.mesh = deployment, list(stages.ops.values()), mesh.layout, mesh
        with mesh.watchdog.shared():
            self.rank = rank = Rank(deployment, mesh, stages)
        self.backend, self.threads, self.kv_blocks = rank.backend, rank.threads * mesh.place.local_ranks, 0
        self.stages = [LeaderProgram(self, index) for index in range(len(self.ops))]
        self.weight_bytes = [sum(one.stages[at].weight_bytes for one in rank.reports) for at in range(len(self.ops))]
        self._landings = [ThreadPoolExecutor(1, "", take_own_stream, (mesh.device,)) for _ in range(self.layout.pools)]
        self._fresh: set[int] = set()
        """The blocks that the prefill pool has as they are. The decode pool has every block."""
        self._shipments: deque[Future[torch.Tensor]] = deque()

    def rooms(self) -> list[Room]:
        return [Room(one.free_bytes, sum(stage.block_bytes for stage in one.stages)) for one in self.rank.reports]

    def ranks(self) -> list[RankStatus]:
        return [
            RankStatus(one.host, one.pid, sum(stage.weight_bytes for stage in one.stages)) for one in self.rank.reports
        ]

    def least_free_memory(self) -> int:
        return min([free_memory(), *self.mesh.watchdog.free_bytes.values()])

    def decide(self, decision: Decision) -> None:
        with self.mesh.watchdog.shared():
            self.mesh.decisions.publish(decision)
            self.rank.obey(decision)

    def open_tier(self, slots: int) -> float:
        self.decide(OpenTier(slots))
        return self.rank.kv_cache.spill.time_restore()

    def move(self, moves: Sequence[Move]) -> None:
        if moves:
            self._fresh.difference_update(move.target for move in moves if move.way != "spill")
            self.decide(Moves(list(moves)))

    def launch(
        self, stage: int, batch: Batch, inputs: torch.Tensor, layers: range | None, pool: int, taps: Taps | None = None
    ) -> Future[torch.Tensor]:
        """Returns once the leader has done its own part. In each pool, steps end in the order that they began."""
        ends = (layers.start, layers.stop) if layers else None
        order = Run(stage, len(inputs), [Rows.of(chunk) for chunk in batch], ends, pool)
        if pool == PREFILL_POOL:
            read = dict.fromkeys(block for chunk in batch for block in chunk.blocks[: blocks_for(chunk.start)])
            order.fetched, order.shipped = [block for block in read if block not in self._fresh], list(_written(batch))
            self._fresh.update(order.fetched, order.shipped)
        elif self._fresh:
            self._fresh.difference_update(_written(batch))
        with self.mesh.watchdog.shared():
            self.mesh.decisions.publish(order)
            rows = self.rank.run(order, inputs, taps)
        if rows is not None:
            done: Future[torch.Tensor] = Future()
            done.set_result(rows)
            return done
        narrows = self.rank.reports[-1].stages[stage].narrows and (
            not layers or layers.stop == self.stages[stage].layers
        )
        count = sum(chunk.sampled for chunk in batch) if narrows else len(inputs)
        landing = self._landings[pool].submit(self._land, count, pool)
        if pool == PREFILL_POOL:
            self._shipments.append(landing)
        return landing

    def _land(self, rows: int, pool: int) -> torch.Tensor:
        room, layout = self.rank.room(rows, self.deployment.config.hidden_size), self.layout
        with self.mesh.watchdog.shared():
            self.mesh.answers.receive(room, ((pool + 1) * layout.pp - 1) * layout.stage_size)
            self.backend.wait()
        return room

    def install(self, wait: bool = False) -> None:
        """Has the decode pool take in the KV of the prefills that have ended, or with `wait` of all."""
        while self._shipments and (wait or self._shipments[0].done()):
            self._shipments.popleft().result()
            self.decide(Install())


def _written(batch: Batch) -> Iterable[int]:
    return (
        block for one in batch for block in one.blocks[one.start // BLOCK_TOKENS : blocks_for(one.start + one.rows)]
    )


class LeaderProgram:
    def __init__(self, lead: Leader, index: int) -> None:
        self._lead, self._index, layout = lead, index, lead.layout
        reports = [report.stages[index] for report in lead.rank.reports[: layout.size // layout.pools]]
        self.layers = sum(report.layers for report in reports[:: layout.stage_size])
        self.block_bytes = sum(report.block_bytes for report in reports) // layout.shards
        self.step_bytes = sum(report.step_bytes for report in reports) // layout.shards

    def allocate(self, blocks: int) -> None:
        self._lead.decide(Allocate(self._index, blocks))

    def run(
        self,
        batch: Batch,
        inputs: Sequence[int] | torch.Tensor,
        out: torch.Tensor,
        layers: range | None = None,
        taps: Taps | None = None,
    ) -> int:
        backend = self._lead.backend
        if isinstance(inputs, torch.Tensor):
            inputs = inputs.to(backend.device, backend.carry_dtype)
        else:
            inputs = torch.tensor(inputs, dtype=torch.int32, device=backend.device)
        rows = self._lead.launch(self._index, batch, inputs, layers, DECODE_POOL, taps).result()
        out[: len(rows)] = rows
        return len(rows)
