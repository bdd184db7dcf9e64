"""All of a site's KV blocks. With data-parallel ranks they form banks, and each sequence is placed in one."""

from collections import deque
from collections.abc import Sequence
from itertools import count

from midspan.services.scheduler.core.block_pool import BlockPool, Way
from midspan.shared.protocol.messages import Move

COMPUTING_WEIGHT = 4
"""A block to compute counts as this many in use. So a shared prefix draws sequences to its bank, but not all."""


class KVCacheManager:
    def __init__(self, capacity: int, spill_slots: int = 0, banks: int = 1) -> None:
        self.longest = capacity // banks
        """The most blocks that one sequence can have."""
        self.capacity, self.slots = self.longest * banks, spill_slots
        numbers = ((range(first, self.capacity, banks), range(first, spill_slots, banks)) for first in range(banks))
        self.banks = [BlockPool(blocks, slots, self._move) for blocks, slots in numbers]
        self._moves: list[Move] = []
        self._unconfirmed: deque[Move] = deque()
        self._move_numbers = count()

    @property
    def free(self) -> int:
        return sum(bank.free for bank in self.banks)

    @property
    def frugal(self) -> bool:
        return self.banks[0].frugal

    def bank_of(self, blocks: Sequence[int]) -> BlockPool:
        return self.banks[blocks[0] % len(self.banks)]

    def claim(
        self, hashes: Sequence[bytes], wanted: int, stem: bytes | None = None, bulk: bool = False
    ) -> tuple[list[int], int] | None:
        """As a bank's, from the least busy that has room. A beam stays with the block named `stem` if it can."""

        def cost(bank: BlockPool) -> tuple[bool, int]:
            return not (stem and bank.holds(stem)), bank.uses + COMPUTING_WEIGHT * (wanted - len(bank.known(hashes)))

        banks = sorted(self.banks, key=cost) if len(self.banks) > 1 else self.banks
        return next(filter(None, (bank.claim(hashes, wanted, bulk) for bank in banks)), None)

    def forget(self, name: bytes) -> None:
        for bank in self.banks:
            bank.forget(name)

    def take_moves(self) -> list[Move]:
        """Both sites must make these before they use the blocks that were just given out."""
        moves, self._moves = self._moves, []
        return moves

    def confirm_moves(self, made: int) -> None:
        while self._unconfirmed and self._unconfirmed[0].number < made:
            self._unconfirmed.popleft()

    def repeat_moves(self) -> None:
        """After a fault, either site may have missed some."""
        self._moves = list(self._unconfirmed)

    def _move(self, way: Way, source: int, target: int) -> None:
        self._moves.append(move := Move(way, source, target, next(self._move_numbers)))
        self._unconfirmed.append(move)
