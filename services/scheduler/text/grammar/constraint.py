"""What a request asks of its answer's form, as one grammar for llguidance. A wrong one is refused here, at once."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import msgspec

from midspan.services.scheduler.text.formats.call_layout import CallLayout, lark_literal, lark_symbols
from midspan.services.scheduler.text.formats.reasoning_format import ReasoningFormat
from midspan.shared.host.sandbox import Sandbox, SandboxError
from midspan.shared.protocol.errors import invalid
from midspan.shared.protocol.jobs import Function, NamedTool, Request, StructuredOutputs
from midspan.shared.protocol.messages import Grammar

MAX_BYTES = 128 << 10
MAX_COMPILE_SECONDS = 5
MAX_PADDING = 2
_PUNCTUATION = re.compile(r'[\s{}\[\],"]*')

_compiler = Sandbox("midspan.services.scheduler.text.grammar.compiler", MAX_COMPILE_SECONDS)


@dataclass(frozen=True)
class Constraint:
    """A grammar for the answer, which is then fitted to what goes before the answer."""

    source: str
    is_json: bool = False
    checked: bool = False
    """Whether the schema says more than the grammar holds."""
    specials: tuple[int, ...] | None = None
    """For a caller's own grammar: the special tokens that it may write."""
    begins_with: str = ""
    """Which of a space and a line break the answer itself may begin with."""
    is_call: bool = False
    padding: str = ""

    def after_reasoning(self, format: ReasoningFormat, marker_ids: Mapping[str, int], has_begun: bool) -> "Constraint":
        """The model may skip reasoning that has not begun."""
        gap = format.gap
        if not gap:
            line_breaks = ""
        elif "\n" in self.begins_with:
            # Line breaks after the tag are dropped, so the answer's own can be told apart only behind a whole gap.
            line_breaks = lark_literal(gap)
        else:
            line_breaks = rf"/\n{{0,{len(gap)}}}/"
        reasoning = f"/(?s:.*)/ {lark_symbols(format.close, marker_ids)} {line_breaks}"
        tags = format.close
        if not has_begun:
            # GLM begins with a line break, and would not reach its opening tag without one.
            lead = r'"\n"?' if gap and "\n" not in self.begins_with else ""
            reasoning = f"({lead} {lark_symbols(format.open, marker_ids)} {reasoning})?"
            tags += format.open
        return self._behind(reasoning)._allowing(tags, marker_ids)

    def _allowing(self, text: str, marker_ids: Mapping[str, int]) -> "Constraint":
        """Lets a caller's own grammar be joined to the markers in this text."""
        if self.specials is None:
            return self
        ids = {id for marker, id in marker_ids.items() if marker in text}
        return replace(self, specials=tuple(sorted(ids.union(self.specials))))

    def after_prompt(self, prompt_end: str) -> "Constraint":
        """Lets the model begin with the whitespace that it expects. After "Answer:" it knows " yes", and not "yes"."""
        if self.is_json and not self.is_call:
            return replace(self._behind(rf"/[ \n]{{0,{MAX_PADDING}}}/"), padding=" \n")
        if self.is_call or " " in self.begins_with or prompt_end[-1:].isspace():
            return self
        return replace(self._behind('" "?'), padding=" ")

    def _behind(self, lark: str) -> "Constraint":
        # llguidance hands a regex back as a list of one grammar, and all else as Lark.
        if self.source.startswith("{"):
            answer, *inner = json.loads(self.source)["grammars"]
        else:
            answer = {"lark_grammar": self.source}
            inner = []
        name = f"answer{len(inner)}"
        grammars = [{"lark_grammar": f"start: {lark} @{name}"}, answer | {"name": name}, *inner]
        return replace(self, source=json.dumps({"grammars": grammars}))

    def completing(self, grammar: Grammar) -> Grammar:
        specials = None if self.specials is None else list(self.specials)
        return msgspec.structs.replace(
            grammar, is_json=self.is_json, checked=self.checked, specials=specials, padding=self.padding
        )


