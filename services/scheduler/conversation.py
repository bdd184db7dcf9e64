"""Messages and tools as a chat template takes them. What it has no place for is put into words."""

import contextlib
import hashlib
import json
import re
from itertools import groupby

import msgspec

from midspan.services.scheduler.call_form import PLAIN, CallForm, Habits, Objects
from midspan.shared.jobs import Message, Tool

TOOLS_PROMPT = """You can call the functions that these JSON schemas describe:
<tools>
{tools}
</tools>

To call one, answer in exactly this form{repeat}:
{example}
{results}If no function helps, answer in words."""
RESULTS_PROMPT = "A call's result comes back within <tool_response></tool_response>. "


def conversation(
    messages: list[Message], tools: list[Tool] | None, knows_tools: bool, habits: Habits
) -> tuple[Objects, Objects | None]:
    chat: Objects = msgspec.to_builtins(messages)
    offered: Objects | None = msgspec.to_builtins(tools) or None
    for turn in chat:
        turn["content"] = None if habits.null_content and turn.get("tool_calls") else turn["content"] or ""
        for call in turn.get("tool_calls", ()):
            call["function"]["arguments"] = _arguments(call["function"]["arguments"], habits.string_arguments)
            if habits.short_ids:
                call["id"] = _short(call["id"])
        if habits.short_ids and "tool_call_id" in turn:
            turn["tool_call_id"] = _short(turn["tool_call_id"])
    if habits.one_call_a_turn:
        chat = _one_by_one(chat)
    if knows_tools:
        return chat, offered
    if not habits.writes_calls:
        chat = _in_words(chat)
    if offered:
        own = f"{chat.pop(0)['content']}\n\n" if chat[0]["role"] == "system" else ""
        described = _described(offered, habits.form, "" if habits.writes_calls else RESULTS_PROMPT)
        chat.insert(0, {"role": "system", "content": own + described})
    return chat, None


def _arguments(given: object, as_string: bool) -> object:
    """OpenAI's clients send a string and Anthropic's an object, whichever the template takes."""
    if not isinstance(given, str):
        return _json(given) if as_string else given
    # Python's own parser would let in half of a surrogate pair, which no tokenizer takes.
    with contextlib.suppress(msgspec.DecodeError):
        return given or "{}" if as_string else msgspec.json.decode(given or "{}")
    return given


def _short(id: str) -> str:
    """Mistral's templates take nine letters and digits. A hash keeps a call with its result, and the prefix cached."""
    return id if re.fullmatch("[A-Za-z0-9]{9}", id) else hashlib.sha256(id.encode()).hexdigest()[:9]


def _one_by_one(chat: Objects) -> Objects:
    """Parallel calls as a turn each, before its result."""
    turns: Objects = []
    waiting: dict[str, Objects] = {}
    for turn in chat:
        if turn["role"] == "tool":
            turns += waiting.pop(turn.get("tool_call_id", ""), [])
        else:
            turns += [one for unanswered in waiting.values() for one in unanswered]
            waiting = {}
        if len(calls := turn.get("tool_calls", ())) < 2:
            turns.append(turn)
            continue
        for call in calls:
            waiting.setdefault(call["id"], []).append(turn | {"tool_calls": [call]})
            turn = {"role": turn["role"], "content": turn["content"] and ""}
    return turns + [one for unanswered in waiting.values() for one in unanswered]


def _in_words(chat: Objects) -> Objects:
    worded: Objects = []
    for are_results, turns in groupby(chat, lambda turn: turn["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>{turn['content']}</tool_response>" for turn in turns)
            worded.append({"role": "user", "content": "\n".join(results)})
            continue
        for turn in turns:
            functions = [call["function"] for call in turn.pop("tool_calls", ())]
            calls = [PLAIN.call(function["name"], _json(function["arguments"])) for function in functions]
            worded.append(turn | {"content": "\n".join(filter(None, [turn["content"], *calls]))})
    return worded


def _described(tools: Objects, form: CallForm, results: str) -> str:
    example = form.first + form.call("the function's name", """{"an argument's name": "its value"}""") + form.last
    repeat = "" if form.first else ", once for each call"
    return TOOLS_PROMPT.format(tools="\n".join(map(_json, tools)), repeat=repeat, example=example, results=results)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
