"""Turns a request's messages into a prompt, with the checkpoint's chat template."""

import uuid
from functools import partial
from typing import Any

import msgspec
from jinja2 import TemplateError

from midspan.services.scheduler.text.call_form import TemplateCapabilities
from midspan.services.scheduler.text.control_tokens import ControlTokens
from midspan.services.scheduler.text.conversation import (
    Arguments,
    Conversation,
    Rewrite,
    Style,
    Turn,
    history_in_words,
    tools_in_words,
    with_instruction,
)
from midspan.services.scheduler.text.fitting import ROLES, fitted
from midspan.services.scheduler.text.grammar import reminder
from midspan.services.scheduler.text.jinja_template import SWITCHES, JinjaTemplate
from midspan.services.scheduler.text.options import invalid
from midspan.services.scheduler.text.own_words import with_calls, with_thinking
from midspan.services.scheduler.text.thinking import MISTRAL_THINK, Tags
from midspan.services.scheduler.text.vocabulary import Vocabulary
from midspan.shared.loader.checkpoint import Checkpoint
from midspan.shared.protocol.jobs import Message, Request

OWN_VARIABLES = "messages", "tools", "add_generation_prompt"
THINKING_VARIABLES = *SWITCHES, "reasoning_effort"
"""Clients send these to any model, so they pass where the template does not read them."""
OTHER_ROLES = "ipython", "observation", "function", "model", "environment"
"""Some templates have these, and write another word for them."""


def switch_of(request: Request) -> bool | None:
    """Whether the request wants thinking, if it says."""
    given = request.chat_template_kwargs or {}
    for name in SWITCHES:
        if not isinstance(given.get(name), bool | None):
            raise invalid(f"{name} must be true or false - at `$.chat_template_kwargs.{name}`")
    wishes: set[bool] = {given[name] for name in SWITCHES if given.get(name) is not None}
    if len(wishes) > 1:
        raise invalid("enable_thinking and thinking are one switch - at `$.chat_template_kwargs.thinking`")
    return wishes.pop() if wishes else None


