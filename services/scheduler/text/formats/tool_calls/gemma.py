"""Gemma 4: `<|tool_call>call:weather{city:<|"|>Bern<|"|>,days:[1,2]}<tool_call|>`.

The arguments are JSON but for bare keys, and strings that stand unescaped between two tokens. The parser also reads
plain JSON, which is what a forced call has.
"""

import re

from midspan.services.scheduler.text.formats.bare_arguments import as_json
from midspan.services.scheduler.text.formats.call_layout import NAME, CallLayout
from midspan.services.scheduler.text.formats.tool_format import PROBE_TOOL, ToolFormat, text_before_calls
from midspan.services.scheduler.text.scanning.call_reader import CallReader, strict_json
from midspan.services.scheduler.text.scanning.scanner import Parser

OPEN = "<|tool_call>"
CLOSE = "<tool_call|>"
QUOTE = '<|"|>'
CALL = "call:"

_WORD = re.compile(r'[^{}\[\],:"<]*')
_PUNCTUATION = {"{": "{", "}": "}", "[": "[", "]": "]", ",": ", ", ":": ": "}
_DEPTH_CHANGES = {"{": 1, "}": -1}


def _parse(reader: CallReader) -> Parser[bool]:
    if not (yield from reader.take(CALL)):
        return False
    name = yield from reader.take_name()
    if not (yield from reader.take("{")) or not reader.begin_call(name):
        return False
    depth = 1
    while depth:
        piece = yield from _take_as_json(reader)
        if not piece:
            break
        reader.emit_arguments(piece)
        depth += _DEPTH_CHANGES.get(piece, 0)
    return True


def _take_as_json(reader: CallReader) -> Parser[str]:
    """The next key, value or punctuation mark. Gives "" at the end of the text, or where a tag cuts in."""
    word = (yield from reader.take_run(_WORD)).strip()
    if word:
        is_key = yield from reader.peek(":")
        return strict_json(word) if is_key else as_json(word)
    symbol = yield from reader.take(QUOTE, '"', *_PUNCTUATION)
    if symbol == QUOTE:
        text = yield from reader.take_through(QUOTE)
        return "" if text is None else strict_json(text)
    if symbol == '"':
        return symbol + (yield from reader.take_rest_of_string())
    return _PUNCTUATION.get(symbol, "")


GEMMA = ToolFormat(
    name="gemma",
    signature=OPEN + CALL + PROBE_TOOL,
    layout=CallLayout(heading=OPEN + CALL + NAME, ending=CLOSE),
    markers=(OPEN, CLOSE, QUOTE),
    parsers={OPEN: _parse},
    closers=(CLOSE,),
    end_tokens=("<|tool_response>",),
    # The template writes the text beside a call after the results, and then ends the turn that should go on.
    reshape=text_before_calls,
    parses_history=True,
)
FORMATS = [GEMMA]
