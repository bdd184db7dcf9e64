"""What an output filter is, and the two events that only filters see."""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Self

from midspan.services.scheduler.text.scanning.stream_buffer import StreamBuffer
from midspan.shared.protocol.events import Event, Text


class MarkerToken(Text):
    """Text that is one token, and a marker of a reasoning or tool-call format."""


class SilentToken(Event):
    """A special token that a stop string spells. It has no text in the answer; `text` is its spelling."""


class Filter:
    """Takes events, and gives the events that have become final. Those that are not its concern pass through."""

    def __init__(self) -> None:
        self._buffer = StreamBuffer()

    def push(self, event: Event) -> list[Event]:
        raise NotImplementedError

    def flush(self) -> list[Event]:
        """Gives all that it still holds, since the answer has ended."""
        raise NotImplementedError

    def fork(self) -> Self:
        """A filter that goes on from here by itself, for a beam."""
        other = copy(self)
        other._buffer = copy(self._buffer)
        return other


def push_through(filters: Sequence[Filter], event: Event) -> list[Event]:
    events = [event]
    for one in filters:
        events = _push_each(one, events)
    return events


def flush_through(filters: Sequence[Filter]) -> list[Event]:
    events: list[Event] = []
    for one in filters:
        events = _push_each(one, events) + one.flush()
    return events


def _push_each(one: Filter, events: Iterable[Event]) -> list[Event]:
    results = []
    for event in events:
        results += one.push(event)
    return results
