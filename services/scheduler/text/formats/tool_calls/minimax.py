"""MiniMax-M2: `<invoke name="weather"><parameter name="city">Bern</parameter></invoke>`, in `<minimax:tool_call>`.

A forced call has a JSON object within `<invoke>`, which a grammar can hold to a schema.
"""

from midspan.services.scheduler.text.formats.bare_arguments import read_bare_call
from midspan.services.scheduler.text.formats.call_layout import NAME, CallLayout
from midspan.services.scheduler.text.formats.tool_format import PROBE_TOOL, ToolFormat
from midspan.services.scheduler.text.scanning.call_reader import CallReader
from midspan.services.scheduler.text.scanning.scanner import Parser

OPEN = "<minimax:tool_call>"
CLOSE = "</minimax:tool_call>"
INVOKE = "<invoke name="
INVOKE_END = "</invoke>"
PARAMETER = "<parameter name="
PARAMETER_END = "</parameter>"

_QUOTES = "\"'"


def _parse(reader: CallReader) -> Parser[bool]:
    name = yield from reader.take_name()
    if not (yield from reader.take(">")):
        return False
    return (yield from read_bare_call(reader, name.strip(_QUOTES), PARAMETER, _take_argument, (INVOKE_END, CLOSE)))


def _take_argument(reader: CallReader) -> Parser[tuple[str, str] | None]:
    key = yield from reader.take_through(">")
    value = yield from reader.take_through(PARAMETER_END)
    if key is None or value is None:
        return None
    return key.strip().strip(_QUOTES), value


MINIMAX = ToolFormat(
    name="minimax",
    signature=f'{OPEN}\n{INVOKE}"{PROBE_TOOL}"',
    layout=CallLayout(first=f"{OPEN}\n", heading=f'{INVOKE}"{NAME}">\n', ending=f"\n{INVOKE_END}\n", last=CLOSE),
    markers=(OPEN, CLOSE),
    wrappers=(OPEN,),
    parsers={INVOKE: _parse},
    closers=(INVOKE_END, CLOSE),
    parses_history=True,
)
FORMATS = [MINIMAX]
