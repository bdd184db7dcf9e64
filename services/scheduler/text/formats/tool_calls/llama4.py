"""Llama 4: `[weather(city="Bern"), now()]` or Llama 3's JSON, at the start or after `<|python_start|>`."""

import ast
import re
from typing import Any

from midspan.services.scheduler.text.formats.tool_calls.llama import LLAMA
from midspan.services.scheduler.text.formats.tool_format import PROBE_TOOL, ToolFormat
from midspan.services.scheduler.text.scanning.call_reader import CallReader, strict_json
from midspan.services.scheduler.text.scanning.scanner import Parser

PYTHON_START = "<|python_start|>"
PYTHON_END = "<|python_end|>"

_IDENTIFIER = re.compile(r"[\w.-]*")
_OUTSIDE_STRING = re.compile(r"""[^()\[\]{},"']*""")
_JSON_LITERALS = {"true": True, "false": False, "null": None}


def _parse_list(reader: CallReader) -> Parser[bool]:
    """The list's opening bracket has been taken."""
    while (yield from _parse_call(reader)):
        yield from reader.take_whitespace()
        comma = yield from reader.take(",")
        yield from reader.take_whitespace()
        if not comma or (yield from reader.peek("]")):
            return True
    return False


def _parse_call(reader: CallReader) -> Parser[bool]:
    """A call goes out once it is whole, since only one with literals for keyword arguments counts."""
    yield from reader.take_whitespace()
    name = yield from reader.take_run(_IDENTIFIER)
    if name not in reader.schemas or not (yield from reader.take("(")):
        return False
    sources = {}
    yield from reader.take_whitespace()
    while not (yield from reader.take(")")):
        key = yield from reader.take_run(_IDENTIFIER)
        yield from reader.take_whitespace()
        if not key or not (yield from reader.take("=")):
            return False
        sources[key] = yield from _take_expression(reader)
        yield from reader.take(",")
        yield from reader.take_whitespace()
    try:
        arguments = strict_json({key: _evaluate(source) for key, source in sources.items()})
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):  # Python's parser raises all of these.
        return False
    reader.begin_call(name)
    reader.emit_arguments(arguments.removeprefix("{"))
    return True


def _take_expression(reader: CallReader) -> Parser[str]:
    """Takes the text before the comma or the parenthesis that ends an argument."""
    parts = []
    depth = 0
    while True:
        parts.append((yield from reader.take_run(_OUTSIDE_STRING)))
        if depth <= 0 and (yield from reader.peek(",", ")")):
            break
        symbol = yield from reader.take_character()
        if not symbol:
            break
        parts.append(symbol)
        if symbol in "\"'":
            parts.append((yield from reader.take_rest_of_string(symbol)))
        elif symbol in "([{":
            depth += 1
        elif symbol in ")]}":
            depth -= 1
    return "".join(parts)


class _JsonLiterals(ast.NodeTransformer):
    """The model also writes `true`, `false` and `null`."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_LITERALS[node.id]) if node.id in _JSON_LITERALS else node


def _evaluate(source: str) -> Any:
    return ast.literal_eval(_JsonLiterals().visit(ast.parse(source.strip(), mode="eval")))


LLAMA4 = ToolFormat(
    name="llama4",
    signature=f'{PYTHON_END}{{"name": "{PROBE_TOOL}"',
    layout=LLAMA.layout._replace(first=PYTHON_START, between="\n", last=PYTHON_END),
    markers=(PYTHON_START, PYTHON_END),
    # The template writes earlier calls after an empty pair of tags.
    wrappers=(PYTHON_START, PYTHON_START + PYTHON_END),
    parsers={PYTHON_START: _parse_list},
    leading_parsers={"[": _parse_list},
    closers=(PYTHON_END,),
    end_tokens=("<|eom|>",),
    parses_history=True,
)
FORMATS = [LLAMA4]
