"""The filter that finds tool calls. Whatever turns out not to be a call to an offered tool stays text."""

import re
from collections.abc import Sequence
from typing import NoReturn

from midspan.services.scheduler.text.formats.tool_format import ToolFormat
from midspan.services.scheduler.text.output.filter import Filter
from midspan.services.scheduler.text.scanning.call_reader import CallReader, ToolSchemas
from midspan.services.scheduler.text.scanning.scanner import Parser
from midspan.shared.protocol.events import Event, Text, ToolCall, Verbatim

_BETWEEN_CALLS = re.compile(r"[\s,;\]]*")


class ToolCallFilter(Filter):
    """It reads all the formats from any model, since fine-tunes often write another than their template does."""

    def __init__(self, formats: Sequence[ToolFormat], schemas: ToolSchemas, parallel: bool = True) -> None:
        self._parallel = parallel
        self._wrappers = tuple(dict.fromkeys(wrapper for one in formats for wrapper in one.wrappers))
        self._parsers = {opener: parse for one in formats for opener, parse in one.parsers.items()}
        self._leading_parsers = {opener: parse for one in formats for opener, parse in one.leading_parsers.items()}
        self._inner_openers = tuple(opener for opener in self._parsers if opener not in self._wrappers)
        self._openers = self._wrappers + self._inner_openers
        self._closers = tuple(dict.fromkeys(closer for one in formats for closer in one.closers))
        initials = re.escape("".join(sorted({opener[0] for opener in self._openers})))
        self._rest_of_word = re.compile(rf"[^\s{initials}]*")
        self._reader = CallReader(schemas)
        self._buffer = self._reader.buffer
        self._parser = self._parse_answer()

    def push(self, event: Event) -> list[Event]:
        if not isinstance(event, Text):
            return [event]
        self._buffer.feed(event.text)
        return [Verbatim(event.text), *self._resume()]

    def flush(self) -> list[Event]:
        self._buffer.end()
        return self._resume()

    def fork(self) -> NoReturn:
        raise TypeError("a parser cannot be forked; calls are read from a beam once the search has ended")

    def _resume(self) -> list[Event]:
        next(self._parser, None)
        events = self._reader.take_events()
        if self._parallel:
            return events
        return [event for event in events if not isinstance(event, ToolCall) or event.index == 0]

    def _parse_answer(self) -> Parser[None]:
        reader = self._reader
        # A bare JSON object can be a call only at the start of the answer, or after another call.
        yield from reader.take_whitespace()
        opener = yield from reader.take("{", *self._openers, *self._leading_parsers)
        yield from self._parse_calls(opener)
        while True:
            # Whitespace stays held, since it is no part of the text if a call follows.
            yield from reader.take_whitespace()
            opener = yield from reader.take(*self._openers)
            if opener:
                yield from self._parse_calls(opener)
            elif (yield from reader.take_character()):
                reader.take_available(self._rest_of_word)
            else:
                break
            reader.emit_held_text()
        reader.emit_held_text()

    def _parse_calls(self, opener: str) -> Parser[None]:
        """Reads calls for as long as one follows another."""
        while opener and (yield from self._parse_call(opener)):
            yield from self._drop_markup()
            opener = yield from self._reader.take("{", *self._openers)

    def _drop_markup(self) -> Parser[None]:
        """Drops the separators and closing markers that follow a call."""
        reader = self._reader
        yield from reader.take_run(_BETWEEN_CALLS)
        while (yield from reader.take(*self._closers)):
            yield from reader.take_run(_BETWEEN_CALLS)
        opener = yield from reader.peek("{", *self._openers)
        if not opener and reader.ends_within(*self._openers, *self._closers):
            reader.buffer.take_all()  # The answer was cut off in a marker.
        reader.release()

    def _parse_call(self, opener: str) -> Parser[bool]:
        reader = self._reader
        if opener == "{":
            return (yield from reader.read_call_object())
        if opener in self._leading_parsers:
            return (yield from self._leading_parsers[opener](reader))
        if opener in self._wrappers:
            yield from reader.take_whitespace()
            if not (yield from reader.peek(*self._openers)) and (yield from reader.take("[")):
                yield from reader.take_whitespace()
            inner = yield from reader.take("{", *self._inner_openers)
            if inner:
                return (yield from self._parse_call(inner))
        if opener not in self._parsers:
            return False
        return (yield from self._parsers[opener](reader))
