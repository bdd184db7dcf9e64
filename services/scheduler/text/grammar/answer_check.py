"""Validates a finished answer against the schemas that no grammar held it to."""

import asyncio
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from midspan.services.scheduler.text.formats.call_layout import CallLayout
from midspan.services.scheduler.text.grammar.constraint import (
    answer_schema,
    arguments_schema,
    constrained_functions,
    fits_text_constraint,
    forces_call,
)
from midspan.shared.json_schema.validation import check_json
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Choice, Function, Request
from midspan.shared.protocol.messages import Grammar

# Only where a value ends is needed here, and Python refuses to convert very long integers.
_decoder = json.JSONDecoder(parse_int=str)


class _Value(NamedTuple):
    description: str
    schema: dict[str, Any]
    text: str


class AnswerCheck:
    """It checks a schema that says more than its grammar holds, and an unforced call to a `strict` tool.

    An answer that `is_restored` is checked against any grammar, since that held only the stand-ins.
    """

    def __init__(
        self, request: Request, layout: CallLayout, grammar: Grammar | None, is_restored: bool = False
    ) -> None:
        self._request = request
        self._layout = layout
        self._has_loose_grammar = grammar is not None and (grammar.checked or (is_restored and grammar.is_json))
        self._has_text_grammar = grammar is not None and is_restored and not grammar.is_json
        self._strict: dict[str, Function] = {}
        if request.offered_tools and not forces_call(request):
            self._strict = {tool.function.name: tool.function for tool in request.offered_tools if tool.function.strict}
        self.is_needed = self._has_loose_grammar or self._has_text_grammar or bool(self._strict)

    async def run(self, choice: Choice, is_cut: bool = False) -> None:
        """Raises `invalid_output` for the first violation in a whole choice."""
        where = f" in choice {choice.index}" if (self._request.n or 1) > 1 else ""
        if self._has_text_grammar and not await asyncio.to_thread(
            fits_text_constraint, self._request, choice.text, is_cut
        ):
            message = f"the answer{where} no longer fits structured_outputs once its real values are back"
            raise MidspanError(message, "invalid_output")
        try:
            for value in self._values(choice):
                await check_json(value.description + where, value.schema, value.text)
        except RecursionError:
            raise MidspanError(f"the answer{where} is nested too deeply to be checked", "invalid_output") from None

    def _values(self, choice: Choice) -> Iterator[_Value]:
        if self._has_loose_grammar:
            yield from self._constrained_values(choice.text)
        for call in choice.tool_calls or ():
            if call.function.name in self._strict:
                yield _call_value(self._strict[call.function.name], call.function.arguments)

    def _constrained_values(self, text: str) -> Iterator[_Value]:
        """Each JSON value that the grammar led the model through. One that a stop cut short is left out.

        It follows the grammar's own layout, since the tool-call parser would also find a call in a JSON string.
        """
        layout = self._layout
        functions = {layout.heading_pattern(one.name): one for one in constrained_functions(self._request)}
        schema = answer_schema(self._request)
        is_calls = text.startswith(layout.first) and any(one.match(text, len(layout.first)) for one in functions)
        if schema is not None and not is_calls:
            if value := _json_at(text, 0):
                yield _Value("the answer", schema, value)
            return
        separator = layout.ending + layout.between
        position = len(layout.first)
        while True:
            headings = [found for pattern in functions if (found := pattern.match(text, position))]
            if not headings:
                return
            heading = max(headings, key=lambda found: found.end())
            position = heading.end()
            arguments = _json_at(text, position)
            if not arguments:
                return
            yield _call_value(functions[heading.re], arguments)
            # `%json` lets whitespace follow a value.
            position = text.find(separator, position + len(arguments))
            if position < 0:
                return
            position += len(separator)


def _call_value(function: Function, arguments: str) -> _Value:
    return _Value(f"the call to {function.name!r}", arguments_schema(function), arguments)


def _json_at(text: str, start: int) -> str | None:
    """The whole value that begins there, with the whitespace before it."""
    rest = text[start:]
    try:
        _, end = _decoder.raw_decode(rest, len(rest) - len(rest.lstrip()))
    except json.JSONDecodeError:
        return None
    return rest[:end]
