"""Granite 3: `<|tool_call|>` and a JSON list of calls. Granite 4 writes Qwen's format."""

from midspan.services.scheduler.text.formats.call_layout import OBJECT_HEADING, CallLayout
from midspan.services.scheduler.text.formats.tool_format import ToolFormat

TOOL_CALL = "<|tool_call|>"

GRANITE = ToolFormat(
    name="granite",
    signature=TOOL_CALL,
    layout=CallLayout(first=f"{TOOL_CALL}[", heading=OBJECT_HEADING, ending="}", between=", ", last="]"),
    markers=(TOOL_CALL,),
    wrappers=(TOOL_CALL,),
)
FORMATS = [GRANITE]
