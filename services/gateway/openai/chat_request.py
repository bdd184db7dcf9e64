"""A request to OpenAI's /v1/chat/completions, and the job that it stands for."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from midspan.services.gateway.content import image_at, join_parts
from midspan.services.gateway.dialect import Json
from midspan.services.gateway.lenient import Lenient
from midspan.services.gateway.openai.base import OpenAiRequest
from midspan.services.gateway.openai.steering import thinking_variables, with_verbosity
from midspan.services.gateway.prefix_cache import without_billing_header
from midspan.shared.protocol.errors import invalid
from midspan.shared.protocol.jobs import Image, Message, ThinkingTokens, ToolCall, ToolChoice, Tools, TopCount


class ImageUrl(Lenient):
    url: str
    detail: Literal["auto", "low", "high"] | None = None


class ContentPart(Lenient):
    ignored = "cache_control", "prompt_cache_breakpoint", "annotations", "citations", "id", "index"

    type: str
    text: str = ""
    refusal: str = ""
    image_url: ImageUrl | str | None = None


class ChatMessage(Lenient):
    # Beside marks for caches and ids, these are what SDKs derive from the fields below.
    ignored = (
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
    thinking_token_budget: ThinkingTokens | None = None
    modalities: list[Literal["text"]] | None = None
    audio: None = None
    functions: None = None
    function_call: None = None
    web_search_options: None = None
    moderation: None = None
    verbosity: Any = None

    def job(self) -> Json:
        limits = [limit for limit in (self.max_tokens, self.max_completion_tokens) if limit]
        variables = thinking_variables(self.reasoning_effort, self.chat_template_kwargs, "reasoning_effort")
        return self.tuning() | {
            "messages": with_verbosity(chat_messages(self.messages), self.verbosity, "verbosity"),
            "tools": None if self.tool_choice == "none" else self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "continue_final_message": self.continue_final_message,
            "chat_template_kwargs": variables,
            "max_tokens": min(limits, default=None),
            "thinking_token_budget": self.thinking_token_budget,
            "logprobs": bool(self.logprobs),
            "top_logprobs": self.top_logprobs or None,
        }


def chat_messages(messages: list[ChatMessage]) -> list[Message]:
    return [_message(index, message) for index, message in enumerate(messages)]


def _message(index: int, message: ChatMessage) -> Message:
    role = "system" if message.role == "developer" else message.role
    content, images = _content(message, f"messages[{index}].content")
    if role == "system" and content:
        content = without_billing_header(content)
    return Message(
        role,
        content,
        name=message.name,
        tool_calls=message.tool_calls or None,
        tool_call_id=message.tool_call_id,
        reasoning_content=message.reasoning_content or message.reasoning or None,
        images=images,
    )


def _content(message: ChatMessage, path: str) -> tuple[str | None, list[Image] | None]:
    if message.content is None:
        if message.role != "assistant":
            raise invalid(f"a {message.role} message needs content", path)
        return message.refusal or None, None
    if isinstance(message.content, str):
        parts: list[str | Image] = [message.content]
    else:
        parts = [_part(part, path) for part in message.content]
    if message.refusal:
        parts.append(message.refusal)
    return join_parts(parts)


def _part(part: ContentPart, path: str) -> str | Image:
    if part.type not in ("text", "refusal", "image_url"):
        raise invalid(f"this server reads text, image_url and file, not {part.type[:40]}", path)
    if part.type != "image_url":
        if part.image_url:
            raise invalid("only a part of type image_url has an image_url", path)
        return part.text + part.refusal
    if not part.image_url or part.text or part.refusal:
        raise invalid("a part of type image_url has an image_url, and no text", path)
    image = ImageUrl(part.image_url) if isinstance(part.image_url, str) else part.image_url
    return image_at(image.url, image.detail, path)
