"""What the parsers of all tool-call formats share: reading names and JSON, and reporting what they find.

A parser returns whether it found a call to an offered tool. If it did not, all that it took is still held, and goes
out as text.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from midspan.services.scheduler.text.scanning.scanner import Parser, Scanner
from midspan.shared.protocol.events import Event, Text, ToolCall

ToolSchemas: TypeAlias = Mapping[str, dict[str, Any] | None]
"""The parameters of each offered tool, by its name."""

_USUAL_HEADING = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_NAME = re.compile(r"[^\n<>\[{`]*")
_OUTSIDE_STRING = re.compile(r'[^{}"<]*')
_INSIDE_STRING = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_DEPTH_CHANGES = {"{": 1, "}": -1, "": 0}


def strict_json(value: object) -> str:
    """Raises ValueError for NaN and for half of a surrogate pair, which Python reads and no client would."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


class CallReader(Scanner):
    def __init__(self, schemas: ToolSchemas) -> None:
        super().__init__()
        self.schemas = schemas
        self._call_count = 0
        self._is_in_arguments = False
        self._events: list[Event] = []

    # Reporting.

    def take_events(self) -> list[Event]:
        """JSON arguments go out as far as they have been read."""
        if self._is_in_arguments:
            self.emit_arguments(self.release())
        events = self._events
        self._events = []
        return events

    def emit_held_text(self) -> None:
        if text := self.release():
            self._events.append(Text(text))

    def begin_call(self, name: str) -> bool:
        """If the tool is offered, drops what is held as markup, and reports the call with its opening brace."""
        if name not in self.schemas:
            return False
        self.release()
        self._events.append(ToolCall("{", self._call_count, name))
        self._call_count += 1
        return True

    def emit_arguments(self, text: str) -> None:
        if text:
            self._events.append(ToolCall(text, self._call_count - 1))

    # Reading.

    def take_name(self) -> Parser[str]:
        name = yield from self.take_run(_NAME)
        return name.strip()

    def take_rest_of_string(self, quote: str = '"') -> Parser[str]:
        """Takes a string whose opening quote has been taken, and gives it as written, with its closing quote."""
        parts = []
        while True:
            parts.append((yield from self.take_run(_INSIDE_STRING[quote])))
            parts.append((yield from self.take_character()))
            if parts[-1] != "\\":
                return "".join(parts)
            parts.append((yield from self.take_character()))

    def read_arguments_of(self, name: str) -> Parser[bool]:
        """For a format that has written the tool's name, and goes on with a JSON object."""
        yield from self.take_whitespace()
        brace = yield from self.take("{")
        if not brace or not self.begin_call(name):
            return False
        yield from self._stream_arguments()
        return True

    def read_call_object(self) -> Parser[bool]:
        """A JSON object with a `name`, and `arguments` or `parameters`. Its opening brace has been taken."""
        start = len(self.held) - 1
        change = yield from self._take_to_brace()
        if change == 0:
            return False
        heading = _USUAL_HEADING.fullmatch(self.held, start)
        if heading and self.begin_call(heading[1]):
            yield from self._stream_arguments()
            yield from self._close_objects(1)
            return True
        is_whole = yield from self._close_objects(1 + change)
        return is_whole and self._emit_whole_object(self.held[start:])

    def _emit_whole_object(self, text: str) -> bool:
        """For an object whose keys came in another order, or whose arguments are missing or a string."""
        try:
            call = json.loads(text)
            arguments = call.get("arguments", call.get("parameters")) or {}
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            written = strict_json(arguments)
        except (ValueError, RecursionError):
            return False
        name = call.get("name")
        if not isinstance(name, str) or not isinstance(arguments, dict) or not self.begin_call(name):
            return False
        self.emit_arguments(written.removeprefix("{"))
        return True

    def _stream_arguments(self) -> Parser[None]:
        self._is_in_arguments = True
        yield from self._close_objects(1)
        self._is_in_arguments = False
        self.emit_arguments(self.release())

    def _close_objects(self, depth: int) -> Parser[bool]:
        """Takes the rest of that many open objects, and returns whether it was all there."""
        while depth:
            change = yield from self._take_to_brace()
            if change == 0:
                return False
            depth += change
        return True

    def _take_to_brace(self) -> Parser[int]:
        """Takes JSON up to its next brace, and returns the change in depth: 0 at the end, or where a tag cuts in."""
        while True:
            yield from self.take_run(_OUTSIDE_STRING)
            symbol = yield from self.take("{", "}", '"')
            if symbol != '"':
                return _DEPTH_CHANGES[symbol]
            yield from self.take_rest_of_string()