def _sources(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, Any]:
    """The templates by name, from wherever a version of transformers put them."""
    if (default := checkpoint.text("chat_template.jinja")) is not None:
        return {"default": default, "tool_use": checkpoint.text("additional_chat_templates/tool_use.jinja")}
    if (source := config.get("chat_template")) is None:
        source = checkpoint.json("chat_template.json").get("chat_template")
    if isinstance(source, list):
        return {str(entry.get("name")): entry.get("template") for entry in source if isinstance(entry, dict)}
    return source if isinstance(source, dict) else {"default": source}


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, tags: Tags | None) -> None:
        sources = _sources(checkpoint, vocabulary.config)
        source = sources.get("default")
        written = "\n".join(text for text in [*sources.values(), *vocabulary.named.values()] if isinstance(text, str))
        self.controls = ControlTokens(vocabulary.tokenizer, written, vocabulary.named.get("unk_token"))
        self._roles = [*ROLES, *(role for role in OTHER_ROLES if f"'{role}'" in written or f'"{role}"' in written)]
        self._tags = tags
        self.knows_thinking = bool(tags and isinstance(source, str) and (tags.open in source or tags.close in source))
        """Some models that never think share a tokenizer with those that do."""
        # Mistral's templates take thinking as a part of the content, and write it between the tags.
        self._inlines = self.knows_thinking and tags == MISTRAL_THINK and "reasoning_content" not in str(source)

        def compiled(text: object) -> JinjaTemplate | str:
            if text is None:
                others = ", ".join(name for name in sources if name != "default")
                return f"the model {checkpoint.model} has no chat template{others and f' named default, only {others}'}"
            if not isinstance(text, str) or not text.strip():
                return f"the chat template of {checkpoint.model} is empty, or is not text"
            try:
                return JinjaTemplate(text, vocabulary.named, self.controls)
            except TemplateError as error:
                return f"the chat template of {checkpoint.model} is broken ({error})"

        # Each is a template, or why there is none: that fails only the requests that need one.
        self._default = compiled(source)
        self._for_tools = compiled(own) if (own := sources.get("tool_use")) else self._default

    @property
    def capabilities(self) -> TemplateCapabilities:
        """Of the template for requests that offer tools."""
        return TemplateCapabilities() if isinstance(self._for_tools, str) else self._for_tools.capabilities

    def turn_endings(self) -> list[str]:
        """The tokens, or the spelt-out tags, with which the template ends an assistant's turn."""
        return [] if isinstance(self._default, str) else list(dict.fromkeys(self._default.turn_endings()))

    def render(self, request: Request) -> str:
        """The prompt, with its control tokens marked."""
        template = self._for_tools if request.offered_tools else self._default
        if isinstance(template, str):
            raise invalid(f"{template}; send a prompt instead of messages")
        messages = request.messages or []
        if request.continue_final_message and messages[-1].tool_calls:
            raise invalid("a message with tool_calls cannot be continued - at `$.continue_final_message`")
        paths = [f"messages[{index}]" for index in range(len(messages))]
        chat = [self._turn(request, template, message, path) for message, path in zip(messages, paths, strict=True)]
        if note := reminder(request):
            chat[-1]["content"] += f"\n\n{note}"
        if description := _answer_description(request):
            chat = with_instruction(chat, f"Answer in JSON. {description}")
            paths = ["response_format", *paths][-len(chat) :]
        tools = [
            {"type": tool.type, "function": msgspec.to_builtins(tool.function)} for tool in request.offered_tools or ()
        ]

        needed: set[Rewrite] = set()
        if "tools" not in template.variables:
            needed.add(tools_in_words)
            if not template.capabilities.writes_calls:
                needed.add(history_in_words)
        style = Style(template.capabilities, self.controls.marked)
        fill = partial(self._fill, template, _variables(request, template), bool(request.continue_final_message))
        text = fitted(Conversation(chat, tools or None), paths, self._roles, needed, style, fill)
        if switch_of(request) is False and not request.continue_final_message:
            return text + self._end_of_thinking(text, template)
        return text

    def _turn(self, request: Request, template: JinjaTemplate, message: Message, path: str) -> Turn:
        turn: Turn = msgspec.to_builtins(message)
        turn["content"] = message.content or ""
        if message.role == "developer":
            turn["role"] = "system"
        if template.builds_tokens and turn["role"] not in self._roles:
            raise invalid(f"this model knows only the roles {', '.join(self._roles)} - at `$.{path}.role`")
        if not message.tool_calls:
            turn.pop("tool_calls", None)
        if message.role != "assistant":
            for name in ("tool_calls", "reasoning_content"):
                if turn.get(name):
                    raise invalid(f"only an assistant's message has {name} - at `$.{path}.{name}`")
            return turn

        for call in turn.get("tool_calls", ()):
            call["function"]["arguments"] = _arguments(call["function"]["arguments"])
        marked = self.controls.marked
        if request.offered_tools and not message.tool_calls:
            names = {tool.function.name for tool in request.offered_tools}
            turn["content"] = with_calls(turn["content"], template.capabilities.form, names, marked)
        if self._tags and not message.reasoning_content:
            is_continued = bool(request.continue_final_message) and message is (request.messages or [])[-1]
            turn["content"] = with_thinking(turn["content"], self._tags, marked, is_continued)
        if self._inlines and (thought := turn.pop("reasoning_content", None)):
            turn["content"] = marked(MISTRAL_THINK.open) + thought + marked(MISTRAL_THINK.close) + turn["content"]
        return turn

    @staticmethod
    def _fill(template: JinjaTemplate, variables: dict[str, Any], continues: bool, given: Conversation) -> str:
        if not continues:
            return template.fill(given.chat, given.tools, variables, prompting=True)
        *earlier, last = given.chat
        end = uuid.uuid4().hex
        text = template.fill([*earlier, last | {"content": last["content"] + end}], given.tools, variables, False)
        return text[: text.index(end)]

    def _end_of_thinking(self, text: str, template: JinjaTemplate) -> str:
        """Switches thinking off where the template cannot. R1's always opens it, and Mistral's has no switch."""
        if not self._tags:
            return ""
        opening = self.controls.marked(self._tags.open)
        closing = self.controls.marked(self._tags.close) + self._tags.gap
        if text.rstrip().endswith(opening):
            return closing
        has_switch = not template.variables.isdisjoint(THINKING_VARIABLES)
        return opening + closing if self._inlines and not has_switch else ""


def _arguments(given: str | dict[str, Any]) -> Arguments:
    if not isinstance(given, str):
        return Arguments.of(given)
    text = given or "{}"
    try:
        # Python's own parser would let in half of a surrogate pair, which is how control tokens are marked.
        return Arguments(text, msgspec.json.decode(text))
    except (msgspec.DecodeError, RecursionError):
        return Arguments(text, text)


def _answer_description(request: Request) -> str | None:
    form = request.response_format
    return form.json_schema.description if form and form.json_schema else None


def _variables(request: Request, template: JinjaTemplate) -> dict[str, Any]:
    given = {name: value for name, value in (request.chat_template_kwargs or {}).items() if value is not None}
    for name in given:
        place = f"at `$.chat_template_kwargs.{name[:100]}`"
        if name in OWN_VARIABLES:
            raise invalid(f"the request itself sets {name} - {place}")
        if name not in template.variables and name not in THINKING_VARIABLES:
            raise invalid(f"the model's chat template does not read this variable - {place}")
    thinks = switch_of(request)
    return given if thinks is None else given | dict.fromkeys(SWITCHES, thinks)
