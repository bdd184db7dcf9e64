"""What a file in `tool_calls/` says about one way to write tool calls."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from midspan.services.scheduler.text.formats.call_layout import CallLayout, Mark
from midspan.services.scheduler.text.scanning.call_reader import CallReader
from midspan.services.scheduler.text.scanning.scanner import Parser

MarkHistory: TypeAlias = Callable[[str, Collection[str], Mark], str | None]

PROBE_TOOL = "probe_tool"
PROBE_KEY = "probe_key"
"""A chat template is recognised by how it writes a call to this tool, with this argument."""


@dataclass(frozen=True, eq=False)
class ToolFormat:
    name: str
    signature: str
    """Text that a template of this format writes for the probe's call."""
    layout: CallLayout
    markers: tuple[str, ...]
    """The strings that are control tokens in this family's tokenizers."""
    wrappers: tuple[str, ...] = ()
    """Openers that are followed by a call in any format, or by a JSON list of calls."""
    parsers: Mapping[str, Callable[[CallReader], Parser[bool]]] = field(default_factory=dict)
    """Openers, each with the parser of what follows it. A wrapper's runs only if no other call begins there."""
    closers: tuple[str, ...] = ()
    """What may follow a call, and is dropped."""
    rewrite_call_id: Callable[[str], str] | None = None
    """For a template that takes only some ids."""
    mark_history: MarkHistory | None = None
    """As `CallLayout.mark_history`, for a model that writes its own calls in another way than `layout`."""
