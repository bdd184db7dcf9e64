"""How each family writes tool calls, and what its chat template needs to be given. Both are learnt by trying it."""

import json
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from midspan.shared.protocol import markers

Objects: TypeAlias = list[dict[str, Any]]
NAME, QUOTED_NAME = "\0", "\1"


class CallForm(NamedTuple):
    """`first`, then each call as `heading`, its arguments and `ending`, with `between` between them, then `last`."""

    heading: str
    ending: str = ""
    first: str = ""
    between: str = ""
    last: str = ""

    def heading_for(self, name: str) -> str:
        return self.heading.translate({ord(NAME): name, ord(QUOTED_NAME): json.dumps(name, ensure_ascii=False)})

    def call(self, name: str, arguments: str) -> str:
        return self.heading_for(name) + arguments + self.ending

    def calls(self, calls: Iterable[tuple[str, str]]) -> str:
        return self.first + self.between.join(self.call(name, arguments) for name, arguments in calls) + self.last

    def changed(self, change: Callable[[str], str]) -> "CallForm":
        return CallForm(*map(change, self))


_OBJECT = f'{{"name": {QUOTED_NAME}, "arguments": '
_DEEPSEEK = {"first": markers.CALLS_BEGIN, "last": markers.CALLS_END}
PLAIN = CallForm(markers.TOOL_CALL + _OBJECT, "}" + markers.TOOL_CALL_END, between="\n")
QWEN = CallForm(f"{markers.TOOL_CALL}\n{_OBJECT}", f"}}\n{markers.TOOL_CALL_END}", between="\n")
LLAMA = CallForm(f'{{"name": {QUOTED_NAME}, "parameters": ', "}", markers.PYTHON_TAG, "; ")
MISTRAL_LIST = CallForm(_OBJECT, "}", f"{markers.TOOL_CALLS}[", ", ", "]")
MISTRAL = CallForm(markers.TOOL_CALLS + NAME + markers.ARGS)
DEEPSEEK_V3 = CallForm(
    f"{markers.CALL_BEGIN}function{markers.SEPARATOR}{NAME}\n```json\n",
    f"\n```{markers.CALL_END}",
    between="\n",
    **_DEEPSEEK,
)
DEEPSEEK_V31 = CallForm(markers.CALL_BEGIN + NAME + markers.SEPARATOR, markers.CALL_END, **_DEEPSEEK)

_TOOL, _KEY, _VALUE = "trial_tool", "trial_key", "trial_value"
_SIGNS = {
    markers.TOOL_CALLS + _TOOL: MISTRAL,
    markers.TOOL_CALLS: MISTRAL_LIST,
    markers.SEPARATOR + _TOOL: DEEPSEEK_V3,
    _TOOL + markers.SEPARATOR: DEEPSEEK_V31,
    f"{markers.TOOL_CALL}\n": QWEN,
    f'"{_TOOL}", "parameters": {{"{_KEY}"': LLAMA,
}


class TemplateCapabilities(NamedTuple):
    form: CallForm = PLAIN
    writes_calls: bool = False
    """Whether it has a place for a message's `tool_calls`."""
    string_arguments: bool = False
    null_content: bool = False
    """Whether it writes calls only for a message whose content is null."""
    one_call_a_turn: bool = False

    @property
    def short_ids(self) -> bool:
        return self.form in (MISTRAL, MISTRAL_LIST)


def habits_of(render: Callable[[Objects, Objects], str]) -> TemplateCapabilities:
    """`render` gives "" for what the template refuses."""
    for null_content, string_arguments in product((False, True), repeat=2):
        text = render(*trial_call(null_content, string_arguments, calls=1))
        # The wrong kind of arguments fails, or comes out as Python's repr, or with its quotes escaped.
        if _VALUE in text and f"'{_VALUE}'" not in text and f'\\"{_VALUE}' not in text:
            form = next((form for sign, form in _SIGNS.items() if sign in text), PLAIN)
            alone = render(*trial_call(null_content, string_arguments, calls=2)).count(_VALUE) < 2
            return TemplateCapabilities(form, True, string_arguments, null_content, alone)
    return TemplateCapabilities()


def trial_call(null_content: bool, string_arguments: bool, calls: int) -> tuple[Objects, Objects]:
    """A chat with calls and their results, and its tools."""
    arguments, ids = {_KEY: _VALUE}, [f"trial000{number}" for number in range(calls)]
    function = {"name": _TOOL, "arguments": json.dumps(arguments) if string_arguments else arguments}
    made = [{"id": id, "type": "function", "function": function} for id in ids]
    chat: Objects = [
        {"role": "user", "content": "Try it."},
        {"role": "assistant", "content": None if null_content else "", "tool_calls": made},
        *({"role": "tool", "content": "Done.", "tool_call_id": id} for id in ids),
    ]
    schema = {"type": "object", "properties": {_KEY: {"type": "string", "description": "Anything"}}}
    tool = {"type": "function", "function": {"name": _TOOL, "description": "Tries", "parameters": schema}}
    return chat, [tool]
