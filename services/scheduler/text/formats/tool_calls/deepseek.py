"""DeepSeek. V3.1 writes the name, a separator and the arguments.

V3 and R1 write "function" before the separator, the name after it, and the arguments in a fenced block.
"""

from dataclasses import replace

from midspan.services.scheduler.text.formats.call_layout import NAME, CallLayout
from midspan.services.scheduler.text.formats.tool_format import PROBE_TOOL, ToolFormat
from midspan.services.scheduler.text.scanning.call_reader import CallReader
from midspan.services.scheduler.text.scanning.scanner import Parser


def _marker(words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    joined = words.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")
    return f"<{bar}{joined}{bar}>"


CALLS_BEGIN = _marker("tool calls begin")
CALLS_END = _marker("tool calls end")
CALL_BEGIN = _marker("tool call begin")
CALL_END = _marker("tool call end")
SEPARATOR = _marker("tool sep")


def _parse(reader: CallReader) -> Parser[bool]:
    name = yield from reader.take_name()
    if not (yield from reader.take(SEPARATOR)):
        return False
    if name == "function":
        # With no second name, this is V3.1's call to a tool that is named "function".
        second_name = yield from reader.take_name()
        name = second_name or name
    yield from reader.take_whitespace()
    fence = yield from reader.take("```json", "```")
    is_call = yield from reader.read_arguments_of(name)
    if is_call and fence:
        yield from reader.take_whitespace()
        yield from reader.take("```", "``", "`")
    return is_call


DEEPSEEK_V31 = ToolFormat(
    name="deepseek-v3.1",
    signature=PROBE_TOOL + SEPARATOR,
    layout=CallLayout(first=CALLS_BEGIN, heading=CALL_BEGIN + NAME + SEPARATOR, ending=CALL_END, last=CALLS_END),
    markers=(CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR),
    wrappers=(CALLS_BEGIN,),
    parsers={CALL_BEGIN: _parse},
    closers=(CALL_END, CALLS_END),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    name="deepseek-v3",
    signature=SEPARATOR + PROBE_TOOL,
    layout=CallLayout(
        first=CALLS_BEGIN,
        heading=f"{CALL_BEGIN}function{SEPARATOR}{NAME}\n```json\n",
        ending=f"\n```{CALL_END}",
        between="\n",
        last=CALLS_END,
    ),
)
FORMATS = [DEEPSEEK_V3, DEEPSEEK_V31]
