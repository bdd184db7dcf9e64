"""What a request asks of its answer's form, as one grammar for llguidance. A wrong one is refused here, at once."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from midspan.services.scheduler.call_form import CallForm
from midspan.services.scheduler.grammar_check import WITH_TOKENS, Checker
from midspan.services.scheduler.options import invalid
from midspan.shared.jobs import NamedTool, Request, StructuredOutputs

MOST_BYTES = 128 << 10
# Fixed spacing keeps whitespace from running away, and lets the grammar force the text between values.
JSON_OPTIONS = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}

_checker = Checker()


def grammar_of(request: Request, form: CallForm, markers: Mapping[str, int]) -> str | None:
    """`markers` are those of the form that are tokens. Safe to call from any thread."""
    try:
        wanted, schema = request.structured_outputs, _schema(request)
        if wanted and request.response_format and request.response_format.type != "text":
            raise invalid("give response_format or structured_outputs, not both")
        if request.tool_choice not in (None, "auto", "none"):
            return _checked(WITH_TOKENS, _calls(request, None, form, markers), "tools")
        if schema is not None and request.offered_tools:
            return _checked(WITH_TOKENS, _calls(request, schema, form, markers), "the schema or tools")
        if schema is not None:
            return _checked("lark", f"start: {_json(schema)}", "the schema")
        return _other(wanted) if wanted else None
    except RecursionError:
        raise invalid("the schema is nested too deeply") from None


def after_thinking(source: str, opening: int | None, closing: int, gap: str) -> str:
    """The same grammar, behind free thinking. With no `opening` that has begun; with one, the model may skip it."""
    thought = f"/(?s:.*)/ <[{closing}]> {_literal(gap) if gap else ''}"
    start = thought if opening is None else f"(<[{opening}]> {thought})?"
    # llguidance hands a regex back as a list of one grammar, and all else as Lark.
    (answer,) = json.loads(source)["grammars"] if source.startswith("{") else [{"lark_grammar": source}]
    return json.dumps({"grammars": [{"lark_grammar": f"start: {start} @answer"}, answer | {"name": "answer"}]})


def _schema(request: Request) -> dict[str, Any] | None:
    if wanted := request.structured_outputs:
        given = [name for name in wanted.__struct_fields__ if getattr(wanted, name) is not None]
        if len(given) != 1:
            raise invalid("structured_outputs needs exactly one of json, regex, choice and grammar")
        return wanted.json
    if not (form := request.response_format) or form.type == "text":
        return None
    if form.type == "json_schema" and not form.json_schema:
        raise invalid("a response_format of type json_schema needs json_schema")
    schema = form.json_schema.schema if form.json_schema and form.type == "json_schema" else None
    return {"type": "object"} if schema is None else schema


def _other(wanted: StructuredOutputs) -> str:
    if wanted.regex is not None:
        return _checked("regex", wanted.regex, "the regex")
    if wanted.choice is not None:
        return _checked("lark", "start: " + " | ".join(map(_literal, wanted.choice)), "the choice")
    return _checked("grammar", wanted.grammar or "", "the grammar")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: dict[str, Any]) -> str:
    """A schema's own x-guidance could switch the checks off, so it is replaced."""
    return f"%json {json.dumps(schema | {'x-guidance': JSON_OPTIONS}, ensure_ascii=False)}"


def _fixed(text: str, markers: Mapping[str, int]) -> str:
    """To llguidance a marker's token does not match the marker's text, so it is named by its id."""
    parts = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
    return " ".join(f"<[{markers[part]}]>" if part in markers else _literal(part) for part in parts if part)


def _calls(request: Request, instead: dict[str, Any] | None, form: CallForm, markers: Mapping[str, int]) -> str:
    named = request.tool_choice.function.name if isinstance(request.tool_choice, NamedTool) else None
    functions = [tool.function for tool in request.tools or () if named in (None, tool.function.name)]
    if not functions:
        raise invalid(f"tool_choice names {named!r}, which is not in tools" if named else "tool_choice needs tools")
    first, between, ending, last = (
        _fixed(text, markers) for text in (form.first, form.between, form.ending, form.last)
    )
    more = "" if named or request.parallel_tool_calls is False else f"({between} call)*"
    lines = [
        f"start: {first} call {more} {last}" + ("" if instead is None else f" | {_json(instead)}"),
        f"call: ({' | '.join(f'tool_{index}' for index in range(len(functions)))}) {ending}",
    ]
    for index, function in enumerate(functions):
        heading = _fixed(form.heading_for(function.name), markers)
        arguments = {"type": "object"} | (function.parameters or {"additionalProperties": False})
        lines.append(f"tool_{index}: {heading} {_json(arguments)}")
    return "\n".join(lines)


@lru_cache(32)
def _checked(form: str, text: str, what: str) -> str:
    if (size := len(text.encode())) > MOST_BYTES:
        raise invalid(f"{what} takes {size} bytes, and the limit is {MOST_BYTES}")
    source, problem = _checker.check(form, text)
    if problem:
        reason = " ".join(line.strip() for line in problem.splitlines() if " | " not in line[:8])
        raise invalid(f"{what} cannot be used: {reason[:400]}")
    return source
