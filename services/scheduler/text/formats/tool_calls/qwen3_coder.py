"""Qwen3-Coder: `<tool_call><function=weather><parameter=city>Bern</parameter></function></tool_call>`.

Qwen3.5 writes the same. A forced call is in Qwen's JSON, which a grammar can hold to a schema. The parser also reads
Llama's `<function=weather>{...}</function>`.
"""

import re
from collections.abc import Collection
from dataclasses import replace

from midspan.services.scheduler.text.formats.bare_arguments import read_bare_call
from midspan.services.scheduler.text.formats.call_layout import Mark
from midspan.services.scheduler.text.formats.tool_calls.hermes import CLOSE, OPEN, QWEN
from midspan.services.scheduler.text.formats.tool_format import PROBE_TOOL
from midspan.services.scheduler.text.scanning.call_reader import CallReader
from midspan.services.scheduler.text.scanning.scanner import Parser

FUNCTION = "<function="
FUNCTION_END = "</function>"
PARAMETER = "<parameter="
PARAMETER_END = "</parameter>"

_HEADING = re.compile(rf"{OPEN}\s*{FUNCTION}([^<>\n]+)>")
_NEXT_HEADING = re.compile(rf"\s*{_HEADING.pattern}")
_ENDING = re.compile(rf"{FUNCTION_END}\s*{CLOSE}")


def _parse(reader: CallReader) -> Parser[bool]:
    name = yield from reader.take_name()
    if not (yield from reader.take(">")):
        return False
    return (yield from read_bare_call(reader, name, PARAMETER, _take_argument, (FUNCTION_END, CLOSE)))


def _take_argument(reader: CallReader) -> Parser[tuple[str, str] | None]:
    key = yield from reader.take_name()
    yield from reader.take(">")
    # The model sometimes leaves out the closing tag.
    text = yield from reader.take_until(PARAMETER_END, f"\n{PARAMETER}", f"\n{FUNCTION_END}")
    if text is None:
        return None
    text = text.removeprefix("\n")
    if (yield from reader.take(PARAMETER_END)):
        text = text.removesuffix("\n")
    return key, text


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
