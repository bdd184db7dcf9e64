"""Hermes and Qwen: `<tool_call>{"name": "weather", "arguments": {...}}</tool_call>`."""

from dataclasses import replace

from midspan.services.scheduler.text.formats.call_layout import OBJECT_HEADING, CallLayout
from midspan.services.scheduler.text.formats.tool_format import ToolFormat

OPEN = "<tool_call>"
CLOSE = "</tool_call>"

HERMES = ToolFormat(
    name="hermes",
    signature=OPEN + "{",
    layout=CallLayout(heading=OPEN + OBJECT_HEADING, ending="}" + CLOSE, between="\n"),
    markers=(OPEN, CLOSE),
    wrappers=(OPEN,),
    closers=(CLOSE,),
)
# Qwen puts the object on a line of its own.
QWEN = replace(
    HERMES,
    name="qwen",
    signature=f"{OPEN}\n",
    layout=CallLayout(heading=f"{OPEN}\n{OBJECT_HEADING}", ending=f"}}\n{CLOSE}", between="\n"),
)
FORMATS = [QWEN, HERMES]
