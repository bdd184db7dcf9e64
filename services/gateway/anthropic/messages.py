"""Anthropic's /v1/messages: its answers, events and errors."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import msgspec

from midspan.services.gateway.anthropic.request import MessagesRequest
from midspan.services.gateway.dialect import STATUSES, HttpError, Json, decode, event, refuse_unread
from midspan.services.gateway.strict_calls import StrictCalls
from midspan.services.gateway.tool_calls import Call, CallReader
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Choice, Reply, Usage

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    504: "timeout_error",
    529: "overloaded_error",
}
SIGNATURE = "unsigned"
"""Clients expect one on a thinking block, and send it back. Nothing here checks it."""


def _named(name: str, **fields: Any) -> bytes:
    return event({"type": name, **fields}, name)


def _tool_use(name: str | None, arguments: object) -> Json:
    return {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex[:24]}", "name": name, "input": arguments}


def _block(piece: str | Call) -> Json:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    try:
        return _tool_use(piece.name, msgspec.json.decode(piece.arguments))
    except (msgspec.DecodeError, RecursionError):
        return {"type": "text", "text": f"{piece.name}({piece.arguments})"}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }


def _ending(choice: Choice, uses_tools: bool) -> Json:
    if choice.finish_reason == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    reason = "stop_sequence" if choice.stop_reason else "tool_use" if uses_tools else "end_turn"
    return {"stop_reason": reason, "stop_sequence": choice.stop_reason}


class Messages:
    request_type: ClassVar = MessagesRequest
    keep_alive = _named("ping")

    def __init__(self, body: bytes) -> None:
        request = decode(body, self.request_type)
        self.model = request.model
        self.stream = bool(request.stream)
        self.jobs = [request.job()]
        refuse_unread(body, request, "messages", "system", "tools", "tool_choice", "output_config", "thinking")
        schemas = {tool.name: tool.input_schema for tool in request.offered_tools()}
        self._reader = CallReader(schemas, request.parallel())
        strict = {tool.name: tool.input_schema for tool in request.offered_tools() if tool.strict}
        self.strict_calls = StrictCalls({} if self.jobs[0]["tool_choice"] else strict)
        self._blocks = 0
        self._open_type = ""

    @staticmethod
    def refuse(error: MidspanError) -> HttpError:
        status = 529 if error.code == "overloaded" else STATUSES.get(error.code, 500)
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        body = {"type": "error", "error": {"type": kind, "message": error.message}}
        return HttpError(status, body, event(body, "error"))

    def _message(self, content: list[Json], usage: Usage) -> Json:
        frame = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": self.model}
        return frame | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}

    def _read(self, reply: Reply) -> list[str | Call]:
        pieces = self._reader.read(reply.text, last=reply.finished)
        self.strict_calls.note(reply.choices[0], (piece for piece in pieces if isinstance(piece, Call)))
        return pieces

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        assert reply.usage
        content = list(map(_block, self._read(reply)))
        if thought := reply.choices[0].reasoning_content:
            content.insert(0, {"type": "thinking", "thinking": thought, "signature": SIGNATURE})
        uses_tools = any(block["type"] == "tool_use" for block in content)
        return self._message(content, reply.usage) | _ending(reply.choices[0], uses_tools)

    def events(self, job: int, delta: Reply) -> Iterator[bytes]:
        if delta.prompt_token_ids:
            yield _named("message_start", message=self._message([], Usage(len(delta.prompt_token_ids), 0)))
        if thought := delta.choices[0].reasoning_content:
            if self._open_type != "thinking":
                yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
            yield self._change({"type": "thinking_delta", "thinking": thought})
        for piece in self._read(delta):
            if isinstance(piece, str):
                if self._open_type != "text":
                    yield from self._open({"type": "text", "text": ""})
                change = {"type": "text_delta", "text": piece}
            else:
                if piece.name:
                    yield from self._open(_tool_use(piece.name, {}))
                change = {"type": "input_json_delta", "partial_json": piece.arguments}
            yield self._change(change)
        if delta.usage:
            yield from self._close()
            ending = _ending(delta.choices[0], bool(self._reader.calls))
            yield _named("message_delta", delta=ending, usage=_usage(delta.usage))

    def _change(self, change: Json) -> bytes:
        return _named("content_block_delta", index=self._blocks - 1, delta=change)

    def _open(self, block: Json) -> Iterator[bytes]:
        yield from self._close()
        yield _named("content_block_start", index=self._blocks, content_block=block)
        self._blocks, self._open_type = self._blocks + 1, block["type"]

    def _close(self) -> Iterator[bytes]:
        if self._open_type == "thinking":
            yield self._change({"type": "signature_delta", "signature": SIGNATURE})
        if self._blocks:
            yield _named("content_block_stop", index=self._blocks - 1)

    def closing(self) -> Iterator[bytes]:
        yield _named("message_stop")
