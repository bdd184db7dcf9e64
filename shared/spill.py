"""A worker's second tier: numbered slots for KV blocks, in host memory or in a file that has no name."""

import mmap
import os
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from midspan.kernels.ops import Program
from midspan.shared.errors import MidspanError
from midspan.shared.machine import free_memory
from midspan.shared.messages import Move


class Spill:
    def __init__(self, stages: Sequence[Program], kv_blocks: int, slots: int, folder: Path | None) -> None:
        self._stages = stages
        self._kv_blocks = kv_blocks
        self.slots = slots
        self._slot_bytes = sum(stage.block_bytes for stage in stages)
        self._file = None
        size = slots * self._slot_bytes
        need = f"--kv-spill-tokens needs {size / 2**30:.1f} GiB"
        if folder and size:
            try:
                self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                # Now, so that a full disk stops the start and not a request.
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(self._file.fileno(), 0, size)
            except OSError as error:
                raise MidspanError(f"{need} in {folder}: {error.strerror}") from None
            size = self._slot_bytes
        elif size > free_memory():
            raise MidspanError(f"{need}, and {free_memory() / 2**30:.1f} GiB are free; lower it or give --kv-spill-dir")
        # With a file, this holds the one slot that is on its way.
        self._memory = memoryview(mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))

    def apply(self, moves: Iterable[Move]) -> None:
        for move in moves:
            if move.block >= self._kv_blocks or move.slot >= self.slots:
                raise ValueError("a block was moved to or from a place that does not exist")
            if self._slot_bytes:
                self._move(move)

    def _move(self, move: Move) -> None:
        size, offset = self._slot_bytes, move.slot * self._slot_bytes
        slot = self._memory if self._file else self._memory[offset : offset + size]
        if self._file and move.restore:
            self._file.seek(offset)
            self._file.readinto(slot)
        parts = [part for stage in self._stages for part in stage.block(move.block)]
        pieces = torch.frombuffer(slot, dtype=torch.uint8).split([len(part) for part in parts])
        for part, piece in zip(parts, pieces, strict=True):
            part.copy_(piece) if move.restore else piece.copy_(part)
        if self._file and not move.restore:
            self._file.seek(offset)
            self._file.write(slot)

    def time_restore(self) -> float:
        """Seconds for one block, from the disk itself. Overwrites block 0 and slot 0."""
        times = []
        for _ in range(3 if self.slots else 0):
            self.apply([Move(0, 0, restore=False)])
            if self._file and hasattr(os, "posix_fadvise"):
                self._file.flush()
                os.fsync(self._file.fileno())
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            began = time.perf_counter()
            self.apply([Move(0, 0, restore=True)])
            times.append(time.perf_counter() - began)
        return min(times, default=0.0)
