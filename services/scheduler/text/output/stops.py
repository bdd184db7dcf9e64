"""The filter that ends an answer before its first stop string, and never shows the start of one."""

import re
import sys
from collections.abc import Iterable, Sequence

from midspan.services.scheduler.text.output.filter import Filter, SilentToken
from midspan.services.scheduler.text.scanning.stream_buffer import Markers
from midspan.shared.protocol.events import Event, Text


class StopFilter(Filter):
    def __init__(self, stops: Sequence[str], silent_tokens: Iterable[str] = ()) -> None:
        """`silent_tokens` are the spellings of the special tokens that occur in these stop strings."""
        super().__init__()
        # Such a token has no text, so it is matched as one character from the end of Unicode's last private plane.
        spellings = sorted(silent_tokens, key=len, reverse=True)
        self._stand_ins = {spelling: chr(sys.maxunicode - number) for number, spelling in enumerate(spellings)}
        self._without_stand_ins = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._stops = {stop: stop for stop in stops}
        """What to look for, with the stop string that it stands for."""
        if spellings:
            pattern = re.compile("|".join(map(re.escape, spellings)))
            for stop in stops:
                self._stops[pattern.sub(lambda found: self._stand_ins[found[0]], stop)] = stop
        self._markers = Markers(self._stops)
        self.is_armed = True
        """While this is false, as within `min_tokens`, a stop string that ends is let by."""
        self.stopped: str | None = None
        """The stop string that ended the answer."""

    def is_stop(self, text: str) -> bool:
        return text in self._stops

    def push(self, event: Event) -> list[Event]:
        if not self._stops:
            return [event]
        if isinstance(event, SilentToken):
            return self._scan(self._stand_ins[event.text])
        if isinstance(event, Text):
            return self._scan(event.text)
        return [event]

    def flush(self) -> list[Event]:
        if self.stopped:
            return []
        return self._events(self._buffer.take_all())

    def _scan(self, text: str) -> list[Event]:
        if self.stopped:
            return []
        self._buffer.feed(text)
        if not self.is_armed:
            return self._events(self._buffer.take_past(self._markers))
        final, found = self._buffer.take_until(self._markers)
        if found:
            self.stopped = self._stops[found]
        return self._events(final)

    def _events(self, text: str) -> list[Event]:
        if self._stand_ins:
            text = text.translate(self._without_stand_ins)
        return [Text(text)] if text else []
