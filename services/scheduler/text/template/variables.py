"""A request's `chat_template_kwargs`, checked against the variables that the template reads."""

from collections.abc import Collection
from typing import Any

from midspan.shared.protocol.errors import invalid
from midspan.shared.protocol.jobs import Request

OWN_VARIABLES = "messages", "tools", "add_generation_prompt"
TOOLS_VARIABLES = "tools", "xml_tools"
"""The tools go in the first of these that a template reads. The second is SmolLM3's."""
THINKING_SWITCHES = "enable_thinking", "thinking"
"""Qwen's name and DeepSeek's. Either sets both."""
THINKING_VARIABLES = *THINKING_SWITCHES, "reasoning_effort"
"""Clients send these to any model, so they pass where the template does not read them."""


def wants_thinking(request: Request) -> bool | None:
    """None if the request does not say."""
    given = request.chat_template_kwargs or {}
    values: set[bool] = set()
    for name in THINKING_SWITCHES:
        value = given.get(name)
        if isinstance(value, bool):
            values.add(value)
        elif value is not None:
            raise invalid(f"{name} must be true or false", f"chat_template_kwargs.{name}")
    if len(values) > 1:
        raise invalid("enable_thinking and thinking are one switch", "chat_template_kwargs.thinking")
    return values.pop() if values else None


def template_variables(request: Request, read_by_template: Collection[str]) -> dict[str, Any]:
    variables = {name: value for name, value in (request.chat_template_kwargs or {}).items() if value is not None}
    for name in variables:
        field = f"chat_template_kwargs.{name[:100]}"
        if name in OWN_VARIABLES or (name in TOOLS_VARIABLES and request.offered_tools):
            raise invalid(f"the request itself sets {name}", field)
        if name not in read_by_template and name not in THINKING_VARIABLES:
            raise invalid("the model's chat template does not read this variable", field)
    thinks = wants_thinking(request)
    if thinks is not None:
        variables |= dict.fromkeys(THINKING_SWITCHES, thinks)
    return variables
