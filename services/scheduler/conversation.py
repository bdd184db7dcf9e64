"""Messages and tools as a chat template takes them. For a template that knows no tools, they are put into words."""

import contextlib
import json
from typing import Any, TypeAlias

import msgspec

from midspan.shared.jobs import Message, Tool

Objects: TypeAlias = list[dict[str, Any]]

TOOLS_PROMPT = """You can call the functions that these JSON schemas describe:
<tools>
{tools}
</tools>

To call one, answer in exactly this form, once for each call:
<tool_call>{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}</tool_call>
A call's result comes back within <tool_response></tool_response>. If no function helps, answer in words."""


def conversation(
    messages: list[Message], tools: list[Tool] | None, knows_tools: bool
) -> tuple[Objects, Objects | None]:
    chat: Objects = msgspec.to_builtins(messages)
    offered: Objects | None = msgspec.to_builtins(tools) or None
    for turn in chat:
        turn["content"] = turn["content"] or ""
        for function in (call["function"] for call in turn.get("tool_calls", ())):
            # OpenAI's clients send a string, and templates expect what it holds.
            with contextlib.suppress(TypeError, ValueError):
                function["arguments"] = json.loads(function["arguments"])
    return (chat, offered) if knows_tools else (_in_words(chat, offered), None)


def _in_words(chat: Objects, tools: Objects | None) -> Objects:
    worded: Objects = []
    for turn, before in zip(chat, [{}, *chat], strict=False):
        if turn["role"] != "tool":
            calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in turn.pop("tool_calls", ())]
            worded.append(turn | {"content": "\n".join(filter(None, [turn["content"], *calls]))})
        elif before.get("role") == "tool":
            worded[-1]["content"] += f"\n<tool_response>{turn['content']}</tool_response>"
        else:
            worded.append({"role": "user", "content": f"<tool_response>{turn['content']}</tool_response>"})
    if tools:
        own = f"{worded.pop(0)['content']}\n\n" if worded[0]["role"] == "system" else ""
        schemas = "\n".join(map(_json, tools))
        worded.insert(0, {"role": "system", "content": own + TOOLS_PROMPT.format(tools=schemas)})
    return worded


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
