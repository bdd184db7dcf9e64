"""What a chat template does with tool calls, and what it needs to be given. Both are learnt by rendering a probe."""

import json
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from midspan.services.scheduler.text.formats.registry import DEFAULT_TOOL_FORMAT, tool_format_of
from midspan.services.scheduler.text.formats.tool_format import PROBE_KEY, PROBE_TOOL, Objects, ToolFormat

_PROBE_VALUE = "probe_value"


class TemplateCapabilities(NamedTuple):
    tool_format: ToolFormat = DEFAULT_TOOL_FORMAT
    writes_calls: bool = False
    """Whether it has a place for a message's `tool_calls`."""
    string_arguments: bool = False
    """Whether it takes a call's arguments as a string of JSON, and not as an object."""
    null_content: bool = False
    """Whether it writes calls only for a message whose content is null."""
    one_call_a_turn: bool = False


def probe_capabilities(render: Callable[[Objects, Objects], str], source: str) -> TemplateCapabilities:
    """`render` takes messages and tools, and gives "" for what the template refuses."""
    for null_content, string_arguments in product((False, True), repeat=2):
        text = render(*probe_chat(null_content, string_arguments, calls=1))
        # The wrong kind of arguments fails, or comes out as Python's repr, or with its quotes escaped.
        is_mangled = f"'{_PROBE_VALUE}'" in text or f'\\"{_PROBE_VALUE}' in text
        if _PROBE_VALUE in text and not is_mangled:
            two_calls = render(*probe_chat(null_content, string_arguments, calls=2))
            return TemplateCapabilities(
                tool_format=tool_format_of(text),
                writes_calls=True,
                string_arguments=string_arguments,
                null_content=null_content,
                one_call_a_turn=two_calls.count(_PROBE_VALUE) < 2,
            )
    # It writes no calls, but may still tell the model how to.
    chat, tools = probe_chat(null_content=False, string_arguments=False, calls=1)
    return TemplateCapabilities(tool_format_of(render(chat[:1], tools) + source))


def probe_chat(null_content: bool, string_arguments: bool, calls: int) -> tuple[Objects, Objects]:
    """A chat with calls and their results, and its tools."""
    arguments = {PROBE_KEY: _PROBE_VALUE}
    ids = [f"probe000{number}" for number in range(calls)]
    function = {"name": PROBE_TOOL, "arguments": json.dumps(arguments) if string_arguments else arguments}
    tool_calls = [{"id": id, "type": "function", "function": function} for id in ids]
    chat: Objects = [
        {"role": "user", "content": "Try it."},
        {"role": "assistant", "content": None if null_content else "", "tool_calls": tool_calls},
        *({"role": "tool", "content": "Done.", "tool_call_id": id} for id in ids),
    ]
    schema = {"type": "object", "properties": {PROBE_KEY: {"type": "string", "description": "Anything"}}}
    tool = {"type": "function", "function": {"name": PROBE_TOOL, "description": "Tries", "parameters": schema}}
    return chat, [tool]
