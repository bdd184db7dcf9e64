"""The filter that parts reasoning from the answer for a model that writes messages on channels, as gpt-oss does."""

from typing import Self

from midspan.services.scheduler.text.formats.reasoning_format import ChannelFormat, Phase
from midspan.services.scheduler.text.output.filter import Filter, MarkerToken, SilentToken
from midspan.shared.protocol.events import Event, Text

BETWEEN_MESSAGES = "\n\n"


class ChannelFilter(Filter):
    """Only the markers' own tokens count. One that is spelt out in other tokens is text."""

    def __init__(self, format: ChannelFormat, phase: Phase) -> None:
        super().__init__()
        self._format = format
        self._header: list[str] = []
        self._kind: type[Event] | None = Text if phase == "answer" else None
        """What the body that is being read becomes. None in a header."""
        self._written: frozenset[type[Event]] = frozenset()
        """The kinds that have had some text."""
        self._separator = ""
        """What goes before the body's first text."""
        self._has_marker = phase == "answer"

    def push(self, event: Event) -> list[Event]:
        if isinstance(event, SilentToken) and self._kind is not Text:
            return []  # Stop strings apply only to the answer.
        if not isinstance(event, Text):
            return [event]
        marker = event.text if isinstance(event, MarkerToken) else None
        if marker in self._format.markers:
            self._has_marker = True
        if marker == self._format.body_end:
            self._kind = None
        elif marker in self._format.header_starts or self._kind is None:
            if marker == self._format.body_start:
                return self._begin_body()
            self._kind = None
            self._header.append(event.text)
        else:
            return self._write(self._kind, event.text)
        return []

    def flush(self) -> list[Event]:
        """A header that was cut off is dropped. Text with no marker at all was no header, but the answer."""
        text = "".join(self._header)
        self._header = []
        return [Text(text)] if text and not self._has_marker else []

    def fork(self) -> Self:
        other = super().fork()
        other._header = list(self._header)
        return other

    def _begin_body(self) -> list[Event]:
        first = self._format.read_header("".join(self._header))
        self._header = []
        self._kind = type(first)
        if first.text:
            self._separator = ""
            return [first]
        self._separator = BETWEEN_MESSAGES if self._kind in self._written else ""
        return []

    def _write(self, kind: type[Event], text: str) -> list[Event]:
        if not text:
            return []
        event = kind(self._separator + text)
        self._separator = ""
        self._written |= {kind}
        return [event]
