"""Measures the machine's roofline: its memory bandwidth and peak FLOP/s, with as many threads as the workers have."""

import ctypes
import time
from collections.abc import Callable, Sequence

from midspan.bench.cases import Case, Sample
from midspan.kernels.native.library import Engine
from midspan.kernels.native.pages import Pages
from midspan.shared.host.machine import free_memory

READ_BYTES = 1 << 30
"""This is far more than any last-level cache holds."""


class Roofline:
    """It takes turns with the contenders in a decode case, and its sample is in bytes per second."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._bytes = min(READ_BYTES, free_memory() // 8)
        self._memory = Pages(self._bytes)
        ctypes.memset(self._memory.address, 1, self._bytes)

    def variants(self, case: Case) -> Sequence[str]:
        return [""] if case.kind == "decode" and case.streams == 1 else []

    def run(self, case: Case, variant: str) -> Sample:
        return Sample(self.bandwidth())

    def bandwidth(self) -> float:
        """The best rate over several numbers of interleaved reads."""
        return _best_rate(self._read, (1, 2, 4, 8))

    def flops(self) -> float:
        """In float32, counting a multiply-add as two."""
        return 2 * _best_rate(self._multiply_add, [10_000_000] * 4)

    def _read(self, streams: int) -> float:
        self._engine.library.midspan_read_memory(self._engine.handle, self._memory.address, self._bytes, streams)
        return self._bytes

    def _multiply_add(self, rounds: int) -> float:
        return float(self._engine.library.midspan_multiply_add(self._engine.handle, rounds))


def _best_rate(work: Callable[[int], float], arguments: Sequence[int]) -> float:
    """`work` returns the amount that it did."""
    rates = []
    for argument in arguments:
        began = time.perf_counter()
        amount = work(argument)
        rates.append(amount / (time.perf_counter() - began))
    return max(rates)