def constraint_of(
    request: Request, layout: CallLayout, marker_ids: Mapping[str, int], answer_heading: str = ""
) -> Constraint | None:
    """`marker_ids` has the markers that are tokens. Safe to call from any thread.

    The `answer_heading` goes before an answer that is not calls.
    """
    wanted = request.structured_outputs
    if wanted and request.response_format and request.response_format.type != "text":
        raise invalid("give response_format or structured_outputs, not both")
    schema = answer_schema(request)
    functions = constrained_functions(request)
    heading = lark_symbols(answer_heading, marker_ids)
    if schema is None and not functions:
        if not wanted:
            return None
        constraint = _text_constraint(wanted)
        return constraint._behind(heading)._allowing(answer_heading, marker_ids) if heading else constraint
    schemas = [(f"the tool {function.name!r}", arguments_schema(function)) for function in functions]
    options = []
    rules = []
    if functions:
        options.append("calls")
        parallel = not isinstance(request.tool_choice, NamedTool) and request.parallel_tool_calls is not False
        rules = layout.lark_rules([function.name for function in functions], marker_ids, parallel)
    if schema is not None:
        options.append(f"{heading} json{len(schemas)}")
        schemas.append(("the schema", schema))
    start = "\n".join([f"start: {' | '.join(options)}", *rules])
    if schema is None:
        what = "tools"
    elif functions:
        what = "the schema or tools"
    else:
        what = "the schema"
    try:
        _check_size(json.dumps([one for _, one in schemas], ensure_ascii=False), what)
        arguments = json.dumps([start, schemas, _stops_at_line_break(request)])
    except RecursionError:
        raise invalid("the schema is nested too deeply") from None
    source, is_exact = _compiled("compile_json", arguments, what)
    return Constraint(source, is_json=True, checked=not is_exact, is_call=schema is None)


def forces_call(request: Request) -> bool:
    return request.tool_choice not in (None, "auto", "none")


def answer_schema(request: Request) -> dict[str, Any] | None:
    """What the answer must fit, unless it is calls."""
    schema = _given_schema(request)
    return None if forces_call(request) else schema


def _given_schema(request: Request) -> dict[str, Any] | None:
    if wanted := request.structured_outputs:
        given = [name for name in wanted.__struct_fields__ if getattr(wanted, name) is not None]
        if len(given) != 1:
            raise invalid("structured_outputs needs exactly one of json, regex, choice and grammar")
        return wanted.json
    response_format = request.response_format
    if not response_format or response_format.type == "text":
        return None
    if response_format.type == "json_schema":
        if not response_format.json_schema:
            raise invalid("a response_format of type json_schema needs json_schema")
        if response_format.json_schema.schema is not None:
            return response_format.json_schema.schema
    return {"type": "object"}


def constrained_functions(request: Request) -> list[Function]:
    """Those whose calls the grammar holds: the forced ones, or all that are offered beside a schema."""
    is_beside_schema = bool(request.offered_tools) and answer_schema(request) is not None
    if not forces_call(request) and not is_beside_schema:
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


def _text_grammar(wanted: StructuredOutputs) -> tuple[str, str, str]:
    """What to call it, its syntax, and its text."""
    if wanted.regex is not None:
        return "the regex", "regex", wanted.regex
    if wanted.choice is not None:
        return "the choice", "lark", "start: " + " | ".join(map(lark_literal, wanted.choice))
    return "the grammar", "grammar", wanted.grammar or ""


def _text_constraint(wanted: StructuredOutputs) -> Constraint:
    what, syntax, text = _text_grammar(wanted)
    _check_size(text, what)
    source, begins_with = _compiled("compile_text", json.dumps([syntax, text]), what)
    return Constraint(source, begins_with=begins_with, specials=() if syntax == "grammar" else None)


def fits_text_constraint(request: Request, answer: str, is_cut: bool) -> bool:
    """Whether the request's regex, choice or grammar allows the answer. One that `is_cut` need only begin well."""
    assert request.structured_outputs
    _, syntax, text = _text_grammar(request.structured_outputs)
    try:
        return bool(_compiler.run("allows", syntax, text, answer, is_cut))
    except SandboxError:
        return False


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
        # The lines that are left out quote the grammar.
        reason = " ".join(line.strip() for line in str(refusal).splitlines() if " | " not in line[:8])
        raise invalid(f"{what} cannot be used: {reason[:600]}") from None
