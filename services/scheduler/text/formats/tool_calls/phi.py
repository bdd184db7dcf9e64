"""Phi-4-mini: a JSON list of calls between `<|tool_call|>` and `<|/tool_call|>`."""

import json
from dataclasses import replace

from midspan.services.scheduler.text.formats.tool_calls.granite import GRANITE, TOOL_CALL
from midspan.services.scheduler.text.formats.tool_format import Objects

CLOSE = "<|/tool_call|>"
TOOLS_END = "<|/tool|>"


def _attach_tools(chat: Objects, tools: Objects) -> Objects:
    """The template takes the tools as a string of JSON in the system message."""
    if chat[0]["role"] != "system":
        chat = [{"role": "system", "content": "You are an assistant that can call these tools."}, *chat]
    functions = [tool["function"] for tool in tools]
    return [chat[0] | {"tools": json.dumps(functions, ensure_ascii=False)}, *chat[1:]]


PHI = replace(
    GRANITE,
    name="phi",
    signature=TOOLS_END,
    layout=GRANITE.layout._replace(last="]" + CLOSE),
    markers=(TOOL_CALL, CLOSE, TOOLS_END),
    closers=(CLOSE,),
    attach_tools=_attach_tools,
)
FORMATS = [PHI]
