"""The filter that drops the whitespace which a grammar lets the model write before its answer."""

from midspan.services.scheduler.text.output.filter import Filter
from midspan.shared.protocol.events import Event, Text


class PaddingFilter(Filter):
    def __init__(self, characters: str) -> None:
        super().__init__()
        self._characters = characters
        self._has_begun = False

    def push(self, event: Event) -> list[Event]:
        if self._has_begun or not isinstance(event, Text):
            return [event]
        text = event.text.lstrip(self._characters)
        if not text:
            return []
        self._has_begun = True
        return [Text(text)]

    def flush(self) -> list[Event]:
        return []
