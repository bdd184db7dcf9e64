"""gpt-oss: `<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{...}`, and `<|call|>` to end.

A call is one of the messages that `reasoning/harmony.py` describes. It gets here with its header, from the channel on.
"""

import re

from midspan.services.scheduler.text.formats.call_layout import NAME, CallLayout
from midspan.services.scheduler.text.formats.reasoning.harmony import CHANNEL, CONSTRAIN, MESSAGE, RECIPIENT
from midspan.services.scheduler.text.formats.tool_format import PROBE_TOOL, Objects, ToolFormat, text_before_calls
from midspan.services.scheduler.text.scanning.call_reader import CallReader
from midspan.services.scheduler.text.scanning.scanner import Parser

NAMESPACE = "functions."

_WORDS = re.compile(r"[^<\n]*")


def _parse(reader: CallReader) -> Parser[bool]:
    header = yield from reader.take_run(_WORDS)
    # The model sometimes writes the channel a second time, where the content's type belongs.
    while (yield from reader.take(CONSTRAIN, CHANNEL)):
        yield from reader.take_run(_WORDS)
    recipient = RECIPIENT.search(header)
    if not recipient or not (yield from reader.take(MESSAGE)):
        return False
    return (yield from reader.read_arguments_of(recipient[1].removeprefix(NAMESPACE)))


def _reshape(chat: Objects) -> Objects:
    """The template calls reasoning `thinking`, and would take the text beside a call for more of it."""
    return [
        turn | {"thinking": turn["reasoning_content"]} if turn.get("reasoning_content") else turn
        for turn in text_before_calls(chat)
    ]


HARMONY = ToolFormat(
    name="harmony",
    signature=f"to={NAMESPACE}{PROBE_TOOL}{CHANNEL}",
    layout=CallLayout(heading=f"{CHANNEL}commentary to={NAMESPACE}{NAME} {CONSTRAIN}json{MESSAGE}", parallel=False),
    markers=(CHANNEL, CONSTRAIN, MESSAGE),
    parsers={CHANNEL: _parse},
    end_tokens=("<|call|>", "<|return|>"),
    reshape=_reshape,
    parses_history=True,
)
FORMATS = [HARMONY]
