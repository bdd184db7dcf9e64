"""Large regions of memory for weights and KV."""

import contextlib
import ctypes
import mmap

HUGE_PAGE = 2 << 20


class Pages:
    """Zeroed memory that costs nothing until it is touched."""

    def __init__(self, size: int, huge: bool = True) -> None:
        self._map = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        offset = -start % HUGE_PAGE
        self.address = start + offset
        self.view = memoryview(self._map)[offset : offset + size]
        # Decoding reads all of this for every token; with small pages it would wait for the page tables too.
        if huge and hasattr(mmap, "MADV_HUGEPAGE") and size >= HUGE_PAGE:
            with contextlib.suppress(OSError):
                self._map.madvise(mmap.MADV_HUGEPAGE, offset, size // HUGE_PAGE * HUGE_PAGE)
