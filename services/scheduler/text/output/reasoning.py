"""The filter that parts a model's reasoning from its answer."""

import re

from midspan.services.scheduler.text.formats.reasoning_format import Phase, ReasoningFormat
from midspan.services.scheduler.text.output.filter import Filter, MarkerToken, SilentToken
from midspan.services.scheduler.text.scanning.stream_buffer import Markers
from midspan.shared.protocol.events import Event, Reasoning, Text

_LINE_BREAKS = re.compile(r"\n*")


class ReasoningFilter(Filter):
    """Only a tag at the very start opens the reasoning. The line breaks next to the tags belong to neither part."""

    def __init__(self, format: ReasoningFormat, phase: Phase, reads_spelt_tags: bool = True) -> None:
        """Under a grammar, a tag that is spelt out in other tokens is text, so `reads_spelt_tags` is false."""
        super().__init__()
        self._format = format
        self._opening = Markers([format.open])
        self._closing = Markers([format.close])
        self._reads_spelt_tags = reads_spelt_tags
        self._phase = phase
        self._is_at_start = True
        self._is_in_opening = False
        """Whether a token has begun an opening tag that goes on in plain text."""
        self._line_breaks = 0
        """Those that have been taken from the buffer, and are dropped if a tag follows."""
        self._gap_left = 0
        """How many more line breaks to drop before the answer."""

    def push(self, event: Event) -> list[Event]:
        if isinstance(event, SilentToken) and self._phase == "reasoning":
            return []  # Stop strings do not apply to reasoning.
        if not isinstance(event, Text):
            return [event]
        if self._phase == "answer":
            return self._answer(event.text)
        self._buffer.feed(event.text)
        return self._advance(reads_tags=self._reads_spelt_tags or isinstance(event, MarkerToken))

    def flush(self) -> list[Event]:
        if self._phase == "answer":
            return []
        self._buffer.end()
        return self._advance(reads_tags=True)

    def _advance(self, reads_tags: bool) -> list[Event]:
        buffer = self._buffer
        if self._is_at_start:
            if not self._skip_opening(reads_tags):
                return []
            self._is_at_start = False
            if self._phase == "undecided":
                self._phase = "answer"
                return self._answer("\n" * self._line_breaks + buffer.take_all())
            self._line_breaks = 0
        if not reads_tags:
            return self._reasoning(buffer.take_all())
        text, tag = buffer.take_until(self._closing)
        events = self._reasoning(text)
        if tag:
            buffer.take(len(tag))
            self._phase = "answer"
            self._gap_left = len(self._format.gap)
            events += self._answer(buffer.take_all())
        return events

    def _skip_opening(self, reads_tags: bool) -> bool:
        """Takes line breaks and opening tags, and returns whether something else has come."""
        buffer = self._buffer
        while True:
            self._line_breaks += len(buffer.take_match(_LINE_BREAKS))
            if not reads_tags and not self._is_in_opening:
                return not buffer.is_empty
            is_waiting = buffer.waits_for(self._opening)
            self._is_in_opening = is_waiting and not buffer.is_empty
            if is_waiting:
                return False
            tag = buffer.peek(self._opening)
            if not tag:
                return True
            buffer.take(len(tag))
            self._phase = "reasoning"

    def _reasoning(self, text: str) -> list[Event]:
        words = text.rstrip("\n")
        if not words:
            self._line_breaks += len(text)
            return []
        event = Reasoning("\n" * self._line_breaks + words)
        self._line_breaks = len(text) - len(words)
        return [event]

    def _answer(self, text: str) -> list[Event]:
        answer = text[: self._gap_left].lstrip("\n") + text[self._gap_left :]
        if not answer:
            self._gap_left -= len(text)
            return []
        self._gap_left = 0
        return [Text(answer)]
