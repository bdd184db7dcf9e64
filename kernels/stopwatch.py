"""Times the ops of a run."""

import time
from typing import Any

import torch


class Stopwatch:
    """An accelerator runs behind the host, so there the marks are events in its own stream."""

    def __init__(self, device: torch.device) -> None:
        self._event = None if device.type == "cpu" else getattr(torch, device.type).Event
        self._marks: list[Any] = []
        self.mark()

    def mark(self) -> None:
        if self._event:
            self._marks.append(event := self._event(enable_timing=True))
            event.record()
        else:
            self._marks.append(time.perf_counter_ns())

    def read(self) -> list[int]:
        first, *later = self._marks
        if not self._event:
            return [mark - first for mark in later]
        later[-1].synchronize()
        return [round(1e6 * first.elapsed_time(mark)) for mark in later]
