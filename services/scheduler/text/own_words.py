"""An assistant's turn that comes back as the model wrote it, with its thinking or its calls still in the text.

Their markers are control tokens again, just as if they had come in `reasoning_content` or `tool_calls`. That holds only
for thinking that opens the turn, and for whole calls to offered tools that end it. Any other marker stays text.
"""

import json
import re
from collections.abc import Callable, Collection

from midspan.services.scheduler.text.call_form import NAME, QUOTED_NAME, CallForm
from midspan.services.scheduler.text.thinking import Tags
from midspan.shared.protocol.markers import TOOL_CALL, TOOL_CALL_END

_CODER_HEADING = re.compile(rf"{TOOL_CALL}\s*<function=([^<>\n]+)>")
_CODER_ENDING = re.compile(rf"</function>\s*{TOOL_CALL_END}")
_SPACE = re.compile(r"\s*")


def with_thinking(content: str, tags: Tags, marked: Callable[[str], str], is_continued: bool) -> str:
    before, opening, rest = content.partition(tags.open)
    thought, closing, answer = rest.partition(tags.close)
    if before.strip() or not opening or not (closing or is_continued):
        return content
    return before + marked(opening) + thought + marked(closing) + answer


def with_calls(content: str, form: CallForm, names: Collection[str], marked: Callable[[str], str]) -> str:
    return _json_calls(content, form, names, marked) or _coder_calls(content, names, marked) or content


def _json_calls(content: str, form: CallForm, names: Collection[str], marked: Callable[[str], str]) -> str | None:
    heading = re.escape(form.heading).replace(NAME, r"([^\s<\[]{1,256})").replace(QUOTED_NAME, r'"([^"]{1,256})"')
    found = re.compile(re.escape(form.first) + heading).search(content)
    if not found:
        return None
    following = re.compile(re.escape(form.between) + heading)
    before = content[: found.start()]
    calls = []
    end = 0
    while found:
        try:
            _, end = json.JSONDecoder().raw_decode(content, found.end())
        except (ValueError, RecursionError):
            return None
        if found[1] not in names or not content.startswith(form.ending, end):
            return None
        calls.append((found[1], content[found.end() : end]))
        end += len(form.ending)
        found = following.match(content, end)
    if content[end:].rstrip() != form.last:
        return None
    return before + form.changed(marked).calls(calls) + content[end + len(form.last) :]


def _coder_calls(content: str, names: Collection[str], marked: Callable[[str], str]) -> str | None:
    """Qwen3-Coder's."""
    pieces: list[str] = []
    end = 0
    heading = _CODER_HEADING.search(content)
    while heading:
        ending = _CODER_ENDING.search(content, heading.end())
        if not ending or heading[1] not in names:
            return None
        inside = content[heading.start() + len(TOOL_CALL) : ending.end() - len(TOOL_CALL_END)]
        pieces += content[end : heading.start()], marked(TOOL_CALL), inside, marked(TOOL_CALL_END)
        end = ending.end()
        space = _SPACE.match(content, end)
        heading = space and _CODER_HEADING.match(content, space.end())
    return None if content[end:].strip() else "".join(pieces) + content[end:]
