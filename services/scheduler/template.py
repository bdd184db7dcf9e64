"""A checkpoint's chat template. It is a stranger's code, so it runs in Jinja's sandbox."""

import json
import uuid
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from midspan.services.scheduler.call_form import Habits, Objects, habits_of
from midspan.services.scheduler.conversation import conversation
from midspan.services.scheduler.thinking import MISTRAL_THINK, Tags
from midspan.shared.checkpoint import Checkpoint
from midspan.shared.errors import MidspanError
from midspan.shared.jobs import Request

SWITCHES = "enable_thinking", "thinking"
"""Qwen's name and DeepSeek's. Either sets both."""
OWN_VARIABLES = "messages", "tools", "add_generation_prompt"


def switch_of(request: Request) -> bool | None:
    """Whether the request wants thinking, if it says."""
    given = request.chat_template_kwargs or {}
    for name in SWITCHES:
        if not isinstance(given.get(name), bool | None):
            raise MidspanError(f"{name} must be true or false - at `$.chat_template_kwargs.{name}`", "invalid_request")
    return next((given[name] for name in SWITCHES if given.get(name) is not None), None)


class _Generation(Extension):
    """{% generation %} marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _sources(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, Any]:
    """The templates by name, from wherever a version of transformers put them."""
    if (default := checkpoint.text("chat_template.jinja")) is not None:
        return {"default": default, "tool_use": checkpoint.text("additional_chat_templates/tool_use.jinja")}
    if (source := config.get("chat_template")) is None:
        source = checkpoint.json("chat_template.json").get("chat_template")
    if isinstance(source, list):
        return {str(entry.get("name")): entry.get("template") for entry in source if isinstance(entry, dict)}
    return source if isinstance(source, dict) else {"default": source}


def _special_tokens(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, str]:
    written = [*checkpoint.json("special_tokens_map.json").items(), *config.items()]
    texts = ((name, token.get("content") if isinstance(token, dict) else token) for name, token in written)
    return {name: text for name, text in texts if name.endswith("_token") and text and isinstance(text, str)}


class _Compiled:
    """One of a checkpoint's templates. Raises TemplateError if it is broken."""

    def __init__(self, source: str, tokens: dict[str, str]) -> None:
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        jinja.filters["tojson"] = _to_json
        jinja.globals |= {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
        self._template, self._tokens = jinja.from_string(source), tokens
        self.knows_tools = "tools" in meta.find_undeclared_variables(jinja.parse(source))

    @cached_property
    def habits(self) -> Habits:
        return habits_of(lambda chat, tools: self.fill(chat, tools, {}, prompting=True))

    def fill(self, chat: Objects, tools: Objects | None, variables: dict[str, Any], prompting: bool) -> str:
        own = {"messages": chat, "tools": tools, "add_generation_prompt": prompting}
        return self._template.render(self._tokens | variables | own)


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, tags: Tags | None) -> None:
        config = checkpoint.json("tokenizer_config.json")
        sources, tokens = _sources(checkpoint, config), _special_tokens(checkpoint, config)
        source = sources.get("default")
        self._tags = tags
        self.knows_thinking = bool(tags and isinstance(source, str) and (tags.open in source or tags.close in source))
        """Some models that never think share a tokenizer with those that do."""
        # Mistral's templates take thinking as a part of the content, and write it between the tags.
        self._inlines = self.knows_thinking and tags == MISTRAL_THINK and "reasoning_content" not in str(source)

        def compiled(text: object) -> _Compiled | str:
            if text is None:
                others = ", ".join(name for name in sources if name != "default")
                return f"the model {checkpoint.model} has no chat template{others and f' named default, only {others}'}"
            if not isinstance(text, str) or not text.strip():
                return f"the chat template of {checkpoint.model} is empty, or is not text"
            try:
                return _Compiled(text, tokens)
            except TemplateError as error:
                return f"the chat template of {checkpoint.model} is broken ({error})"

        # Each is a template, or why there is none: that fails only the requests that need one.
        self._default = compiled(source)
        self._for_tools = compiled(own) if (own := sources.get("tool_use")) else self._default

    @property
    def habits(self) -> Habits:
        """Of the template for requests that offer tools."""
        return Habits() if isinstance(self._for_tools, str) else self._for_tools.habits

    def render(self, request: Request) -> str:
        template = self._for_tools if request.offered_tools else self._default
        if isinstance(template, str):
            raise MidspanError(f"{template}; send a prompt instead of messages", "invalid_request")
        variables, thinks, messages = _variables(request), switch_of(request), request.messages or []
        try:
            chat, tools = conversation(messages, request.offered_tools, template.knows_tools, template.habits)
            for turn in chat if self._inlines else ():
                if thought := turn.pop("reasoning_content", None):
                    turn["content"] = f"{MISTRAL_THINK.open}{thought}{MISTRAL_THINK.close}{turn['content'] or ''}"
            if request.continue_final_message:
                chat[-1]["content"] += (mark := uuid.uuid4().hex)
                text = template.fill(chat, tools, variables, prompting=False)
                return text[: text.index(mark)]
            text = template.fill(chat, tools, variables, prompting=True)
        except Exception as error:  # A template can raise whatever Python can.
            message = f"the chat template refused these messages: {error}"
            raise MidspanError(message[:500], "invalid_request") from None
        # R1's and QwQ's templates have no switch, and always open the thinking.
        if thinks is False and self._tags and text.rstrip().endswith(self._tags.open):
            return text + self._tags.close + self._tags.gap
        return text


def _variables(request: Request) -> dict[str, Any]:
    given = {name: value for name, value in (request.chat_template_kwargs or {}).items() if value is not None}
    for name in OWN_VARIABLES:
        if name in given:
            raise MidspanError(
                f"the request itself sets {name} - at `$.chat_template_kwargs.{name}`", "invalid_request"
            )
    return given if (thinks := switch_of(request)) is None else given | dict.fromkeys(SWITCHES, thinks)
