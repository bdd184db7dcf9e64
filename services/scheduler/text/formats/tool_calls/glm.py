"""GLM-4.5 and later: `<tool_call>weather<arg_key>city</arg_key><arg_value>Bern</arg_value></tool_call>`.

A forced call has a JSON object after the name, which a grammar can hold to a schema.
"""

from midspan.services.scheduler.text.formats.bare_arguments import read_bare_call
from midspan.services.scheduler.text.formats.call_layout import NAME, CallLayout
from midspan.services.scheduler.text.formats.tool_calls.hermes import CLOSE, OPEN
from midspan.services.scheduler.text.formats.tool_format import PROBE_TOOL, ToolFormat
from midspan.services.scheduler.text.scanning.call_reader import CallReader
from midspan.services.scheduler.text.scanning.scanner import Parser

KEY = "<arg_key>"
KEY_END = "</arg_key>"
VALUE = "<arg_value>"
VALUE_END = "</arg_value>"


def _parse(reader: CallReader) -> Parser[bool]:
    name = yield from reader.take_name()
    return (yield from read_bare_call(reader, name, KEY, _take_argument, endings=(CLOSE,)))


def _take_argument(reader: CallReader) -> Parser[tuple[str, str] | None]:
    key = yield from reader.take_through(KEY_END)
    yield from reader.take_whitespace()
    yield from reader.take(VALUE)
    value = yield from reader.take_through(VALUE_END)
    if key is None or value is None:
        return None
    return key.strip(), value


GLM = ToolFormat(
    name="glm",
    signature=OPEN + PROBE_TOOL,
    layout=CallLayout(heading=f"{OPEN}{NAME}\n", ending=f"\n{CLOSE}", between="\n"),
    markers=(OPEN, CLOSE, KEY, KEY_END, VALUE, VALUE_END),
    wrappers=(OPEN,),
    parsers={OPEN: _parse},
    closers=(CLOSE,),
    end_tokens=("<|observation|>",),
    parses_history=True,
)
FORMATS = [GLM]
