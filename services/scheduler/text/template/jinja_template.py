"""One chat template, compiled so that it marks the control tokens that it writes.

It is a stranger's code, so it runs in Jinja's sandbox.
"""

import json
import re
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cached_property
from itertools import count, product
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from midspan.services.scheduler.text.formats.tool_format import Objects
from midspan.services.scheduler.text.template.capabilities import TemplateCapabilities, probe_capabilities, probe_chat
from midspan.services.scheduler.text.template.image_parts import with_content_parts
from midspan.services.scheduler.text.template.variables import THINKING_SWITCHES, TOOLS_VARIABLES
from midspan.services.scheduler.text.tokens.control_tokens import END, MARK, ControlTokens, unmarked

_SITE = "\ud802"
_PROBE_ANSWER = "probe_answer"
_PROBE_CHAT = [
    {"role": "user", "content": "Try it."},
    {"role": "assistant", "content": _PROBE_ANSWER},
    {"role": "user", "content": "Again."},
]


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


class JinjaTemplate:
    """Raises TemplateError if it is broken."""

    def __init__(
        self, source: str, named_tokens: dict[str, str], controls: ControlTokens, takes_parts: bool = False
    ) -> None:
        self._takes_parts = takes_parts
        self._source = source
        self._controls = controls
        self._tokens = {name: controls.mark(text) for name, text in named_tokens.items()}
        self._jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        self._jinja.filters["tojson"] = _to_json
        self._jinja.globals["raise_exception"] = _raise
        self._jinja.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        self.variables = meta.find_undeclared_variables(self._jinja.parse(source))
        """The variables that the template reads."""
        self.tools_variable = next((name for name in TOOLS_VARIABLES if name in self.variables), None)

        # Some templates build a token, as in '<|' + role + '|>'. Others write '<' + key + '>' around a schema's keys,
        # which must stay text. So each such place gets a number, and those that make a token of harmless chats a mark.
        self._template = self._compile(lambda site: f"{_SITE}{site}{END}")
        builders = {site for text in self._render_probes() for site in self._builders(text)}
        self._template = self._compile(lambda site: MARK if site in builders else "")
        self.builds_tokens = bool(builders)
        """Whether it puts control tokens together from pieces, such as a role."""

    def _compile(self, at_site: Callable[[int], str]) -> Template:
        tree = self._jinja.parse(self._source)
        sites = count()
        for node in tree.find_all((nodes.Const, nodes.TemplateData)):
            field = "value" if isinstance(node, nodes.Const) else "data"
            literal = getattr(node, field)
            if isinstance(literal, str):
                setattr(node, field, self._controls.mark(literal, lambda: at_site(next(sites))))
        return self._jinja.from_string(tree)

    def _render_probes(self) -> Iterator[str]:
        chats: list[tuple[Objects, Objects | None]] = [
            (_PROBE_CHAT, None),
            ([{"role": "system", "content": "Be brief."}, *_PROBE_CHAT], None),
            *(probe_chat(null, string, calls=1) for null, string in product((False, True), repeat=2)),
        ]
        for (chat, tools), thinks in product(chats, (False, True)):
            yield self._try_to_fill(chat, tools, dict.fromkeys(THINKING_SWITCHES, thinks), add_generation_prompt=True)

    def _builders(self, text: str) -> Iterator[int]:
        """The numbered places in a rendered probe at which a control token begins."""
        first, *rest = re.split(f"{_SITE}(\\d+){END}", text)
        plain = first + "".join(rest[1::2])
        start = len(first)
        for site, following in zip(rest[::2], rest[1::2], strict=True):
            if self._controls.token_at(plain, start):
                yield int(site)
            start += len(following)

    def _try_to_fill(
        self, chat: Objects, tools: Objects | None, variables: dict[str, Any], add_generation_prompt: bool
    ) -> str:
        try:
            return self.fill(chat, tools, variables, add_generation_prompt)
        except Exception:  # A template can raise whatever Python can.
            return ""

    def fill(self, chat: Objects, tools: Objects | None, variables: dict[str, Any], add_generation_prompt: bool) -> str:
        if self._takes_parts:
            chat = with_content_parts(chat)
        own = {"messages": chat, "tools": tools, "add_generation_prompt": add_generation_prompt}
        if tools and self.tools_variable:
            own[self.tools_variable] = tools
        return self._template.render(self._tokens | variables | own)

    @cached_property
    def capabilities(self) -> TemplateCapabilities:
        return probe_capabilities(
            lambda chat, tools: unmarked(self._try_to_fill(chat, tools, {}, add_generation_prompt=True)), self._source
        )

    def turn_endings(self) -> Iterator[str]:
        """What it writes right after an answer, both at the end of a chat and before the next turn."""
        for chat in (_PROBE_CHAT[:2], _PROBE_CHAT):
            text = unmarked(self._try_to_fill(chat, None, {}, add_generation_prompt=False))
            after = text.partition(_PROBE_ANSWER)[2].lstrip()
            if token := self._controls.token_at(after, 0):
                yield token
            elif spelt_out := re.match(r"<\|\w+\|>", after):
                yield spelt_out[0]
