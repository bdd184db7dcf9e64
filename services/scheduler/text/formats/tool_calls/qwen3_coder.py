"""Qwen3-Coder: `<tool_call><function=weather><parameter=city>Bern</parameter></function></tool_call>`.

Each argument is bare text, so only the tool's schema tells the number 1 from the string. A forced call is in Qwen's
JSON, which a grammar can hold to a schema. The parser also reads Llama's `<function=weather>{...}</function>`.
"""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from midspan.services.scheduler.text.formats.call_layout import Mark
from midspan.services.scheduler.text.formats.tool_calls.hermes import CLOSE, OPEN, QWEN
from midspan.services.scheduler.text.formats.tool_format import PROBE_TOOL
from midspan.services.scheduler.text.scanning.call_reader import CallReader, strict_json
from midspan.services.scheduler.text.scanning.scanner import Parser

FUNCTION = "<function="
FUNCTION_END = "</function>"
PARAMETER = "<parameter="
PARAMETER_END = "</parameter>"

_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
"""The template writes these as Python does, and so the model does too."""
_HEADING = re.compile(rf"{OPEN}\s*{FUNCTION}([^<>\n]+)>")
_NEXT_HEADING = re.compile(rf"\s*{_HEADING.pattern}")
_ENDING = re.compile(rf"{FUNCTION_END}\s*{CLOSE}")


def _parse(reader: CallReader) -> Parser[bool]:
    """An argument goes out once it is whole, since only then is its type known."""
    name = yield from reader.take_name()
    if not (yield from reader.take(">")) or name not in reader.schemas:
        return False
    yield from reader.take_whitespace()
    if not (yield from reader.peek(PARAMETER, FUNCTION_END, CLOSE)):
        return (yield from reader.read_arguments_of(name))
    reader.begin_call(name)
    properties = _child(reader.schemas[name], "properties")
    comma = ""
    while (yield from reader.take(PARAMETER)):
        key = yield from reader.take_name()
        yield from reader.take(">")
        text = yield from _take_value(reader)
        if text is None:
            return True
        reader.emit_arguments(f"{comma}{strict_json(key)}: {_as_json(text, _child(properties, key))}")
        comma = ", "
        yield from reader.take_whitespace()
    reader.emit_arguments("}")
    return True


def _take_value(reader: CallReader) -> Parser[str | None]:
    """Gives None if the answer ends in the value."""
    # The model sometimes leaves out the closing tag.
    text = yield from reader.take_until(PARAMETER_END, f"\n{PARAMETER}", f"\n{FUNCTION_END}")
    if text is None:
        return None
    text = text.removeprefix("\n")
    if (yield from reader.take(PARAMETER_END)):
        return text.removesuffix("\n")
    return text


def _as_json(text: str, schema: object) -> str:
    types = _types_of(schema)
    literal = _PYTHON_LITERALS.get(text.strip(), text.strip())
    is_null = literal == "null" and "null" in types
    if "string" in types and not is_null:
        return strict_json(text)
    try:
        return strict_json(json.loads(literal))
    except (ValueError, RecursionError):
        return strict_json(text)


def _types_of(schema: object) -> list[Any]:
    """The schema is the caller's, and may have any shape."""
    types = []
    for option in [schema, *_children(schema, "anyOf"), *_children(schema, "oneOf")]:
        types += _children(option, "type")
        if any(isinstance(value, str) for value in _children(option, "enum")):
            types.append("string")
    return types


def _child(schema: object, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _children(schema: object, key: str) -> list[Any]:
    value = _child(schema, key)
    return value if isinstance(value, list) else [value]


def _mark_history(content: str, names: Collection[str], mark: Mark) -> str | None:
    heading = _HEADING.search(content)
    if not heading:
        return None
    pieces = []
    end = 0
    while heading:
        ending = _ENDING.search(content, heading.end())
        if not ending or heading[1] not in names:
            return None
        start = content.index(OPEN, heading.start())
        inside = content[start + len(OPEN) : ending.end() - len(CLOSE)]
        pieces += [content[end:start], mark(OPEN), inside, mark(CLOSE)]
        end = ending.end()
        heading = _NEXT_HEADING.match(content, end)
    if content[end:].strip():
        return None
    return "".join(pieces) + content[end:]


QWEN3_CODER = replace(
    QWEN,
    name="qwen3-coder",
    signature=f"{OPEN}\n{FUNCTION}{PROBE_TOOL}",
    parsers={FUNCTION: _parse},
    closers=(FUNCTION_END, CLOSE),
    mark_history=_mark_history,
)
FORMATS = [QWEN3_CODER]
