"""OpenAI's /v1/chat/completions."""

import uuid
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from midspan.services.gateway.dialect import Json, Open, decode, invalid, refuse_unread, without_billing_header
from midspan.services.gateway.openai.base import OpenAi, OpenAiRequest, finish_reason
from midspan.services.gateway.strict_calls import StrictCalls
from midspan.services.gateway.tool_calls import Call, CallReader
from midspan.shared.protocol.jobs import Choice, Logprob, Message, Reply, ToolCall, ToolChoice, Tools, TopCount

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
VERBOSITIES = {"low": "Keep your answers brief.", "medium": "", "high": "Give full and detailed answers."}


class ContentPart(Open):
    idle = "cache_control", "prompt_cache_breakpoint", "annotations", "citations", "id", "index"

    type: str
    text: str = ""
    refusal: str = ""


class ChatMessage(Open):
    # Beside marks for caches and ids, these are what SDKs derive from the fields below.
    idle = (
        *("cache_control", "id", "index", "annotations", "parsed"),
        *("provider_specific_fields", "reasoning_details", "thinking_blocks"),
    )

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None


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
    verbosity: Any = None

    def template_variables(self) -> Json | None:
        if not self.reasoning_effort:
            return self.chat_template_kwargs
        if self.reasoning_effort not in EFFORTS:
            raise invalid(f"give one of {', '.join(EFFORTS)}", "reasoning_effort")
        given = {name: value for name, value in (self.chat_template_kwargs or {}).items() if value is not None}
        thinks = self.reasoning_effort != "none"
        switch = {} if given.keys() & {"enable_thinking", "thinking"} else {"enable_thinking": thinks}
        level = {"reasoning_effort": self.reasoning_effort} if thinks else {}
        return switch | level | given

    def token_limit(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)

    def chat(self) -> list[Message]:
        messages = [_message(index, message) for index, message in enumerate(self.messages)]
        if self.verbosity is None:
            return messages
        if not isinstance(self.verbosity, str) or self.verbosity not in VERBOSITIES:
            raise invalid(f"give one of {', '.join(VERBOSITIES)}", "verbosity")
        instruction = VERBOSITIES[self.verbosity]
        if instruction and messages:
            if messages[0].role == "system":
                messages[0].content = f"{messages[0].content}\n\n{instruction}"
            else:
                messages.insert(0, Message("system", instruction))
        return messages


def _message(index: int, message: ChatMessage) -> Message:
    role = "system" if message.role == "developer" else message.role
    if message.content is None and role != "assistant":
        raise invalid(f"a {message.role} message needs content", f"messages[{index}].content")
    if isinstance(message.content, list):
        for part in message.content:
            if part.type not in ("text", "refusal"):
                raise invalid(f"this model reads text, not {part.type[:40]}", f"messages[{index}].content")
        texts = [part.text + part.refusal for part in message.content]
    else:
        texts = [] if message.content is None else [message.content]
    if message.refusal:
        texts.append(message.refusal)
    content = None if message.content is None and not texts else "\n".join(texts)
    if role == "system" and content:
        content = without_billing_header(content)
    thought = message.reasoning_content or message.reasoning or None
    return Message(role, content, message.name, message.tool_calls or None, message.tool_call_id, thought)


def _logprob(entry: Logprob) -> Json:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": entry.bytes or list(entry.token.encode())}


class Chat(OpenAi):
    request_type: ClassVar = ChatRequest

    def __init__(self, body: bytes) -> None:
        request = decode(body, self.request_type)
        super().__init__(request, "chatcmpl", "chat.completion", "chat.completion.chunk")
        tools = request.tools if request.tool_choice != "none" else None
        self._schemas = {tool.function.name: tool.function.parameters for tool in tools or ()}
        if request.tool_choice in (None, "auto"):
            functions = (tool.function for tool in tools or ())
            self.strict_calls = StrictCalls({one.name: one.parameters for one in functions if one.strict})
        self._parallel = request.parallel_tool_calls is not False
        self._readers: dict[int, CallReader] = {}
        own = {
            "messages": request.chat(),
            "tools": tools,
            "tool_choice": request.tool_choice,
            "parallel_tool_calls": request.parallel_tool_calls,
            "continue_final_message": request.continue_final_message,
            "chat_template_kwargs": request.template_variables(),
            "max_tokens": request.token_limit(),
            "logprobs": bool(request.logprobs),
            "top_logprobs": request.top_logprobs or None,
        }
        refuse_unread(body, request, "messages")
        self.jobs = [request.tuning() | own]

    def choices(self, job: int, reply: Reply, choice: Choice) -> list[Json]:
        deltas: list[Json] = []
        if not (reader := self._readers.get(choice.index)):
            reader = self._readers[choice.index] = CallReader(self._schemas, self._parallel)
            deltas.append({"role": "assistant", "content": ""})
        pieces = reader.read(choice.text, last=bool(choice.finish_reason))
        self.strict_calls.note(choice, (piece for piece in pieces if isinstance(piece, Call)))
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
