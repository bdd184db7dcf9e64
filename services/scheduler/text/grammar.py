"""What a request asks of its answer's form, as one grammar for llguidance. A wrong one is refused here, at once."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import msgspec

from midspan.services.scheduler.text.call_form import CallForm
from midspan.services.scheduler.text.options import invalid
from midspan.shared.host.sandbox import Sandbox, SandboxError
from midspan.shared.protocol.jobs import Function, NamedTool, Request, StructuredOutputs
from midspan.shared.protocol.messages import Grammar

MAX_BYTES = 128 << 10
MAX_COMPILE_SECONDS = 5
MAX_PADDING = 2
_JSON = re.compile("json", re.IGNORECASE)
_PUNCTUATION = re.compile(r'[\s{}\[\],"]*')

_compiler = Sandbox("midspan.services.scheduler.text.grammar_compiler", MAX_COMPILE_SECONDS)


@dataclass(frozen=True)
class Constraint:
    """A grammar for the answer, which is then fitted to what goes before the answer."""

    source: str
    is_json: bool = False
    checked: bool = False
    specials: tuple[int, ...] | None = None
    begins_with: str = ""
    """Which of a space and a line break the answer itself may begin with."""
    is_call: bool = False
    padding: str = ""

    def after_thinking(self, opening: int | None, closing: int, gap: str) -> "Constraint":
        """With no `opening` the thinking has begun. With one, the model may skip it."""
        # Line breaks after the tag are dropped, so the answer's own can be told apart only behind a whole gap.
        breaks = _literal(gap) if "\n" in self.begins_with else rf"/\n{{0,{len(gap)}}}/"
        thought = f"/(?s:.*)/ <[{closing}]> {breaks if gap else ''}"
        behind = self._behind(thought if opening is None else f"(<[{opening}]> {thought})?")
        tags = (closing,) if opening is None else (opening, closing)
        return behind if self.specials is None else replace(behind, specials=tags)

    def after_prompt(self, prompt_end: str) -> "Constraint":
        """Lets the model begin with the whitespace that it expects. After "Answer:" it knows " yes", and not "yes"."""
        if self.is_json and not self.is_call:
            return replace(self._behind(rf"/[ \n]{{0,{MAX_PADDING}}}/"), padding=" \n")
        if self.is_call or " " in self.begins_with or prompt_end[-1:].isspace():
            return self
        return replace(self._behind('" "?'), padding=" ")

    def _behind(self, lark: str) -> "Constraint":
        # llguidance hands a regex back as a list of one grammar, and all else as Lark.
        is_list = self.source.startswith("{")
        (answer,) = json.loads(self.source)["grammars"] if is_list else [{"lark_grammar": self.source}]
        grammars = [{"lark_grammar": f"start: {lark} @answer"}, answer | {"name": "answer"}]
        return replace(self, source=json.dumps({"grammars": grammars}))

    def completing(self, grammar: Grammar) -> Grammar:
        specials = None if self.specials is None else list(self.specials)
        return msgspec.structs.replace(
            grammar, is_json=self.is_json, checked=self.checked, specials=specials, padding=self.padding
        )


def constraint_of(request: Request, form: CallForm, markers: Mapping[str, int]) -> Constraint | None:
    """`markers` are those of the form that are tokens. Safe to call from any thread."""
    wanted = request.structured_outputs
    if wanted and request.response_format and request.response_format.type != "text":
        raise invalid("give response_format or structured_outputs, not both")
    schema = answer_schema(request)
    functions = callable_functions(request)
    if schema is None and not functions:
        return _text_constraint(wanted) if wanted else None
    schemas = [(f"the tool {function.name!r}", arguments_schema(function)) for function in functions]
    options = []
    rules = []
    if functions:
        options.append("calls")
        rules = _call_rules(request, functions, form, markers)
    if schema is not None:
        options.append(f"json{len(schemas)}")
        schemas.append(("the schema", schema))
    start = "\n".join([f"start: {' | '.join(options)}", *rules])
    what = "the schema" if not functions else "tools" if schema is None else "the schema or tools"
    try:
        _check_size(json.dumps([one for _, one in schemas], ensure_ascii=False), what)
        arguments = json.dumps([start, schemas, _stops_at_line_break(request)])
    except RecursionError:
        raise invalid("the schema is nested too deeply") from None
    source, is_exact = _compiled("compile_json", arguments, what)
    return Constraint(source, is_json=True, checked=not is_exact, is_call=schema is None)


def _forces_call(request: Request) -> bool:
    return request.tool_choice not in (None, "auto", "none")


def answer_schema(request: Request) -> dict[str, Any] | None:
    """What the answer must fit, unless it is calls."""
    schema = _given_schema(request)
    return None if _forces_call(request) else schema


def _given_schema(request: Request) -> dict[str, Any] | None:
    if wanted := request.structured_outputs:
        given = [name for name in wanted.__struct_fields__ if getattr(wanted, name) is not None]
        if len(given) != 1:
            raise invalid("structured_outputs needs exactly one of json, regex, choice and grammar")
        return wanted.json
    form = request.response_format
    if not form or form.type == "text":
        return None
    if form.type == "json_schema" and not form.json_schema:
        raise invalid("a response_format of type json_schema needs json_schema")
    schema = form.json_schema.schema if form.json_schema and form.type == "json_schema" else None
    return {"type": "object"} if schema is None else schema


def reminder(request: Request) -> str | None:
    """What to add to a chat's last turn. A model that meant to write prose closes a forced "[" at once."""
    schema = answer_schema(request)
    if not request.messages or request.messages[-1].role != "user" or not schema or schema.get("type") != "array":
        return None
    if any(_JSON.search(turn.content or "") for turn in (request.messages[0], request.messages[-1])):
        return None
    return "Answer with a JSON array."


