"""Mistral: `[TOOL_CALLS]weather[ARGS]{...}`, or in older models `[TOOL_CALLS]` and a JSON list of calls."""

import hashlib
import re
from dataclasses import replace

from midspan.services.scheduler.text.formats.call_layout import NAME, OBJECT_HEADING, CallLayout
from midspan.services.scheduler.text.formats.tool_format import PROBE_TOOL, ToolFormat
from midspan.services.scheduler.text.scanning.call_reader import CallReader
from midspan.services.scheduler.text.scanning.scanner import Parser

TOOL_CALLS = "[TOOL_CALLS]"
CALL_ID = "[CALL_ID]"
ARGS = "[ARGS]"


def _parse(reader: CallReader) -> Parser[bool]:
    name = yield from reader.take_name()
    if (yield from reader.take(CALL_ID)):
        yield from reader.take_name()
    yield from reader.take(ARGS)
    return (yield from reader.read_arguments_of(name))


def _short_id(id: str) -> str:
    """The templates take nine letters and digits. A hash keeps a call with its result, and the prefix cached."""
    if re.fullmatch("[A-Za-z0-9]{9}", id):
        return id
    return hashlib.sha256(id.encode()).hexdigest()[:9]


MISTRAL = ToolFormat(
    name="mistral",
    signature=TOOL_CALLS + PROBE_TOOL,
    layout=CallLayout(heading=TOOL_CALLS + NAME + ARGS),
    markers=(TOOL_CALLS, CALL_ID, ARGS),
    wrappers=(TOOL_CALLS,),
    parsers={TOOL_CALLS: _parse},
    rewrite_call_id=_short_id,
)
MISTRAL_LIST = replace(
    MISTRAL,
    name="mistral-list",
    signature=TOOL_CALLS,
    layout=CallLayout(first=f"{TOOL_CALLS}[", heading=OBJECT_HEADING, ending="}", between=", ", last="]"),
)
FORMATS = [MISTRAL, MISTRAL_LIST]
