"""Finds the fewest rewrites with which a template takes a conversation and leaves nothing out.

Templates drop text without a word: a second system message, a name, the text beside a call. So a *tracer* goes through
the template too. It has the conversation's shape, with a numbered word in place of each part, and each must come out.
"""

import re
from collections.abc import Callable, Collection

from midspan.services.scheduler.text.control_tokens import unmarked
from midspan.services.scheduler.text.conversation import (
    REWRITES,
    Arguments,
    Conversation,
    Rewrite,
    Style,
    for_template,
    speakers,
)
from midspan.services.scheduler.text.options import invalid
from midspan.shared.protocol.errors import MidspanError

ROLES = "system", "user", "assistant", "tool"
_WORD = re.compile(r"tracer(\d+)x", re.IGNORECASE)


class _Tracer:
    def __init__(self, given: Conversation, paths: list[str], known_roles: Collection[str]) -> None:
        self._paths: list[str] = []
        chat = [dict(turn) for turn in given.chat]
        for index in speakers(given.chat):
            chat[index]["name"] = self._word(f"{paths[index]}.name")
        for turn, path in zip(chat, paths, strict=True):
            if turn["role"] not in known_roles:
                turn["role"] = self._word(f"{path}.role")
            if turn["content"]:
                turn["content"] = self._word(f"{path}.content")
            if "tool_calls" in turn:
                turn["tool_calls"] = [self._call(call, f"{path}.tool_calls") for call in turn["tool_calls"]]
        tools = []
        for index, tool in enumerate(given.tools or ()):
            parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "Anything"}}}
            function = {"name": self._word(f"tools[{index}]"), "description": "Tries", "parameters": parameters}
            tools.append(tool | {"function": function})
        self.conversation = Conversation(chat, tools or None)

    def _word(self, path: str) -> str:
        self._paths.append(path)
        return f"tracer{len(self._paths) - 1}x"

    def _call(self, call: dict[str, dict[str, Arguments]], path: str) -> object:
        word = self._word(path)
        is_object = isinstance(call["function"]["arguments"].value, dict)
        arguments = Arguments.of({"key": word}) if is_object else Arguments(word, word)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def missing(self, text: str) -> str | None:
        """The path of the first part that is not in the text."""
        found = set(map(int, _WORD.findall(text)))
        return next((path for number, path in enumerate(self._paths) if number not in found), None)


def fitted(
    given: Conversation,
    paths: list[str],
    known_roles: Collection[str],
    needed: set[Rewrite],
    style: Style,
    render: Callable[[Conversation], str],
) -> str:
    """The prompt. `paths` say where each turn is in the request, and the `needed` rewrites are always made."""
    tracer = _Tracer(given, paths, known_roles)

    def attempt(rewrites: set[Rewrite]) -> str | MidspanError:
        try:
            if path := tracer.missing(render(for_template(tracer.conversation, rewrites, style))):
                return invalid(f"the model's chat template has no place for this - at `$.{path}`")
            return render(for_template(given, rewrites, style))
        except Exception as error:  # A template can raise whatever Python can.
            return invalid(f"the chat template refused these messages: {unmarked(str(error))}"[:500])

    as_given = attempt(needed)
    if isinstance(as_given, str):
        return as_given

    # Make every rewrite, and then undo each that the template can do without, the most drastic first.
    kept = set(REWRITES)
    best = attempt(kept)
    shape = for_template(given, kept, style)
    for rewrite in sorted(REWRITES, key=REWRITES.__getitem__, reverse=True):
        if rewrite in needed:
            continue
        fewer = kept - {rewrite}
        other_shape = for_template(given, fewer, style)
        if other_shape == shape:
            kept = fewer
        elif isinstance(text := attempt(fewer), str):
            kept = fewer
            best = text
            shape = other_shape
    if isinstance(best, MidspanError):
        raise best
    return best
