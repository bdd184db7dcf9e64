"""OpenAI's /v1/chat/completions: its messages and chunks."""

from collections.abc import Iterator
from typing import ClassVar

from midspan.services.gateway.dialect import Json
from midspan.services.gateway.lenient import refuse_unread
from midspan.services.gateway.openai.base import OpenAi, finish_reason
from midspan.services.gateway.openai.chat_request import ChatRequest
from midspan.shared.protocol.events import Reasoning, Text, read_events
from midspan.shared.protocol.jobs import Choice, Logprob, ParsedToolCall, decode_body


class Chat(OpenAi):
    request_type: ClassVar = ChatRequest

    def __init__(self, body: bytes) -> None:
        request = decode_body(body, self.request_type)
        super().__init__(request, "chatcmpl", "chat.completion", "chat.completion.chunk")
        self.jobs = [request.job()]
        refuse_unread(body, request, "messages")
        self._begun_choices: set[int] = set()
        self._choices_with_calls: set[int] = set()

    def spell(self, job: int, choice: Choice) -> list[Json]:
        if choice.tool_calls:
            self._choices_with_calls.add(choice.index)
        reason = finish_reason(choice)
        if choice.finish_reason == "stop" and choice.index in self._choices_with_calls:
            reason = "tool_calls"
        if self.stream:
            return self._chunks(choice, reason)
        return [
            {"index": choice.index, "message": _message(choice), "logprobs": _logprobs(choice), "finish_reason": reason}
        ]

    def _chunks(self, choice: Choice, reason: str | None) -> list[Json]:
        deltas: list[Json] = []
        if choice.index not in self._begun_choices:
            self._begun_choices.add(choice.index)
            deltas.append({"role": "assistant", "content": ""})
        content_deltas = list(_deltas(choice))
        deltas += content_deltas
        if reason or (not deltas and self.needs_chunk(choice)):
            deltas.append({})
        chunks: list[Json] = [
            {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None} for delta in deltas
        ]
        if chunks:
            chunks[-1]["finish_reason"] = reason
            # Logprobs go with the text where there is some, and the closing chunk comes after that.
            carrier = chunks[-2] if reason and content_deltas else chunks[-1]
            carrier["logprobs"] = _logprobs(choice)
        return chunks


def _message(choice: Choice) -> Json:
    content = choice.text if choice.content is None else choice.content
    message: Json = {"role": "assistant", "content": content, "refusal": None}
    if choice.tool_calls:
        message["content"] = content or None
        message["tool_calls"] = [_call(call, call.function.arguments) for call in choice.tool_calls]
    if choice.reasoning_content:
        message["reasoning_content"] = choice.reasoning_content
    return message


def _deltas(choice: Choice) -> Iterator[Json]:
    for event in read_events(choice):
        if isinstance(event, Reasoning):
            yield {"reasoning_content": event.text}
        elif isinstance(event, Text):
            yield {"content": event.text}
        else:
            # OpenAI opens a call with a chunk that has its name and no arguments.
            if event.id:
                yield {"tool_calls": [{"index": event.index, **_call(event, "")}]}
            yield {"tool_calls": [{"index": event.index, "function": {"arguments": event.function.arguments}}]}


def _call(call: ParsedToolCall, arguments: str) -> Json:
    return {"id": call.id, "type": call.type, "function": {"name": call.function.name, "arguments": arguments}}


def _logprobs(choice: Choice) -> Json | None:
    if not choice.logprobs:
        return None
    content = [_logprob(one) | {"top_logprobs": list(map(_logprob, one.top_logprobs))} for one in choice.logprobs]
    return {"content": content, "refusal": None}


def _logprob(entry: Logprob) -> Json:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": entry.bytes or list(entry.token.encode())}
