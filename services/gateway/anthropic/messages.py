"""Anthropic's /v1/messages: its answers, events and errors."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import msgspec

from midspan.services.gateway.anthropic.request import MessagesRequest
from midspan.services.gateway.dialect import HttpError, Json
from midspan.services.gateway.event_stream import sse_event
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.events import Reasoning, Text, read_events
from midspan.shared.protocol.jobs import Choice, ParsedToolCall, Reply, Usage
from midspan.shared.protocol.statuses import STATUSES

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
SIGNATURE = "unsigned"
"""Clients expect one on a thinking block, and send it back. Nothing here checks it."""


def _event(name: str, **fields: Any) -> bytes:
    return sse_event({"type": name, **fields}, name)


def _tool_use(call: ParsedToolCall, arguments: object) -> Json:
    id = "toolu_" + (call.id or "").removeprefix("call_")
    return {"type": "tool_use", "id": id, "name": call.function.name, "input": arguments}


def _whole_block(event: Reasoning | Text | ParsedToolCall) -> Json:
    if isinstance(event, Reasoning):
        return {"type": "thinking", "thinking": event.text, "signature": SIGNATURE}
    if isinstance(event, Text):
        return {"type": "text", "text": event.text}
    try:
        return _tool_use(event, msgspec.json.decode(event.function.arguments))
    except (msgspec.DecodeError, RecursionError):
        # A block's `input` is an object, so it has no place for arguments that are not JSON.
        return {"type": "text", "text": f"{event.function.name}({event.function.arguments})"}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }


def _ending(choice: Choice, uses_tools: bool) -> Json:
    if choice.finish_reason == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if choice.stop_reason:
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
    return {"stop_reason": "tool_use" if uses_tools else "end_turn", "stop_sequence": None}


def _wording(error: MidspanError) -> str:
    """Claude Code compacts its history, by as much as the numbers say, only after an error in Anthropic's own words."""
    if error.code != "prompt_too_long":
        return error.message
    overflow = error.overflow
    excess = f" {overflow.prompt_tokens} tokens > {overflow.max_prompt_tokens} maximum;" if overflow else ""
    return f"prompt is too long:{excess} {error.message}"


class Messages:
    request_type: ClassVar = MessagesRequest
    keep_alive = _event("ping")

    def __init__(self, body: bytes) -> None:
        request, job = MessagesRequest.read(body)
        self.model = request.model
        self.stream = bool(request.stream)
        self.jobs = [job]
        self._block_types: list[str] = []
        """Of the blocks that a stream has begun. The last is still open."""

    @staticmethod
    def refuse(error: MidspanError) -> HttpError:
        status = 529 if error.code == "overloaded" else STATUSES.get(error.code, 500)
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        body = {"type": "error", "error": {"type": kind, "message": _wording(error)}}
        return HttpError(status, body)

    def breaking_off(self, refusal: HttpError) -> bytes:
        return sse_event(refusal.body, "error")

    def _message(self, content: list[Json], usage: Usage) -> Json:
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        (choice,) = reply.choices
        assert reply.usage
        content = [_whole_block(event) for event in read_events(choice)]
        uses_tools = any(block["type"] == "tool_use" for block in content)
        return self._message(content, reply.usage) | _ending(choice, uses_tools)

    def events(self, job: int, delta: Reply) -> Iterator[bytes]:
        (choice,) = delta.choices
        if delta.prompt_token_ids:
            yield _event("message_start", message=self._message([], Usage(len(delta.prompt_token_ids), 0)))
        for event in read_events(choice):
            yield from self._spell(event)
        if delta.usage:
            yield from self._close_block()
            ending = _ending(choice, uses_tools="tool_use" in self._block_types)
            yield _event("message_delta", delta=ending, usage=_usage(delta.usage))

    def closing(self) -> Iterator[bytes]:
        yield _event("message_stop")

    def _spell(self, event: Reasoning | Text | ParsedToolCall) -> Iterator[bytes]:
        if isinstance(event, Reasoning):
            if self._open_type != "thinking":
                yield from self._open_block({"type": "thinking", "thinking": "", "signature": ""})
            yield self._block_delta({"type": "thinking_delta", "thinking": event.text})
        elif isinstance(event, Text):
            if self._open_type != "text":
                yield from self._open_block({"type": "text", "text": ""})
            yield self._block_delta({"type": "text_delta", "text": event.text})
        else:
            if event.id:
                yield from self._open_block(_tool_use(event, {}))
            yield self._block_delta({"type": "input_json_delta", "partial_json": event.function.arguments})

    @property
    def _open_type(self) -> str | None:
        return self._block_types[-1] if self._block_types else None

    def _block_delta(self, delta: Json) -> bytes:
        return _event("content_block_delta", index=len(self._block_types) - 1, delta=delta)

    def _open_block(self, block: Json) -> Iterator[bytes]:
        yield from self._close_block()
        yield _event("content_block_start", index=len(self._block_types), content_block=block)
        self._block_types.append(block["type"])

    def _close_block(self) -> Iterator[bytes]:
        if self._open_type == "thinking":
            yield self._block_delta({"type": "signature_delta", "signature": SIGNATURE})
        if self._block_types:
            yield _event("content_block_stop", index=len(self._block_types) - 1)
