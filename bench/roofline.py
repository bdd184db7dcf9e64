"""What the machine can do at best: its memory bandwidth and its arithmetic peak, on the workers' threads."""

import ctypes
import time
from collections.abc import Callable, Sequence

from midspan.bench.cases import Case, Sample
from midspan.kernels.native.library import Engine
from midspan.kernels.native.pages import Pages
from midspan.shared.host.machine import free_memory

# Well past any last-level cache.
READ_BYTES = 1 << 30


class Roofs:
    """Takes its turn in the decode rounds, where its sample is bytes per second."""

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
        """The best of several ways to read."""
        read, handle = self._engine.library.midspan_read_memory, self._engine.handle

        def read_all(streams: int) -> float:
            read(handle, self._memory.address, self._bytes, streams)
            return self._bytes

        return _best_rate(read_all, (1, 2, 4, 8))

    def flops(self) -> float:
        """In float32, counting a multiply-add as two."""
        multiply_add, handle = self._engine.library.midspan_multiply_add, self._engine.handle
        return 2 * _best_rate(lambda rounds: multiply_add(handle, rounds), [10_000_000] * 4)


def _best_rate(work: Callable[[int], float], arguments: Sequence[int]) -> float:
    rates = []
    for argument in arguments:
        began = time.perf_counter()
        rates.append(work(argument) / (time.perf_counter() - began))
    return max(rates)
