"""How many tokens a request may reason for, and the model's tags in the terms that let the edge hold it to that."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from midspan.services.scheduler.text.formats.reasoning_format import ChannelFormat, ReasoningFormat
from midspan.services.scheduler.text.tokens.control_tokens import ControlTokens
from midspan.services.scheduler.text.tokens.spelling import Spelling
from midspan.shared.protocol.jobs import Request
from midspan.shared.protocol.messages import ReasoningTags

MAX_LINE_BREAKS = 4
"""The longest run of them, in one token, that is recognised before an opening tag."""


class Effort(NamedTuple):
    tokens: float
    share: float
    """Of the tokens that the request may generate, so that the rest is left for the answer."""


EFFORTS = {
    "minimal": Effort(256, 0.1),
    "low": Effort(1024, 0.25),
    "medium": Effort(4096, 0.5),
    "high": Effort(16384, 0.75),
    "xhigh": Effort(32768, 0.8),
    "max": Effort(math.inf, 0.9),
}


def budget_of(request: Request, new_tokens: int) -> int | None:
    """Every API gives its effort as the template's variable. Another value of that is the template's own affair."""
    if request.thinking_token_budget is not None:
        return request.thinking_token_budget
    level = (request.chat_template_kwargs or {}).get("reasoning_effort")
    effort = EFFORTS.get(level) if isinstance(level, str) else None
    return int(min(effort.tokens, effort.share * new_tokens)) if effort else None


def reasoning_tags(format: ReasoningFormat, controls: ControlTokens, spelling: Spelling, size: int) -> ReasoningTags:
    """`size` is the vocabulary's."""

    def encode(text: str) -> list[int]:
        return controls.encode(controls.mark(text))

    opening = encode(format.open)
    # SentencePiece puts a space before a text's first token, so the closing is encoded behind a word.
    closing = encode(f"a{format.forced_close}")[len(encode("a")) :]
    line_breaks = [token for count in range(1, MAX_LINE_BREAKS + 1) for token in encode("\n" * count)]
    tokens = [*opening, *closing, *line_breaks]
    spellings = dict(zip(tokens, spelling.texts(tokens), strict=True))
    if not format.markers:
        spellings |= _overlapping([format.open, format.close], spelling.texts(range(size)))
    if isinstance(format, ChannelFormat):
        return ReasoningTags(format.open, format.body_end, closing, spellings, format.close, (opening[0], opening[1]))
    return ReasoningTags(format.open, format.close, closing, spellings)


def _overlapping(tags: list[str], texts: list[str]) -> Iterator[tuple[int, str]]:
    """Tags of plain text share tokens with their neighbours, as in ".</", so any token that could touch one counts."""
    beginnings = tuple(tag[:length] for tag in tags for length in range(1, len(tag)))
    ends = tuple(tag[start:] for tag in tags for start in range(1, len(tag)))
    whole = re.compile("|".join(map(re.escape, tags)))
    for token, text in enumerate(texts):
        is_inside = any(text in tag for tag in tags)
        if text and (is_inside or text.endswith(beginnings) or text.startswith(ends) or whole.search(text)):
            yield token, text
