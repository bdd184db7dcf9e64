"""Validates a finished answer, where its schema says more than the grammar could hold."""

import json
from collections.abc import Iterator
from typing import Any

from midspan.services.scheduler.text.call_form import CallForm
from midspan.services.scheduler.text.grammar import answer_schema, arguments_schema, callable_functions
from midspan.shared.json_schema.validation import check_json
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Request

# Only where a value ends is needed here, and Python refuses to convert very long integers.
_decoder = json.JSONDecoder(parse_int=str)


async def check_answer(request: Request, form: CallForm, text: str, index: int) -> None:
    """Raises `invalid_output` for the first breach."""
    choice = f" in choice {index}" if (request.n or 1) > 1 else ""
    try:
        for what, schema, value in _values(request, form, text):
            await check_json(what + choice, schema, value)
    except RecursionError:
        raise MidspanError(f"the answer{choice} is nested too deeply to be checked", "invalid_output") from None


def _values(request: Request, form: CallForm, text: str) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each JSON value in the answer, with its name and its schema. One that a stop cut short is left out."""
    headings = {form.heading_for(function.name): function for function in callable_functions(request)}
    schema = answer_schema(request)
    if schema is not None and not text.startswith(tuple(form.first + heading for heading in headings)):
        if value := _value_at(text, 0):
            yield "the answer", schema, value
        return
    at = len(form.first)
    while heading := max((one for one in headings if text.startswith(one, at)), key=len, default=None):
        function = headings[heading]
        value = _value_at(text, at + len(heading))
        if not value:
            return
        yield f"the call to {function.name!r}", arguments_schema(function), value
        # `%json` lets whitespace follow a value.
        at = text.find(form.ending + form.between, at + len(heading) + len(value))
        if at < 0:
            return
        at += len(form.ending + form.between)


def _value_at(text: str, start: int) -> str | None:
    """With the whitespace before it."""
    rest = text[start:]
    try:
        _, end = _decoder.raw_decode(rest, len(rest) - len(rest.lstrip()))
    except json.JSONDecodeError:
        return None
    return rest[:end]
