"""gpt-oss answers in messages, each `<|start|>assistant<|channel|>NAME<|message|>...<|end|>`.

The channel `analysis` is reasoning, and `final` and `commentary` are for the user. A message with a recipient is a
call. The prompt has the first `<|start|>assistant`.
"""

import re

from midspan.services.scheduler.text.formats.reasoning_format import ChannelFormat
from midspan.shared.protocol.events import Reasoning, Text

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
RECIPIENT = re.compile(r"\bto=([^\s<]+)")

_CHANNEL_NAME = re.compile(r"\s*(\w*)(.*)", re.DOTALL)


def _read_header(header: str) -> Reasoning | Text:
    role, _, rest = header.partition(CHANNEL)
    parts = _CHANNEL_NAME.fullmatch(rest)
    assert parts
    channel, details = parts.groups()
    # The recipient may stand before the channel or after it. The parser of calls gets it after.
    if recipient := RECIPIENT.search(role):
        details = f" {recipient[0]}{details}"
    if RECIPIENT.search(details):
        return Text(CHANNEL + channel + details + MESSAGE)
    return Reasoning("") if channel == "analysis" else Text("")


HARMONY_CHANNELS = ChannelFormat(
    open=f"{CHANNEL}analysis{MESSAGE}",
    close=f"{END}{START}assistant",
    markers=(START, CHANNEL, CONSTRAIN, MESSAGE, END),
    signature=CHANNEL,
    answer_heading=f"{CHANNEL}final{MESSAGE}",
    header_starts=(START, CHANNEL),
    body_start=MESSAGE,
    body_end=END,
    read_header=_read_header,
)
FORMATS = [HARMONY_CHANNELS]
