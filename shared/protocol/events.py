"""What an answer is made of, in the order in which the model wrote it, and how a `Choice` carries that."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from midspan.shared.protocol.jobs import Choice, ParsedFunction, ParsedToolCall


@dataclass(slots=True)
class Event:
    text: str


class Reasoning(Event):
    """More of the model's reasoning."""


class Text(Event):
    """More of the answer, outside any tool call."""


class Verbatim(Event):
    """More of the answer as it was written, with its calls and their markers. It comes only where tools are offered."""


@dataclass(slots=True)
class ToolCall(Event):
    """The start of a call, which has its `name`, or more of one. `text` is a piece of the arguments' JSON."""

    index: int
    name: str | None = None


def write_events(choice: Choice, events: Iterable[Event], has_tools: bool) -> None:
    """Fills in the text fields of a choice."""
    reasoning = []
    verbatim = []
    answer = []
    for event in events:
        if isinstance(event, Reasoning):
            reasoning.append(event.text)
        elif isinstance(event, Verbatim):
            verbatim.append(event.text)
        else:
            answer.append(event)
    choice.reasoning_content = "".join(reasoning) or None
    content = "".join([event.text for event in answer if isinstance(event, Text)])
    if has_tools:
        choice.text = "".join(verbatim)
        choice.content = content
        choice.tool_calls = list(_parsed_calls(answer)) or None
    else:
        choice.text = content


def _parsed_calls(answer: list[Event]) -> Iterator[ParsedToolCall]:
    offset = 0
    for _, run in groupby(answer, lambda event: event.index if isinstance(event, ToolCall) else None):
        events = list(run)
        first = events[0]
        text = "".join(event.text for event in events)
        if isinstance(first, ToolCall):
            yield ParsedToolCall(
                index=first.index,
                id=f"call_{uuid.uuid4().hex[:24]}" if first.name else None,
                type="function",
                function=ParsedFunction(name=first.name, arguments=text),
                content_offset=offset,
            )
        else:
            offset += len(text)


def read_events(choice: Choice) -> Iterator[Reasoning | Text | ParsedToolCall]:
    """What a whole choice or a delta holds, in order. A call comes as it is carried, with its id."""
    if choice.reasoning_content:
        yield Reasoning(choice.reasoning_content)
    content = choice.text if choice.content is None else choice.content
    start = 0
    for call in choice.tool_calls or ():
        if start < call.content_offset:
            yield Text(content[start : call.content_offset])
            start = call.content_offset
        yield call
    if start < len(content):
        yield Text(content[start:])
