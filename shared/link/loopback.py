"""The link of an unsplit model: what the head stage sends comes straight back."""

import time
from collections.abc import Callable

import torch

from midspan.shared.link.frames import Arrival, Frame, FrameShape
from midspan.shared.messages import CHANNELS


class LoopbackLink:
    """One frame a channel is enough, since the edge runs a waiting tail before any other head."""

    def __init__(self, shape: FrameShape, device: torch.device, on_arrival: Callable[[Arrival], None]) -> None:
        self._frames = [Frame(shape, device) for _ in CHANNELS]
        self._on_arrival = on_arrival

    def outbox(self, channel: int) -> torch.Tensor:
        return self._frames[channel].hidden

    def send(self, channel: int, rows: int, held_ns: int = 0) -> None:
        self._on_arrival(Arrival(channel, self._frames[channel].sized(rows)[0], 0, time.perf_counter_ns()))

    def expect(self, channel: int, rows: int) -> None:
        """The frame arrived when it was sent."""

    def release(self, channel: int) -> None:
        """The frame is free as soon as its tail has run."""

    def close(self) -> None:
        """There is nothing to hang up."""
