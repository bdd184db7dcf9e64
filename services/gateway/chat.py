"""OpenAI's /v1/chat/completions."""

import uuid
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from midspan.services.gateway.dialect import Json, decode, invalid
from midspan.services.gateway.openai import OpenAi, OpenAiRequest, finish_reason
from midspan.services.gateway.tool_calls import Call, CallReader
from midspan.shared.jobs import Choice, Logprob, Message, Reply, ToolCall, ToolChoice, Tools, TopCount


class Part(Struct):
    type: str
    text: str = ""
    refusal: str = ""


class ChatMessage(Struct):
    """Clients send an answer back with all that it had, so unknown fields are let by."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None


class ChatRequest(OpenAiRequest, kw_only=True, forbid_unknown_fields=True):
    messages: list[ChatMessage]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    modalities: list[Literal["text"]] | None = None
    audio: None = None
    functions: None = None
    function_call: None = None
    web_search_options: None = None
    moderation: None = None
    # This changes nothing here.
    verbosity: Any = None

    def template_variables(self) -> Json | None:
        given = self.chat_template_kwargs or {}
        if self.reasoning_effort and not given.keys() & {"enable_thinking", "thinking"}:
            return given | {"enable_thinking": self.reasoning_effort != "none"}
        return self.chat_template_kwargs


def _message(index: int, message: ChatMessage) -> Message:
    content = message.content
    if content is None and message.role != "assistant":
        raise invalid(f"a {message.role} message needs content", f"messages[{index}].content")
    if isinstance(content, list):
        for part in content:
            if part.type not in ("text", "refusal"):
                raise invalid(f"this model reads text, not {part.type[:40]}", f"messages[{index}].content")
        content = "\n".join(part.text or part.refusal for part in content)
    role = "system" if message.role == "developer" else message.role
    calls, thought = message.tool_calls or None, message.reasoning_content or None
    return Message(role, content, message.name, calls, message.tool_call_id, thought)


def _logprob(entry: Logprob) -> Json:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": entry.bytes or list(entry.token.encode())}


class Chat(OpenAi):
    request_type: ClassVar = ChatRequest

    def __init__(self, body: bytes) -> None:
        request = decode(body, self.request_type)
        super().__init__(request, "chatcmpl", "chat.completion", "chat.completion.chunk")
        tools = request.tools if request.tool_choice != "none" else None
        self._schemas = {tool.function.name: tool.function.parameters for tool in tools or ()}
        self._parallel = request.parallel_tool_calls is not False
        self._readers: dict[int, CallReader] = {}
        own = {
            "messages": [_message(*pair) for pair in enumerate(request.messages)],
            "tools": tools,
            "tool_choice": request.tool_choice,
            "parallel_tool_calls": request.parallel_tool_calls,
            "continue_final_message": request.continue_final_message,
            "chat_template_kwargs": request.template_variables(),
            "max_tokens": request.max_completion_tokens or request.max_tokens,
            "logprobs": bool(request.logprobs),
            "top_logprobs": request.top_logprobs or None,
        }
        self.jobs = [request.tuning() | own]

    def choices(self, job: int, reply: Reply, choice: Choice) -> list[Json]:
        deltas: list[Json] = []
        if not (reader := self._readers.get(choice.index)):
            reader = self._readers[choice.index] = CallReader(self._schemas, self._parallel)
            deltas.append({"role": "assistant", "content": ""})
        pieces = reader.read(choice.text, last=bool(choice.finish_reason))
        reason = "tool_calls" if reader.calls and choice.finish_reason == "stop" else finish_reason(choice)
        logprobs = choice.logprobs and {
            "content": [
                _logprob(one) | {"top_logprobs": list(map(_logprob, one.top_logprobs))} for one in choice.logprobs
            ],
            "refusal": None,
        }
        thought = {"reasoning_content": choice.reasoning_content} if choice.reasoning_content else {}
        if not self.stream:
            message = _whole(pieces) | thought
            return [{"index": choice.index, "message": message, "logprobs": logprobs, "finish_reason": reason}]
        if thought:
            deltas.append(thought)
        for piece in pieces:
            deltas += _deltas(piece)
        if reason or (not deltas and self.speaks(choice)):
            deltas.append({})
        chunks: list[Json] = [
            {"index": choice.index, "delta": one, "logprobs": None, "finish_reason": None} for one in deltas
        ]
        if chunks:
            chunks[-1]["finish_reason"] = reason
            # With the text, where there is some: the closing chunk comes after it.
            chunks[-2 if reason and (pieces or thought) else -1]["logprobs"] = logprobs
        return chunks


def _call(name: str | None, arguments: str) -> Json:
    return {
        "id": f"call_{uuid.uuid4().hex[:24]}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _whole(pieces: list[str | Call]) -> Json:
    text = "".join(piece for piece in pieces if isinstance(piece, str))
    if calls := [_call(piece.name, piece.arguments) for piece in pieces if isinstance(piece, Call)]:
        return {"role": "assistant", "content": text or None, "refusal": None, "tool_calls": calls}
    return {"role": "assistant", "content": text, "refusal": None}


def _deltas(piece: str | Call) -> list[Json]:
    if isinstance(piece, str):
        return [{"content": piece}]
    calls = [_call(piece.name, "")] if piece.name else []
    calls.append({"function": {"arguments": piece.arguments}})
    return [{"tool_calls": [{"index": piece.number, **call}]} for call in calls]
