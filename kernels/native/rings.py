"""Exchanges between the processes of one host, through a file that each of them maps."""

import ctypes
import mmap
import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from midspan.kernels.primitives import Primitive


@dataclass(frozen=True)
class RingAllReduce(Primitive):
    """An all-reduce that the native back end makes within its own call."""

    name = "all_reduce"
    has_effects = True
    rings: "Rings"


class Rings:
    def __init__(self, library: ctypes.CDLL, path: Path, ranks: int, rank: int) -> None:
        """Raises OSError if there is no room. The file may be deleted once every rank has it."""
        size = library.midspan_rings_bytes(ranks)
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            os.posix_fallocate(file, 0, size)  # Now, so that a full /dev/shm is an error and not a SIGBUS.
            self._memory = ctypes.c_char.from_buffer(mmap.mmap(file, size))
        finally:
            os.close(file)
        self._library = library
        self.place = (ctypes.addressof(self._memory), ranks, rank)

    def all_to_all(self, outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor]) -> None:
        """One contiguous tensor to each rank, and one from each. Both ends must agree on every size."""
        parcels = array("Q", [word for one in (*outgoing, *incoming) for word in (one.data_ptr(), one.nbytes)])
        self._library.midspan_all_to_all(*self.place, parcels.buffer_info()[0])

    def all_reduce(self, total: torch.Tensor, own: torch.Tensor) -> None:
        """Both are contiguous float32, of one shape."""
        self._library.midspan_all_reduce(*self.place, total.data_ptr(), own.data_ptr(), own.numel())
