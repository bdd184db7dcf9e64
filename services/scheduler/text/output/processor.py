"""Turns one choice's tokens into events: it detokenizes them, and passes the text through the filters."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Self

from midspan.services.scheduler.text.output.filter import Filter, MarkerToken, SilentToken, flush_through, push_through
from midspan.services.scheduler.text.output.stops import StopFilter
from midspan.services.scheduler.text.tokens.detokenizer import Detokenizer
from midspan.shared.protocol.events import Event, Text


class OutputProcessor:
    def __init__(
        self,
        detokenizer: Detokenizer,
        filters: Sequence[Filter],
        special_events: Mapping[int, MarkerToken | SilentToken],
        min_tokens: int = 0,
    ) -> None:
        """One of the `filters` is a StopFilter. Special tokens give nothing, but for those in `special_events`."""
        self._detokenizer = detokenizer
        self._set_filters(filters)
        self._special_events = special_events
        self._min_tokens = min_tokens
        self.token_count = 0

    def _set_filters(self, filters: Sequence[Filter]) -> None:
        self._filters = filters
        (self._stops,) = (one for one in filters if isinstance(one, StopFilter))

    @property
    def stopped(self) -> str | None:
        """The stop string that ended the answer."""
        return self._stops.stopped

    def push(self, token: int, is_stop_token: bool = False) -> list[Event]:
        """The events that have become final. A stop token is counted and has no text, even if it is a word."""
        self.token_count += 1
        self._stops.is_armed = self.token_count > self._min_tokens
        special = self._special_events.get(token)
        if is_stop_token:
            # It may complete a longer stop string. One that names only this token leaves it the natural end.
            if not isinstance(special, SilentToken) or self._stops.is_stop(special.text):
                return []
        elif special is None:
            return self._push_text(self._detokenizer.push(token))
        return self._push_text(self._detokenizer.flush()) + push_through(self._filters, special)

    def flush(self) -> list[Event]:
        """The events that were held back, now that the answer has ended."""
        return self._push_text(self._detokenizer.flush()) + flush_through(self._filters)

    def fork(self) -> Self:
        """A processor that goes on from here by itself, for a beam."""
        other = copy(self)
        other._detokenizer = copy(self._detokenizer)
        other._set_filters([one.fork() for one in self._filters])
        return other

    def _push_text(self, text: str) -> list[Event]:
        return push_through(self._filters, Text(text)) if text else []