def callable_functions(request: Request) -> list[Function]:
    """Those whose calls the grammar holds."""
    if not _forces_call(request) and not (request.offered_tools and answer_schema(request) is not None):
        return []
    named = request.tool_choice.function.name if isinstance(request.tool_choice, NamedTool) else None
    functions = [tool.function for tool in request.tools or () if named in (None, tool.function.name)]
    if not functions:
        raise invalid(f"tool_choice names {named!r}, which is not in tools" if named else "tool_choice needs tools")
    return functions


def arguments_schema(function: Function) -> dict[str, Any]:
    return {"type": "object"} | (function.parameters or {"additionalProperties": False})


def _stops_at_line_break(request: Request) -> bool:
    """Whether a stop string would cut indented JSON short. That has no empty lines."""
    stops = request.stop_strings
    return any("\n" in stop and "\n\n" not in stop and _PUNCTUATION.fullmatch(stop) for stop in stops)


def _text_constraint(wanted: StructuredOutputs) -> Constraint:
    if wanted.regex is not None:
        what, form, text = "the regex", "regex", wanted.regex
    elif wanted.choice is not None:
        what, form, text = "the choice", "lark", "start: " + " | ".join(map(_literal, wanted.choice))
    else:
        what, form, text = "the grammar", "grammar", wanted.grammar or ""
    _check_size(text, what)
    source, begins_with = _compiled("compile_text", json.dumps([form, text]), what)
    return Constraint(source, begins_with=begins_with, specials=() if form == "grammar" else None)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _call_rules(request: Request, functions: list[Function], form: CallForm, markers: Mapping[str, int]) -> list[str]:
    def fixed(text: str, name: str = "") -> str:
        """To llguidance a marker's token does not match the marker's text, so it is named by its id.

        The tool's name goes in afterwards, so that it stays text whatever it spells.
        """
        parts = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
        return " ".join(
            f"<[{markers[part]}]>" if part in markers else _literal(CallForm(part).heading_for(name))
            for part in parts
            if part
        )

    only_one = isinstance(request.tool_choice, NamedTool) or request.parallel_tool_calls is False
    more = "" if only_one else f"({fixed(form.between)} call)*"
    calls = [f"{fixed(form.heading, function.name)} json{index}" for index, function in enumerate(functions)]
    return [
        f"calls: {fixed(form.first)} call {more} {fixed(form.last)}",
        f"call: ({' | '.join(calls)}) {fixed(form.ending)}",
    ]


def _check_size(text: str, what: str) -> None:
    size = len(text.encode())
    if size > MAX_BYTES:
        raise invalid(f"{what} takes {size} bytes, and the limit is {MAX_BYTES}")


@lru_cache(32)
def _compiled(task: str, arguments: str, what: str) -> Any:
    """The arguments are in JSON, so that they can be the cache's key."""
    try:
        return _compiler.run(task, *json.loads(arguments))
    except SandboxError as refusal:
        reason = " ".join(line.strip() for line in str(refusal).splitlines() if " | " not in line[:8])
        raise invalid(f"{what} cannot be used: {reason[:600]}") from None
