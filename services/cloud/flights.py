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
class Flight:
    parts: Parts
    began: int
    rows: Future[torch.Tensor] | None = None
    """None if it was voided, and only keeps its answer's place in line."""
    share: float = 0.0
    """Seconds for which it had the pool to itself, once it has landed."""


class Flights:
    def __init__(self, lead: Leader, on_landing: Callable[[], None]) -> None:
        self._lead, self._on_landing, layout = lead, on_landing, lead.layout
        self._pools = [PREFILL_POOL if channel == PREFILL and layout.pools > 1 else DECODE_POOL for channel in CHANNELS]
        self._flights: list[deque[Flight]] = [deque() for _ in range(layout.pools)]
        self._landings = [deque([0] * layout.pp, maxlen=layout.pp) for _ in range(layout.pools)]

    @property
    def closed(self) -> list[int]:
        """The channels whose pool has a step on every stage. More would only be in the way of a more urgent one.

        The prefill pool also has one waiting, since the leader may be busy when it has room.
        """
        depth = self._lead.layout.pp
        return [at for at, pool in enumerate(self._pools) if len(self._flights[pool]) >= depth + (pool == PREFILL_POOL)]

    def launch(self, parts: Parts, batch: Batch, inputs: torch.Tensor | None) -> None:
        lead, pool = self._lead, self._pools[parts[0][1].task.channel]
        self._flights[pool].append(flight := Flight(parts, time.perf_counter_ns()))
        if inputs is not None:
            flight.rows = lead.launch(0, batch, inputs.to(lead.backend.device, lead.backend.carry_dtype), None, pool)
            flight.rows.add_done_callback(lambda _: self._on_landing())

    def landed(self) -> Iterator[Flight]:
        """Each is answered before its KV moves to the decode pool, and that happens before anything else does."""
        for flights, landings in zip(self._flights, self._landings, strict=True):
            while flights and (not (rows := flights[0].rows) or rows.done()):
                flight, now = flights.popleft(), time.perf_counter_ns()
                flight.began = max(flight.began, landings[0])
                flight.share = (now - max(flight.began, landings[-1])) / 1e9
                landings.append(now)
                yield flight
        self._lead.install()

    def settle(self) -> None:
        """Before a new session, which may give other sequences the blocks that an old prefill is still writing."""
        self._lead.install(wait=True)
