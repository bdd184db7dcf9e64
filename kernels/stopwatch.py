"""Times the layers of a run."""

import time
from itertools import pairwise
from typing import Any

import torch


class Stopwatch:
    """An accelerator runs behind the host, so there the marks are events in its own stream."""

    def __init__(self, device: torch.device) -> None:
        self._event = None if device.type == "cpu" else getattr(torch, device.type).Event
        self.marks: list[Any] = []
        """On a CPU, readings of `time.perf_counter_ns`."""
        self.mark()

    def mark(self) -> None:
        if self._event is None:
            self.marks.append(time.perf_counter_ns())
            return
        event = self._event(enable_timing=True)
        event.record()
        self.marks.append(event)

    def laps(self) -> list[int]:
        """The nanoseconds between each mark and the next."""
        if self._event is None:
            return [end - start for start, end in pairwise(self.marks)]
        self.marks[-1].synchronize()
        return [round(1e6 * start.elapsed_time(end)) for start, end in pairwise(self.marks)]
