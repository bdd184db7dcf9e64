"""A site's part of a worker's KV cache and second tier. A site numbers its own from 0, and can name no other's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from midspan.kernels.batch import BLOCK_TOKENS, MAX_BRANCHES, blocks_for
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.messages import Move


@dataclass
class KVPartition:
    blocks: int
    slots: int = 0
    first_block: int = 0
    first_slot: int = 0
    moved: int = 0
    """The number of the next move to make."""
    shards: int = 1
    """Ranks hold the blocks by turns, so a spare takes a whole turn: it may be needed on any of them."""

    @property
    def spares(self) -> range:
        return range(end := self.first_block + self.blocks, end + MAX_BRANCHES * self.shards, self.shards)

    def block(self, number: int) -> int:
        if not 0 <= number < self.blocks:
            raise ValueError(f"block {number} was named, and this site has {self.blocks}")
        return self.first_block + number

    def _slot(self, number: int) -> int:
        if not 0 <= number < self.slots:
            raise ValueError(f"slot {number} of the second tier was named, and this site has {self.slots}")
        return self.first_slot + number

    def place(self, moves: Iterable[Move]) -> list[Move]:
        """Those that have not been made yet, in the worker's own numbers."""
        placed: list[Move] = []
        for move in moves:
            if move.number > (due := self.moved + len(placed)):
                raise ValueError(f"move {move.number} came in place of {due}")
            if move.number == due:
                source = (self._slot if move.way == "restore" else self.block)(move.source)
                placed.append(Move(move.way, source, (self._slot if move.way == "spill" else self.block)(move.target)))
        self.moved += len(placed)
        return placed


def allot(quotas: Mapping[str, int | None], kv_blocks: int, slots: int, shards: int = 1) -> dict[str, KVPartition]:
    """The second tier is shared in the same proportions. Each site's spare blocks follow its own."""
    fixed = {site: -(-blocks_for(tokens) // shards) * shards for site, tokens in quotas.items() if tokens}
    rest, sharers = kv_blocks - sum(fixed.values()), len(quotas) - len(fixed)
    if rest < sharers * shards:
        wanted, held = (kv_blocks - rest + sharers * shards) * BLOCK_TOKENS, kv_blocks * BLOCK_TOKENS
        raise MidspanError(f"--sites needs {wanted} tokens of KV, and the cache holds {held}; see --kv-cache-tokens")
    partitions, first_block, first_slot = {}, 0, 0
    for site in quotas:
        blocks = fixed.get(site) or rest // sharers // shards * shards
        own_slots = slots * blocks // kv_blocks // shards * shards
        partitions[site] = own = KVPartition(blocks, own_slots, first_block, first_slot, shards=shards)
        first_block, first_slot = own.spares.stop, first_slot + own.slots
    return partitions
