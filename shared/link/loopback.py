"""The link of an unsplit model: what the head stage sends comes straight back."""

import time
from collections import deque
from collections.abc import Callable

import torch

from midspan.shared.link.encoding import PayloadSpec
from midspan.shared.link.frames import Arrival, Frame, FrameShape, Spares
from midspan.shared.protocol.messages import CHANNELS


class LoopbackLink:
    def __init__(self, shape: FrameShape, device: torch.device, on_arrival: Callable[[Arrival], None]) -> None:
        self._spares = Spares(shape, device)
        self._sent: list[deque[Frame]] = [deque() for _ in CHANNELS]
        self._on_arrival = on_arrival

    def outbox(self, channel: int) -> torch.Tensor:
        return self._spares.peek().hidden

    def send(self, channel: int, payload_spec: PayloadSpec, held_ns: int = 0, busy_ns: int = 0) -> None:
        self._sent[channel].append(frame := self._spares.take())
        self._on_arrival(Arrival(channel, frame.sized(payload_spec.rows, 0)[0], time.perf_counter_ns()))

    def expect(self, channel: int, payload_spec: PayloadSpec) -> None:
        """The frame arrived when it was sent."""

    def release(self, channel: int) -> None:
        self._spares.give(self._sent[channel].popleft())

    def close(self) -> None:
        """There is nothing to hang up."""
