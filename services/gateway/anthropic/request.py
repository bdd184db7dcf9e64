"""A request to Anthropic's /v1/messages, and the job that it stands for."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

from midspan.services.gateway.content import INLINE_ONLY, decode_base64, join_parts
from midspan.services.gateway.dialect import Json
from midspan.services.gateway.lenient import Lenient, refuse_unread
from midspan.services.gateway.prefix_cache import identifier, without_billing_header
from midspan.shared.protocol.errors import invalid
from midspan.shared.protocol.jobs import (
    Function,
    FunctionCall,
    HiddenTerms,
    Image,
    Message,
    StopStrings,
    ThinkingTokens,
    Tool,
    ToolCall,
    decode_body,
)

_CONTENT_TYPES = "text", "image", "document", "search_result"
_BLOCK_TYPES = {
    "system": ("text",),
    "user": (*_CONTENT_TYPES, "tool_result"),
    "assistant": ("text", "tool_use", "thinking", "redacted_thinking"),
}


class Source(Lenient):
    # The format is read from the data. Sources that have a URL or an id are refused by their type.
    ignored = "media_type", "url", "file_id"

    type: str = ""
    data: str = ""
    content: "str | list[Block]" = ""


class Block(Lenient):
    # `data` is thinking that only Anthropic can decrypt.
    ignored = "cache_control", "signature", "data", "caller", "parsed_output", "index"

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}  # noqa: RUF012
    tool_use_id: str = ""
    content: "str | list[Block]" = ""
    is_error: bool | None = None
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    citations: Any = None


class Turn(Lenient):
    ignored = "cache_control", "id", "type", "model", "stop_reason", "stop_sequence", "usage"

    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class OfferedTool(Lenient):
    ignored = "cache_control", "defer_loading", "eager_input_streaming"

    name: str
    input_schema: Json | None = None
    description: str | None = None
    type: str | None = None
    strict: bool | None = None
    input_examples: list[Json] | None = None


class ToolChoice(Lenient):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Lenient):
    ignored = ("display",)

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: ThinkingTokens | None = None


class OutputFormat(Lenient):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Lenient):
    format: OutputFormat | None = None
    effort: str | None = None


class _Edit(Struct):
    type: str


class _ContextManagement(Struct):
    edits: list[_Edit] = []


class CountRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    """A request whose tokens are only counted, and which so needs no `max_tokens`."""

    model: str | None = None
    messages: Annotated[list[Turn], Meta(min_length=1)]
    max_tokens: int | None = None
    system: str | list[Block] | None = None
    stop_sequences: StopStrings | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    tools: list[OfferedTool] | None = None
    tool_choice: ToolChoice | None = None
    output_config: OutputConfig | None = None
    thinking: ThinkingConfig | None = None
    stream: bool | None = None
    cache_salt: str | None = None
    pseudonyms: bool | None = None
    hide: HiddenTerms | None = None
    metadata: Any = None
    context_management: Any = None
    container: Any = None
    # These cannot change an answer.
    cache_control: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    service_tier: Any = None
    speed: Any = None

    @classmethod
    def read(cls, body: bytes) -> tuple[Self, Json]:
        """The request and its job."""
        request = decode_body(body, cls)
        job = request.job()
        refuse_unread(body, request, "messages", "system", "tools", "tool_choice", "output_config", "thinking")
        return request, job

    def job(self) -> Json:
        self._refuse_server_features()
        messages = self._chat()
        choice = self.tool_choice or ToolChoice("auto")
        tools = self.tools if self.tools and choice.type != "none" else []
        output_format = self.output_config.format if self.output_config else None
        return {
            "messages": messages,
            "continue_final_message": messages[-1].role == "assistant" and not messages[-1].tool_calls,
            "chat_template_kwargs": self._template_variables() or None,
            "tools": [_tool(index, tool) for index, tool in enumerate(tools)],
            "tool_choice": _forced_call(choice),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "structured_outputs": {"json": output_format.schema} if output_format else None,
            "stop": self.stop_sequences,
            # A stream's first event gives the prompt's length, which `usage` brings only at the end.
            "include": ["prompt_token_ids"] if self.stream else None,
            "user": self._user(),
            "max_tokens": self.max_tokens,
            "thinking_token_budget": self.thinking.budget_tokens if self.thinking else None,
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "cache_salt": self.cache_salt,
            "pseudonyms": self.pseudonyms,
            "hide": self.hide,
        }

    def _refuse_server_features(self) -> None:
        if self.container:
            raise invalid("this server runs no code and has no containers", "container")
        try:
            management = msgspec.convert(self.context_management or {}, _ContextManagement)
        except msgspec.ValidationError:
            raise invalid("give an object with a list of edits", "context_management") from None
        for edit in management.edits:
            # Claude Code sends these, which let a server forget old thinking and results to save room. We keep them.
            if not edit.type.startswith(("clear_thinking", "clear_tool_uses")):
                raise invalid(f"this server does not edit a history by {edit.type[:40]}", "context_management")

    def _user(self) -> str | None:
        if not isinstance(self.metadata, dict | None):
            raise invalid("give an object", "metadata")
        return identifier((self.metadata or {}).get("user_id"))

    def _chat(self) -> list[Message]:
        text, _ = join_parts(_parts(self.system or "", "system", _BLOCK_TYPES["system"]))
        system = without_billing_header(text)
        messages = [Message("system", system)] if system else []
        for index, turn in enumerate(self.messages):
            messages += _messages(turn, f"messages[{index}].content")
        return messages

    def _template_variables(self) -> Json:
        variables: Json = {}
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        if self.output_config and self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        return variables


class MessagesRequest(CountRequest, kw_only=True):
    max_tokens: int


def _forced_call(choice: ToolChoice) -> str | Json | None:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    if choice.name:
        raise invalid("only a tool_choice of type tool has a name", "tool_choice.name")
    return "required" if choice.type == "any" else None


def _tool(index: int, tool: OfferedTool) -> Tool:
    if tool.type not in (None, "custom"):
        raise invalid(f"this server has no built-in tool {tool.type[:40]}", f"tools[{index}].type")
    if tool.input_schema is None:
        raise invalid("a tool needs a schema", f"tools[{index}].input_schema")
    description = tool.description
    if tool.input_examples:
        examples = msgspec.json.encode(tool.input_examples).decode()
        description = f"{description or ''}\nExamples of its arguments: {examples}".lstrip()
    return Tool("function", Function(tool.name, description, tool.input_schema, tool.strict))


def _parts(content: str | list[Block], path: str, types: tuple[str, ...]) -> list[str | Image]:
    if isinstance(content, str):
        return [content]
    parts: list[str | Image] = []
    for block in content:
        if block.type not in types:
            raise invalid(f"this server reads {', '.join(types)} here, not {block.type[:40]}", path)
        if block.type == "image":
            parts.append(_image(block.source, path))
        elif block.type in ("document", "search_result"):
            parts += _document(block, path)
        elif block.source or block.title or block.context:
            raise invalid("only an image block, a document or a search result has a source, title or context", path)
        elif block.type == "text":
            parts.append(block.text)
    return parts


def _document(block: Block, path: str) -> list[str | Image]:
    """Its content between two tags, under its title, source and context."""
    if isinstance(block.citations, dict) and block.citations.get("enabled"):
        raise invalid("this server gives no citations; leave them off", path)
    source = block.source
    if block.type == "search_result" and isinstance(source, str):
        content = block.content
    elif block.type == "document" and isinstance(source, Source) and source.type in ("text", "content"):
        content = source.data if source.type == "text" else source.content
    elif block.type == "document":
        raise invalid("a document's source is of type base64, file, text or content", path)
    else:
        raise invalid("a search result's source is a string", path)
    facts = {"Title": block.title, "Source": source, "Context": block.context}
    heading = [f"{name}: {value}" for name, value in facts.items() if value and isinstance(value, str)]
    return [f"<{block.type}>", *heading, *_parts(content, path, ("text", "image")), f"</{block.type}>"]


def _image(source: Source | str | None, path: str) -> Image:
    if not isinstance(source, Source) or source.type != "base64":
        raise invalid(f"{INLINE_ONLY}, as a source of type base64", path)
    return Image(decode_base64(source.data, path))


def _messages(turn: Turn, path: str) -> Iterator[Message]:
    """Each tool result in a turn is a message of its own."""
    text, images = join_parts(_parts(turn.content, path, _BLOCK_TYPES[turn.role]))
    blocks = [] if isinstance(turn.content, str) else turn.content
    results = [block for block in blocks if block.type == "tool_result"]
    for block in results:
        yield _result(block, path)
    uses = [block for block in blocks if block.type == "tool_use"]
    calls = [ToolCall(id=block.id, function=FunctionCall(block.name, block.input)) for block in uses]
    reasoning = "\n".join(block.thinking for block in blocks if block.type == "thinking")
    if text or images or not results:
        yield Message(turn.role, text, tool_calls=calls or None, reasoning_content=reasoning or None, images=images)


def _result(block: Block, path: str) -> Message:
    text, images = join_parts(_parts(block.content, path, _CONTENT_TYPES))
    prefix = "Error: " if block.is_error else ""
    for image in images or ():
        image.content_offset += len(prefix)
    return Message("tool", prefix + text, tool_call_id=block.tool_use_id, images=images)
