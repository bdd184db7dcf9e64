"""Reads arguments that are bare text between tags, where only the tool's schema tells the number 1 from the string."""

import json
from collections.abc import Callable
from typing import Any, TypeAlias

from midspan.services.scheduler.text.scanning.call_reader import CallReader, strict_json
from midspan.services.scheduler.text.scanning.scanner import Parser

TakeArgument: TypeAlias = Callable[[CallReader], Parser[tuple[str, str] | None]]
"""Takes the key and the value that follow an argument's opener. Gives None if the answer ends within them."""

_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
"""Some templates write these as Python does, and so their models do too."""


def read_bare_call(
    reader: CallReader, name: str, opener: str, take_argument: TakeArgument, endings: tuple[str, ...]
) -> Parser[bool]:
    """Reads what follows the tool's name: arguments that each begin with `opener`, or else a JSON object.

    A bare argument goes out once it is whole, since only then is its type known.
    """
    if name not in reader.schemas:
        return False
    yield from reader.take_whitespace()
    if not (yield from reader.peek(opener, *endings)):
        return (yield from reader.read_arguments_of(name))
    reader.begin_call(name)
    properties = _child(reader.schemas[name], "properties")
    comma = ""
    while (yield from reader.take(opener)):
        argument = yield from take_argument(reader)
        if argument is None:
            return True
        key, text = argument
        reader.emit_arguments(f"{comma}{strict_json(key)}: {as_json(text, _child(properties, key))}")
        comma = ", "
        yield from reader.take_whitespace()
    reader.emit_arguments("}")
    return True


def as_json(text: str, schema: object = None) -> str:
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
