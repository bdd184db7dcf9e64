"""A checkpoint's chat template. It is a stranger's code, so it runs in Jinja's sandbox."""

import json
import uuid
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from midspan.services.scheduler.conversation import conversation
from midspan.shared.checkpoint import Checkpoint
from midspan.shared.errors import MidspanError
from midspan.shared.jobs import Request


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


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.json("tokenizer_config.json")
        source = checkpoint.text("chat_template.jinja") or config.get("chat_template")
        if isinstance(source, list):
            named = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
            source = named.get("default")
        special = checkpoint.json("special_tokens_map.json") | {key: value for key, value in config.items() if value}
        self._tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in special.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        # Plain prompts need no template, so a missing or broken one fails only the requests that do.
        self._template: Template | None = None
        self._problem = f"the model {checkpoint.model} has no chat template"
        if isinstance(source, str):
            jinja = ImmutableSandboxedEnvironment(
                trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
            )
            jinja.filters["tojson"] = _to_json
            jinja.globals |= {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
            try:
                self._template = jinja.from_string(source)
                self._knows_tools = "tools" in meta.find_undeclared_variables(jinja.parse(source))
            except TemplateError as error:
                self._problem = f"the chat template of {checkpoint.model} is broken ({error})"

    def render(self, request: Request) -> str:
        if not self._template:
            raise MidspanError(f"{self._problem}; send a prompt instead of messages", "invalid_request")
        try:
            chat, tools = conversation(request.messages or [], request.offered_tools, self._knows_tools)
            if going_on := bool(request.continue_final_message):
                chat[-1]["content"] += (mark := uuid.uuid4().hex)
            text = self._template.render(messages=chat, add_generation_prompt=not going_on, tools=tools, **self._tokens)
            return text[: text.index(mark)] if going_on else text
        except Exception as error:  # A template can raise whatever Python can.
            message = f"the chat template refused these messages: {error}"
            raise MidspanError(message[:500], "invalid_request") from None
