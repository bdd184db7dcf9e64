"""Which announced frame the cloud runs next. A state machine with no I/O and no tensors."""

from array import array
from collections import deque
from typing import Generic, NamedTuple, TypeVar

from midspan.kernels.batch import Span
from midspan.shared.messages import CHANNELS, Announcement
from midspan.shared.telemetry import Headers

Payload = TypeVar("Payload")


class Task(NamedTuple):
    batch: list[Span]
    trace: Headers | None


class Backlog(Generic[Payload]):
    def __init__(self, step_tokens: int, kv_blocks: int) -> None:
        self._step_tokens = step_tokens
        self._kv_blocks = kv_blocks
        self.tables: dict[int, array[int]] = {}
        self._numbers = [0 for _ in CHANNELS]
        self._announced: list[deque[Task]] = [deque() for _ in CHANNELS]
        self._arrived: list[deque[Payload]] = [deque() for _ in CHANNELS]

    def announce(self, announcement: Announcement, trace: Headers | None = None) -> int:
        """Returns the rows of the frame that is now due. Raises ValueError if it cannot be run."""
        channel, rows = announcement.channel, sum(extent.rows for extent in announcement.extents)
        if announcement.number != self._numbers[channel]:
            raise ValueError(f"announcement {announcement.number} came in place of {self._numbers[channel]}")
        if not 0 < rows <= self._step_tokens:
            raise ValueError(f"a frame of {rows} rows was announced, and the limit is {self._step_tokens}")
        self._numbers[channel] += 1
        batch = []
        for extent in announcement.extents:
            table = self.tables.setdefault(extent.handle, array("i"))
            table.extend(extent.blocks)
            if max(len(table), len(self.tables)) > self._kv_blocks:
                raise ValueError("more blocks were announced than the KV cache has")
            batch.append(Span(extent.start, extent.rows, extent.sampled, table))
        self._announced[channel].append(Task(batch, trace))
        return rows

    def clean(self, handle: int) -> None:
        self.tables.pop(handle, None)

    def arrive(self, channel: int, payload: Payload) -> None:
        self._arrived[channel].append(payload)

    def next(self) -> tuple[Task, Payload] | None:
        """Decodes go first. The edge keeps one in flight at most, so prefills run between them."""
        for channel in CHANNELS:
            if self._arrived[channel]:
                return self._announced[channel].popleft(), self._arrived[channel].popleft()
        return None
