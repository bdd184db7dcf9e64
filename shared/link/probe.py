"""Measures a new link with frames of zeros, which the cloud sends straight back."""

import time
from itertools import count
from queue import Empty, SimpleQueue

from midspan.shared.cost_model.costs import LinkCosts
from midspan.shared.link.encoding import PayloadSpec
from midspan.shared.link.frames import Arrival, FrameShape, RemoteLink
from midspan.shared.link.rendezvous import RENDEZVOUS_SECONDS, Rendezvous
from midspan.shared.protocol.messages import DECODE, PREFILL

FIRST_BYTES = 16 << 10
LONG_ENOUGH_SECONDS = 0.25
"""Frames grow until one takes this long and four round trips, which is enough to time the bandwidth."""
DONE = -1


class Probe:
    """Takes the link's arrivals until it is done. The edge announces each frame's rows through the store."""

    def __init__(self, link: RemoteLink, store: Rendezvous) -> None:
        self._link = link
        self._store = store
        self._keys = (f"probe/{number}" for number in count())
        self._events: SimpleQueue[Arrival | str] = SimpleQueue()
        link.on_arrival = self._events.put

    def fail(self, reason: str) -> None:
        self._events.put(reason)
        self._store.fail(reason)

    def measure(self, shape: FrameShape, known: LinkCosts | None = None) -> LinkCosts:
        """The edge's side. `known` costs are not measured again, so that streams resume sooner after a fault."""
        costs = known or self._measure(shape)
        self._store.set(next(self._keys), str(DONE))
        return costs

    def echo(self, shape: FrameShape) -> None:
        """The cloud's side."""
        while True:
            rows = int(self._store.get(next(self._keys)))
            if not 0 <= rows <= shape.rows:
                return
            self._receive(rows)
            self._send(rows)

    def _measure(self, shape: FrameShape) -> LinkCosts:
        rtt = min(self._ping(0) for _ in range(4))
        rows = min(shape.rows, max(1, FIRST_BYTES // shape.row_bytes))
        seconds = self._ping(rows)
        while seconds < LONG_ENOUGH_SECONDS + 4 * rtt and rows < shape.rows:
            rows = min(shape.rows, 4 * rows)
            seconds = self._ping(rows)
        # The first large frame pays for TCP's slow start, so it is repeated unless that would take long.
        if seconds < 1 + 4 * rtt:
            seconds = min(seconds, self._ping(rows), self._ping(rows))
        return LinkCosts(rtt, 2 * rows * shape.row_bytes / max(seconds - rtt, 1e-5))

    def _ping(self, rows: int) -> float:
        began = time.perf_counter()
        self._store.set(next(self._keys), str(rows))
        self._send(rows)
        self._receive(rows)
        return time.perf_counter() - began

    def _send(self, rows: int) -> None:
        self._link.send(_channel_for(rows), PayloadSpec(rows))

    def _receive(self, rows: int) -> None:
        channel = _channel_for(rows)
        self._link.expect(channel, PayloadSpec(rows))
        try:
            event = self._events.get(timeout=RENDEZVOUS_SECONDS)
        except Empty:
            raise RuntimeError(f"a first frame did not cross within {RENDEZVOUS_SECONDS} seconds") from None
        if isinstance(event, str):
            raise RuntimeError(event)
        self._link.release(channel)


def _channel_for(rows: int) -> int:
    return PREFILL if rows else DECODE
