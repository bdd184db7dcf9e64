"""A bank of KV blocks: who uses them, which hold a known prefix, and which have moved to the second tier."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Literal, TypeAlias

Way: TypeAlias = Literal["spill", "restore", "copy"]

HEADROOM_BLOCKS = 8


def chained(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a block by its tokens and all that came before. Hashes never leave the scheduler."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=32).digest()


class BlockPool:
    def __init__(self, blocks: range, slots: range, move: Callable[[Way, int, int], None]) -> None:
        self.blocks, self._slots, self._move = blocks, slots, move
        self.capacity = len(blocks)
        self.headroom = min(HEADROOM_BLOCKS, self.capacity // 16)
        """Bulk sequences leave so many free, so that a short prompt need not wait for a preemption."""
        self.touched = 0
        """The blocks after so many have never been used, so they take no memory."""
        self.uses = 0
        """The sum of `users`, and so what attention reads in a step."""
        self.frugal = False
        """Memory is short: evict before touching a new block, and admit nothing that needs one."""
        self.users: dict[int, int] = {}
        self.blank: list[int] = []
        self.idle: OrderedDict[int, None] = OrderedDict()
        """Blocks with a hash and no user, the least recently used first."""
        self.spilled: OrderedDict[bytes, int] = OrderedDict()
        self.restored = 0
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._touched_slots = 0
        self._blank_slots: list[int] = []

    @property
    def free(self) -> int:
        return self.capacity - len(self.users)

    def free_for(self, bulk: bool) -> int:
        return max(0, self.free - self.headroom) if bulk else self.free

    def holds(self, name: bytes) -> bool:
        return name in self._by_hash

    def known(self, hashes: Sequence[bytes]) -> list[bytes]:
        return list(takewhile(lambda name: name in self._by_hash or name in self.spilled, hashes))

    def claim(self, hashes: Sequence[bytes], wanted: int, bulk: bool = False) -> tuple[list[int], int] | None:
        """`wanted` blocks and how many at their front hold the prefix `hashes`, or None if there is no room."""
        known = self.known(hashes)
        held = [self._by_hash[name] for name in known if name in self._by_hash]
        room = self.free_for(bulk) - (self.capacity - self.touched if self.frugal else 0)
        if wanted - sum(block in self.users for block in held) > room:
            return None
        # All that was found is made safe before anything is evicted for the rest.
        self.uses += len(held)
        for block in held:
            self.idle.pop(block, None)
            self.users[block] = self.users.get(block, 0) + 1
        for name, slot in [(name, self.spilled.pop(name)) for name in known if name in self.spilled]:
            self._move("restore", slot, block := self._take())
            self._blank_slots.append(slot)
            self.publish(block, name)
            self.restored += 1
        return [self._by_hash[name] for name in known] + self.take(wanted - len(known)), len(known)

    def take(self, wanted: int) -> list[int]:
        return [self._take() for _ in range(wanted)]

    def publish(self, block: int, name: bytes) -> None:
        """Both sites have written the block, and nothing will write it again."""
        if name not in self._by_hash:
            self._by_hash[name], self._hashes[block] = block, name
            if name in self.spilled:
                self._blank_slots.append(self.spilled.pop(name))

    def copy(self, name: bytes, target: int) -> bool:
        """Fills a block from the one of this name, if that is still here."""
        if name in self._by_hash:
            self._move("copy", self._by_hash[name], target)
        return name in self._by_hash

    def forget(self, name: bytes) -> None:
        if (block := self._by_hash.pop(name, None)) is not None:
            del self._hashes[block]
            if block in self.idle:
                del self.idle[block]
                self.blank.append(block)

    def release(self, blocks: Sequence[int]) -> None:
        # The end of a prefix is evicted first, since it is useless without its beginning.
        self.uses -= len(blocks)
        for block in reversed(blocks):
            self.users[block] -= 1
            if not self.users[block]:
                del self.users[block]
                if block in self._hashes:
                    self.idle[block] = None
                else:
                    self.blank.append(block)

    def _take(self) -> int:
        if self.blank:
            block = self.blank.pop()
        elif self.touched < self.capacity and not (self.frugal and self.idle):
            block, self.touched = self.blocks[self.touched], self.touched + 1
        else:
            block, _ = self.idle.popitem(last=False)
            self._evict(block)
        self.users[block] = 1
        self.uses += 1
        return block

    def _evict(self, block: int) -> None:
        del self._by_hash[name := self._hashes.pop(block)]
        if self._blank_slots:
            slot = self._blank_slots.pop()
        elif self._touched_slots < len(self._slots) and not self.frugal:
            slot, self._touched_slots = self._slots[self._touched_slots], self._touched_slots + 1
        elif self.spilled:
            _, slot = self.spilled.popitem(last=False)
        else:
            return
        self.spilled[name] = slot
        self._move("spill", block, slot)
