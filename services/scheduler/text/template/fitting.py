"""Finds the fewest fallbacks with which a template takes a conversation and leaves nothing out.

Templates drop text without a word: a second system message, a name, the text beside a call. So a *canary* goes through
the template too. It has the conversation's shape, with a numbered word in place of each part, and each must come out.
"""

import re
from collections.abc import Callable, Collection

from midspan.services.scheduler.text.template.conversation import (
    FALLBACKS,
    Arguments,
    Conversation,
    Fallback,
    Style,
    calls_beside_text,
    for_template,
    history_as_text,
    named_speakers,
)
from midspan.services.scheduler.text.tokens.control_tokens import unmarked
from midspan.shared.protocol.errors import MidspanError, invalid

_WORD = re.compile(r"canary(\d+)x", re.IGNORECASE)


class _Canary:
    def __init__(self, conversation: Conversation, paths: list[str], known_roles: Collection[str]) -> None:
        self._paths: list[str] = []
        chat = [dict(turn) for turn in conversation.chat]
        for index in named_speakers(conversation.chat):
            chat[index]["name"] = self._word(f"{paths[index]}.name")
        for turn, path in zip(chat, paths, strict=True):
            if turn["role"] not in known_roles:
                turn["role"] = self._word(f"{path}.role")
            if turn["content"]:
                turn["content"] = self._word(f"{path}.content")
            if "tool_calls" in turn:
                turn["tool_calls"] = [self._call(call, f"{path}.tool_calls") for call in turn["tool_calls"]]
        tools = []
        for index, tool in enumerate(conversation.tools or ()):
            parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "Anything"}}}
            function = {"name": self._word(f"tools[{index}]"), "description": "Tries", "parameters": parameters}
            tools.append(tool | {"function": function})
        self.conversation = Conversation(chat, tools or None)

    def _word(self, path: str) -> str:
        self._paths.append(path)
        return f"canary{len(self._paths) - 1}x"

    def _call(self, call: dict[str, dict[str, Arguments]], path: str) -> object:
        word = self._word(path)
        is_object = isinstance(call["function"]["arguments"].value, dict)
        arguments = Arguments.of({"key": word}) if is_object else Arguments(word, word)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def missing(self, text: str) -> str | None:
        """The path of the first part that is not in the text."""
        found = set(map(int, _WORD.findall(text)))
        return next((path for number, path in enumerate(self._paths) if number not in found), None)


def render_fitted(
    conversation: Conversation,
    paths: list[str],
    known_roles: Collection[str],
    required: set[Fallback],
    style: Style,
    render: Callable[[Conversation], str],
) -> str:
    """The prompt. `paths` say where each turn is in the request, and the `required` fallbacks are always applied."""
    canary = _Canary(conversation, paths, known_roles)

    def attempt(fallbacks: set[Fallback]) -> str | MidspanError:
        try:
            path = canary.missing(render(for_template(canary.conversation, fallbacks, style)))
            if path:
                return invalid("the model's chat template has no place for this", path)
            return render(for_template(conversation, fallbacks, style))
        except Exception as error:  # A template can raise whatever Python can.
            return invalid(f"the chat template refused these messages: {unmarked(str(error))}"[:500])

    unchanged = attempt(required)
    if isinstance(unchanged, str):
        return unchanged

    # Apply every fallback, and then undo each that the template can do without, the most drastic first.
    kept = set(FALLBACKS)
    best = attempt(kept)
    shape = for_template(conversation, kept, style)
    for fallback in sorted(FALLBACKS, key=FALLBACKS.__getitem__, reverse=True):
        if fallback in required:
            continue
        fewer = kept - {fallback}
        other_shape = for_template(conversation, fewer, style)
        if other_shape == shape:
            kept = fewer
            continue
        text = attempt(fewer)
        if fallback is history_as_text and not isinstance(text, str):
            # Some templates refuse or drop a result whose call has become text.
            fewer -= {calls_beside_text}
            other_shape = for_template(conversation, fewer, style)
            text = attempt(fewer)
        if isinstance(text, str):
            kept = fewer
            best = text
            shape = other_shape
    if isinstance(best, MidspanError):
        raise best
    return best
