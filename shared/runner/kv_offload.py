"""Copies a worker's KV blocks: to each other, and to offload slots in host memory or in a file with no name."""

import mmap
import os
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from midspan.kernels.backend import LocalProgram
from midspan.shared.host.machine import free_memory
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.messages import Move


class KVOffload:
    def __init__(self, stages: Sequence[LocalProgram], slots: int, folder: Path | None) -> None:
        self._stages = stages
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
        """A site's KVPartition has checked them."""
        for move in moves:
            block, other = (move.target, move.source) if move.way == "restore" else (move.source, move.target)
            if move.way == "copy":
                for source, target in zip(self._parts(block), self._parts(other), strict=True):
                    target.copy_(source)
            elif self._slot_bytes:
                self._swap(block, other, restore=move.way == "restore")

    def _parts(self, block: int) -> list[torch.Tensor]:
        return [part for stage in self._stages for part in stage.block(block)]

    def _swap(self, block: int, number: int, restore: bool) -> None:
        size = self._slot_bytes
        offset = number * self._slot_bytes
        slot = self._memory if self._file else self._memory[offset : offset + size]
        if self._file and restore:
            self._file.seek(offset)
            self._file.readinto(slot)
        parts = self._parts(block)
        pieces = torch.frombuffer(slot, dtype=torch.uint8).split([len(part) for part in parts])
        for part, piece in zip(parts, pieces, strict=True):
            if restore:
                part.copy_(piece)
            else:
                piece.copy_(part)
        if self._file and not restore:
            self._file.seek(offset)
            self._file.write(slot)

    def time_restore(self) -> float:
        """Seconds for one block, from the disk itself. Overwrites block 0 and slot 0."""
        times = []
        for _ in range(3 if self.slots else 0):
            self.apply([Move("spill", 0, 0)])
            if self._file and hasattr(os, "posix_fadvise"):
                self._file.flush()
                os.fsync(self._file.fileno())
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            began = time.perf_counter()
            self.apply([Move("restore", 0, 0)])
            times.append(time.perf_counter() - began)
        return min(times, default=0.0)
