"""Measures a new link with frames of zeros, which the cloud sends straight back."""

import time
from itertools import count
from queue import Empty, SimpleQueue

from midspan.shared.cost_model.costs import LinkCosts
from midspan.shared.link.encoding import PayloadSpec
from midspan.shared.link.frames import Arrival, FrameShape, RemoteLink
from midspan.shared.link.rendezvous import MEETING_SECONDS, Rendezvous
from midspan.shared.protocol.messages import DECODE, PREFILL

FIRST_BYTES = 16 << 10
LONG_ENOUGH_SECONDS = 0.25


class Probe:
    """Takes the link's arrivals until it is done. The store announces each frame's size."""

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
        """A path that is `known` is not measured again, so that streams go on the sooner after a fault."""
        costs = known or self._measure(shape)
        self._store.set(next(self._keys), "-1")
        return costs

    def _measure(self, shape: FrameShape) -> LinkCosts:
        rtt = min(self._ping(0) for _ in range(4))
        rows = min(shape.rows, max(1, FIRST_BYTES // shape.row_bytes))
        while (seconds := self._ping(rows)) < LONG_ENOUGH_SECONDS + 4 * rtt and rows < shape.rows:
            rows = min(shape.rows, 4 * rows)
        # The first large frames pay for TCP's slow start.
        seconds = min([seconds, *(self._ping(rows) for _ in range(2) if seconds < 1 + 4 * rtt)])
        return LinkCosts(rtt, 2 * rows * shape.row_bytes / max(seconds - rtt, 1e-5))

    def echo(self, shape: FrameShape) -> None:
        while 0 <= (rows := int(self._store.get(next(self._keys)))) <= shape.rows:
            self._receive(rows)
            self._send(rows)

    def _ping(self, rows: int) -> float:
        began = time.perf_counter()
        self._store.set(next(self._keys), str(rows))
        self._send(rows)
        self._receive(rows)
        return time.perf_counter() - began

    def _send(self, rows: int) -> None:
        self._link.send(PREFILL if rows else DECODE, PayloadSpec(rows))

    def _receive(self, rows: int) -> None:
        self._link.expect(channel := PREFILL if rows else DECODE, PayloadSpec(rows))
        try:
            event = self._events.get(timeout=MEETING_SECONDS)
        except Empty:
            event = f"a first frame did not cross within {MEETING_SECONDS} seconds"
        if isinstance(event, str):
            raise RuntimeError(event)
        self._link.release(channel)
