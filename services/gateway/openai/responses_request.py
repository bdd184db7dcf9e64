"""A request to OpenAI's /v1/responses, and the job that it stands for."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from midspan.services.gateway.content import INLINE_ONLY, image_at, join_parts
from midspan.services.gateway.dialect import Json
from midspan.services.gateway.lenient import Lenient
from midspan.services.gateway.openai.base import OpenAiRequest
from midspan.services.gateway.openai.steering import thinking_variables, with_verbosity
from midspan.shared.protocol.errors import invalid
from midspan.shared.protocol.jobs import (
    Function,
    FunctionCall,
    HiddenTerms,
    Image,
    JsonSchema,
    Message,
    ResponseFormat,
    Tool,
    ToolCall,
)

_TEXT_PARTS = "input_text", "output_text", "reasoning_text", "summary_text", "refusal"
_SENT_BACK = "this server keeps no conversation; send the earlier items in `input`"
_REFUSED = {
    "previous_response_id": _SENT_BACK,
    "conversation": _SENT_BACK,
    "background": "this server keeps no response; stream it, or submit a job",
    "prompt": "this server keeps no prompt templates; send `instructions`",
    "context_management": "this server does not compact a history",
    "top_logprobs": "logprobs come from /v1/chat/completions",
}


class Part(Lenient):
    ignored = "annotations", "logprobs", "parsed", "prompt_cache_breakpoint", "file_id", "file_data", "filename"

    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    detail: Literal["auto", "low", "high", "original"] | None = None


class Item(Lenient):
    # `encrypted_content` is reasoning that only OpenAI can read.
    ignored = "id", "status", "phase", "caller", "encrypted_content", "parsed_arguments"

    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str = ""
    name: str | None = None
    namespace: str | None = None
    arguments: str = "{}"
    output: str | list[Part] = ""


class ResponseTool(Lenient):
    ignored = "defer_loading", "output_schema"

    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    tools: "list[ResponseTool] | None" = None


class ForcedFunction(Lenient):
    type: Literal["function"]
    name: str
    namespace: str | None = None


class TextFormat(Lenient):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class TextConfig(Lenient):
    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningConfig(Lenient):
    # The reasoning comes whole, so it has no summary.
    ignored = "summary", "generate_summary"

    effort: str | None = None


class FullName(NamedTuple):
    namespace: str | None
    name: str

    @property
    def flat(self) -> str:
        """What the model calls the function, since chat templates have no namespaces."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class ResponsesRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    input: str | Annotated[list[Item], Meta(min_length=1)]
    instructions: str | None = None
    tools: list[ResponseTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ForcedFunction | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    include: list[str] | None = None
    chat_template_kwargs: Json | None = None
    # These are as in a chat.
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    priority: int | None = None
    timeout_ms: int | None = None
    pseudonyms: bool | None = None
    hide: HiddenTerms | None = None
    cache_salt: str | None = None
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    # These are refused, with the reason.
    previous_response_id: Any = None
    conversation: Any = None
    background: Any = None
    prompt: Any = None
    context_management: Any = None
    top_logprobs: Any = None
    # These cannot change an answer. A prompt that is too long is refused, whatever `truncation` allows.
    metadata: Any = None
    client_metadata: Any = None
    store: Any = None
    stream_options: Any = None
    service_tier: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    max_tool_calls: Any = None
    truncation: Literal["auto", "disabled"] | None = None

    def job(self) -> Json:
        for name, reason in _REFUSED.items():
            if getattr(self, name):
                raise invalid(reason, name)
        if "message.output_text.logprobs" in (self.include or ()):
            raise invalid(_REFUSED["top_logprobs"], "include")
        if "progress" in (self.include or ()):
            raise invalid("progress comes from /v1/chat/completions", "include")
        text = self.text or TextConfig()
        effort = self.reasoning.effort if self.reasoning else None
        tools = [Tool("function", function) for _, function in self.functions()]
        return self._tuning() | {
            "messages": with_verbosity(self._chat(), text.verbosity, "text.verbosity"),
            "tools": None if self.tool_choice == "none" else tools,
            "tool_choice": self._tool_choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": thinking_variables(effort, self.chat_template_kwargs, "reasoning.effort"),
            "response_format": _response_format(text.format),
            "max_tokens": self.max_output_tokens,
        }

    def _tuning(self) -> Json:
        shared = set(self.__struct_fields__) & set(OpenAiRequest.__struct_fields__) - {"include", "stream_options"}
        return OpenAiRequest(**{name: getattr(self, name) for name in shared}).tuning()

    def functions(self) -> Iterator[tuple[FullName, Function]]:
        seen = set()
        for index, tool in enumerate(self.tools or ()):
            path = f"tools[{index}]"
            for name, function in _functions(tool, path):
                if function.name in seen:
                    raise invalid(f"two tools would be called {function.name[:100]!r}", path)
                seen.add(function.name)
                yield name, function

    def _tool_choice(self) -> str | Json | None:
        choice = self.tool_choice
        if isinstance(choice, ForcedFunction):
            return {"type": "function", "function": {"name": FullName(choice.namespace, choice.name).flat}}
        return choice

    def _chat(self) -> list[Message]:
        messages = [Message("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, Message("user", self.input)]
        turn: list[Message] = []
        for index, item in enumerate(self.input):
            message = _message(item, f"input[{index}]")
            if message.role == "assistant":
                turn.append(message)
            else:
                messages += [*_joined(turn), message]
                turn = []
        return [*messages, *_joined(turn)]


def _functions(tool: ResponseTool, path: str) -> Iterator[tuple[FullName, Function]]:
    is_group = tool.type == "namespace"
    for one in (tool.tools or []) if is_group else [tool]:
        if one.type != "function":
            remedy = '; in Codex, set web_search = "disabled"' if one.type.startswith("web_search") else ""
            raise invalid(f"this server takes function tools, and has no {one.type[:40]}{remedy}", f"{path}.type")
        if not one.name or one.tools:
            raise invalid("a function has a name, and no tools of its own", path)
        name = FullName(tool.name if is_group else None, one.name)
        description = "\n".join(filter(None, [tool.description if is_group else None, one.description]))
        yield name, Function(name.flat, description or None, one.parameters, one.strict)


def _response_format(format: TextFormat | None) -> ResponseFormat | None:
    if not format:
        return None
    if format.type == "json_schema":
        return ResponseFormat(format.type, JsonSchema(format.schema, format.description, format.name, format.strict))
    if format.schema is not None or format.description:
        raise invalid("only a format of type json_schema has a schema and a description", "text.format")
    return ResponseFormat(format.type)


def _message(item: Item, path: str) -> Message:
    """Reasoning and calls come as messages of the assistant's that hold nothing else."""
    match item.type:
        case "message":
            if not item.role or item.content is None:
                raise invalid("a message needs a role and content", path)
            text, images = _content(item.content, f"{path}.content")
            return Message("system" if item.role == "developer" else item.role, text, item.name, images=images)
        case "reasoning":
            text, images = _content(item.content or item.summary or "", path)
            return Message("assistant", "", reasoning_content=text, images=images)
        case "function_call":
            if not item.name:
                raise invalid("a call needs a name", path)
            function = FunctionCall(FullName(item.namespace, item.name).flat, item.arguments)
            return Message("assistant", "", tool_calls=[ToolCall(id=item.call_id, function=function)])
        case "function_call_output":
            text, images = _content(item.output, f"{path}.output")
            return Message("tool", text, tool_call_id=item.call_id, images=images)
        case "item_reference":
            raise invalid(_SENT_BACK, path)
    kinds = "message, reasoning, function_call and function_call_output"
    raise invalid(f"this server reads {kinds} items, not {item.type[:40]}", f"{path}.type")


def _joined(turn: list[Message]) -> list[Message]:
    """An answer comes back as several items, and a chat template wants it as the one message that it was."""
    if any(message.images for message in turn):
        raise invalid("only a user's message or a tool's result has images", "input")
    text = "\n".join(message.content for message in turn if message.content)
    reasoning = "\n".join(message.reasoning_content for message in turn if message.reasoning_content)
    calls = [call for message in turn for call in message.tool_calls or ()]
    return [Message("assistant", text, tool_calls=calls or None, reasoning_content=reasoning or None)] if turn else []


def _content(content: str | list[Part], path: str) -> tuple[str, list[Image] | None]:
    return join_parts([content] if isinstance(content, str) else [_part(part, path) for part in content])


def _part(part: Part, path: str) -> str | Image:
    if part.type == "input_image":
        if not part.image_url or part.text or part.refusal:
            raise invalid(f"{INLINE_ONLY}, as an image_url with no text beside it", path)
        return image_at(part.image_url, "high" if part.detail == "original" else part.detail, path)
    if part.type not in _TEXT_PARTS:
        raise invalid(f"this server reads text, input_image and input_file, not {part.type[:40]}", path)
    if part.image_url:
        raise invalid("only a part of type input_image has an image_url", path)
    return part.text + part.refusal
