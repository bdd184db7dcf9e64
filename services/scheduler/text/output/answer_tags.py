"""The filter that drops the tags which some models put around the answer that follows their reasoning."""

from midspan.services.scheduler.text.output.filter import Filter
from midspan.services.scheduler.text.scanning.stream_buffer import Markers
from midspan.shared.protocol.events import Event, Text


class AnswerTagFilter(Filter):
    """The opening tag counts only at the start of the answer, and the closing tag only at its end."""

    def __init__(self, opening: str, closing: str) -> None:
        super().__init__()
        self._opening = Markers([opening])
        self._closing = Markers([closing])
        self._is_wrapped: bool | None = None
        self._held_tag = ""

    def push(self, event: Event) -> list[Event]:
        if not isinstance(event, Text):
            return [event]
        self._buffer.feed(event.text)
        return self._advance()

    def flush(self) -> list[Event]:
        self._buffer.end()
        return self._advance()

    def _advance(self) -> list[Event]:
        buffer = self._buffer
        if self._is_wrapped is None:
            if buffer.waits_for(self._opening):
                return []
            self._is_wrapped = bool(buffer.take(len(buffer.peek(self._opening))))
        text = self._take_inside() if self._is_wrapped else buffer.take_all()
        return [Text(text)] if text else []

    def _take_inside(self) -> str:
        parts = []
        while not self._buffer.is_empty:
            text, tag = self._buffer.take_until(self._closing)
            parts += [self._held_tag, text]
            self._held_tag = self._buffer.take(len(tag))
            if not tag:
                break
        return "".join(parts)
