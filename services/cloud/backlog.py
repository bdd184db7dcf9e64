"""Which slice of which frame the cloud runs next. A state machine with no I/O and no tensors."""

from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from midspan.kernels.batch import MOST_BRANCHES, Span, blocks_for, branch
from midspan.shared.messages import CHANNELS, DECODE, PREFILL, Announcement, SliceTimes


@dataclass(slots=True)
class Task:
    channel: int
    number: int
    batch: list[Span]
    slices: int
    timed: bool
    voided: bool = False
    done: int = 0
    times: list[SliceTimes] = field(default_factory=list)


class Slice(NamedTuple):
    task: Task
    layers: range
    last: bool


class Backlog:
    def __init__(self, step_tokens: int, kv_blocks: int, layers: int) -> None:
        self._step_tokens = step_tokens
        self._kv_blocks = kv_blocks
        self._layers = layers
        self.tables: dict[int, array[int]] = {}
        self._numbers = [0 for _ in CHANNELS]
        self.announced: list[deque[Task]] = [deque() for _ in CHANNELS]
        self._arrived: list[deque[Task]] = [deque() for _ in CHANNELS]
        self._owed: int | None = None
        """Decodes to run before the next prefill slice. None until they have been counted."""

    def announce(self, announcement: Announcement) -> int:
        """Returns the rows of the frame that is now due. Raises ValueError if it cannot be run."""
        channel, rows = announcement.channel, sum(extent.rows for extent in announcement.extents)
        if announcement.number != self._numbers[channel]:
            raise ValueError(f"announcement {announcement.number} came in place of {self._numbers[channel]}")
        if not 0 < rows <= self._step_tokens:
            raise ValueError(f"a frame of {rows} rows was announced, and the limit is {self._step_tokens}")
        self._numbers[channel] += 1
        batch, spares = [], list(range(self._kv_blocks, self._kv_blocks + MOST_BRANCHES))
        for extent in announcement.extents:
            table = self.tables.setdefault(extent.handle, array("i"))
            table.extend(extent.blocks)
            if max(len(table), len(self.tables)) > self._kv_blocks:
                raise ValueError("more blocks were announced than the KV cache has")
            if not extent.branch:
                batch.append(Span(extent.start, extent.rows, extent.sampled, table))
            elif spares and channel == DECODE and blocks_for(extent.start + 1) <= len(table):
                batch.append(branch(table, extent.start, spares.pop(0)))
            else:
                raise ValueError("a branch was announced where there can be none")
        slices = min(announcement.slices, self._layers) if channel == PREFILL else 1
        self.announced[channel].append(Task(channel, announcement.number, batch, slices, announcement.timed))
        return rows

    def void(self, numbers: list[int]) -> None:
        for task in (*self.announced[DECODE], *self._arrived[DECODE]):
            task.voided |= task.number in numbers

    @property
    def decodes_wait(self) -> bool:
        return bool(self._arrived[DECODE])

    def clean(self, handle: int) -> None:
        self.tables.pop(handle, None)

    def arrive(self, channel: int) -> None:
        self._arrived[channel].append(self.announced[channel].popleft())

    def next(self) -> Slice | None:
        """The decodes that are waiting, then one slice of the oldest prefill, and so on by turns."""
        decodes, prefills = self._arrived
        if self._owed is None or not prefills:
            self._owed = len(decodes)
        if self._owed:
            self._owed = self._owed - 1 if prefills else None
            return self._cut(DECODE)
        self._owed = None
        return self._cut(PREFILL) if prefills else None

    def _cut(self, channel: int) -> Slice:
        task = self._arrived[channel][0]
        layers = range(self._layers * task.done // task.slices, self._layers * (task.done + 1) // task.slices)
        task.done += 1
        if last := task.done == task.slices:
            self._arrived[channel].popleft()
        return Slice(task, layers, last)
