"""The scheduler's core: the queue, the KV blocks and the plans. A state machine with no I/O and no text."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count

from midspan.kernels.batch import BLOCK_TOKENS, blocks_for
from midspan.shared.messages import Admission, Clean, Edit, Plan, Sampling

LOOKAHEAD_TOKENS = 16
"""A sequence gets its next block this many tokens early, so that the plan is there before the edge needs it."""
PLAN_TOKENS = 32768
"""A longer prompt is shared over several plans, to stay under the broker's payload limit."""


@dataclass(eq=False, slots=True)
class Sequence:
    """`tokens` is the truth: everything that the edge and the cloud hold can be rebuilt from it."""

    tokens: list[int]
    max_length: int
    stop_token_ids: list[int]
    sampling: Sampling
    handle: int | None = None
    """Set while it runs. Each admission has a new one, so word of an earlier run is never mistaken for this one."""
    blocks: list[int] = field(default_factory=list)

    @property
    def wanted_blocks(self) -> int:
        # The last token is sampled and never computed.
        return blocks_for(min(len(self.tokens) + LOOKAHEAD_TOKENS, self.max_length - 1)) - len(self.blocks)

    @property
    def stalled(self) -> bool:
        return len(self.tokens) > len(self.blocks) * BLOCK_TOKENS


class Planner:
    def __init__(self, epoch: int, kv_blocks: int, max_running: int) -> None:
        self.epoch = epoch
        self.kv_blocks = kv_blocks
        self.waiting: deque[Sequence] = deque()
        self.running: dict[int, Sequence] = {}
        self._max_running = max_running
        self._handles = count()
        # Freed blocks go out again first, so that memory is touched only as far as it is needed.
        self._freed: list[int] = []
        self._untouched = 0
        self._draining: dict[int, list[int]] = {}
        self._cleans: list[tuple[Sequence, Plan | Clean]] = []

    @property
    def free_blocks(self) -> int:
        return len(self._freed) + self.kv_blocks - self._untouched

    def submit(self, sequence: Sequence) -> None:
        assert len(sequence.tokens) < sequence.max_length <= self.kv_blocks * BLOCK_TOKENS + 1
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.handle is not None:
            self._cleans.append((sequence, Clean(self.epoch, sequence.handle)))
            self._retire(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def edit(self, edit: Edit) -> Sequence | None:
        """Returns the sequence, or None for an edit that was overtaken by a cancel or a preemption."""
        if sequence := self.running.get(edit.handle):
            sequence.tokens[edit.keep :] = edit.tokens
            if edit.end:
                self._retire(sequence)
        return sequence

    def release(self, handle: int) -> None:
        self._freed += reversed(self._draining.pop(handle, []))

    def schedule(self) -> list[tuple[Sequence, Plan | Clean]]:
        """What to tell the edge now. Older sequences come first for blocks, and the youngest is preempted."""
        plans: list[tuple[Sequence, Plan | Clean]] = []
        short = False
        for handle, sequence in list(self.running.items()):
            if sequence.handle is None or (wanted := sequence.wanted_blocks) <= 0:
                continue
            if blocks := self._grant(sequence, min(wanted, self.free_blocks)):
                plans.append((sequence, Plan(self.epoch, handle, len(sequence.blocks) * BLOCK_TOKENS, blocks)))
            short |= len(blocks) < wanted
            if sequence.stalled and not self._draining:
                youngest = next(reversed(self.running.values()))
                self.remove(youngest)
                self.waiting.appendleft(youngest)
        while self.waiting and not short and len(self.running) < self._max_running:
            if self.waiting[0].wanted_blocks > self.free_blocks:
                break
            sequence = self.waiting.popleft()
            plans += [(sequence, plan) for plan in self._admit(sequence)]
        plans, self._cleans = plans + self._cleans, []
        return plans

    def _admit(self, sequence: Sequence) -> list[Plan]:
        sequence.handle = handle = next(self._handles)
        self.running[handle] = sequence
        blocks, tokens = self._grant(sequence, sequence.wanted_blocks), sequence.tokens
        plans = [
            Plan(self.epoch, handle, len(blocks) * BLOCK_TOKENS, [], tokens[first : first + PLAN_TOKENS])
            for first in range(0, len(tokens), PLAN_TOKENS)
        ]
        plans[0].blocks = blocks
        plans[0].admission = Admission(len(tokens), sequence.max_length, sequence.stop_token_ids, sequence.sampling)
        return plans

    def _grant(self, sequence: Sequence, wanted: int) -> list[int]:
        blocks = [self._freed.pop() for _ in range(min(wanted, len(self._freed)))]
        first, self._untouched = self._untouched, self._untouched + wanted - len(blocks)
        blocks += range(first, self._untouched)
        sequence.blocks += blocks
        return blocks

    def _retire(self, sequence: Sequence) -> None:
        """Its blocks stay out of use until the edge says that no frame in flight can write them."""
        assert sequence.handle is not None
        del self.running[sequence.handle]
        self._draining[sequence.handle] = sequence.blocks
        sequence.handle, sequence.blocks = None, []
