"""Steps that have left the leader and are still on other ranks: later pipeline stages, or the prefill pool."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import torch

from midspan.kernels.batch import Batch
from midspan.services.cloud.tenant import Parts
from midspan.shared.distributed.leader import Leader
from midspan.shared.protocol.messages import CHANNELS, PREFILL
from midspan.shared.split.parallel_layout import DECODE_POOL, PREFILL_POOL


@dataclass
class RankStep:
    parts: Parts
    began: int
    rows: Future[torch.Tensor] | None = None
    """None if it was voided, and only keeps its answer's place in line."""
    seconds: float = 0.0
    """For how long it had the pool to itself. Set once it has finished."""

    @property
    def is_done(self) -> bool:
        return self.rows is None or self.rows.done()


class RankSteps:
    def __init__(self, leader: Leader, on_finish: Callable[[], None]) -> None:
        layout = leader.layout
        self._leader = leader
        self._on_finish = on_finish
        self._pool_of = dict.fromkeys(CHANNELS, DECODE_POOL)
        if layout.pools > 1:
            self._pool_of[PREFILL] = PREFILL_POOL
        self._steps: list[deque[RankStep]] = [deque() for _ in range(layout.pools)]
        self._finish_times = [deque([0] * layout.pp, maxlen=layout.pp) for _ in range(layout.pools)]

    @property
    def closed(self) -> list[int]:
        """The channels whose pool has a step on every stage. More would only be in the way of a more urgent one."""
        return [channel for channel, pool in self._pool_of.items() if len(self._steps[pool]) >= self._max_steps(pool)]

    def _max_steps(self, pool: int) -> int:
        """The prefill pool also has one waiting, since the leader may be busy when it has room."""
        stages = self._leader.layout.pp
        return stages + 1 if pool == PREFILL_POOL else stages

    def launch(self, channel: int, parts: Parts, batch: Batch, inputs: torch.Tensor | None) -> None:
        pool = self._pool_of[channel]
        step = RankStep(parts, time.perf_counter_ns())
        self._steps[pool].append(step)
        if inputs is not None:
            backend = self._leader.backend
            step.rows = self._leader.launch(0, batch, inputs.to(backend.device, backend.carry_dtype), None, pool)
            step.rows.add_done_callback(lambda _: self._on_finish())

    def finished(self) -> Iterator[RankStep]:
        """Each is answered before its KV moves to the decode pool, and that happens before anything else does."""
        for steps, finish_times in zip(self._steps, self._finish_times, strict=True):
            while steps and steps[0].is_done:
                step = steps.popleft()
                now = time.perf_counter_ns()
                step.began = max(step.began, finish_times[0])
                step.seconds = (now - max(step.began, finish_times[-1])) / 1e9
                finish_times.append(now)
                yield step
        self._leader.install()

    def settle(self) -> None:
        """Before a new session, which may give other sequences the blocks that an old prefill is still writing."""
        self._leader.install(wait=True)
