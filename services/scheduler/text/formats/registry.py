"""Finds the formats, which are the files in `tool_calls/` and `reasoning/`, and says which of them a model has."""

import importlib
import pkgutil
from functools import cache
from types import ModuleType
from typing import Any

from tokenizers import Tokenizer

from midspan.services.scheduler.text.formats import reasoning, tool_calls
from midspan.services.scheduler.text.formats.reasoning_format import ReasoningFormat
from midspan.services.scheduler.text.formats.tool_calls.hermes import HERMES
from midspan.services.scheduler.text.formats.tool_format import ToolFormat

DEFAULT_TOOL_FORMAT = HERMES
"""For a template that writes no calls, or writes them in no format that is known."""


def _formats_in(package: ModuleType) -> tuple[Any, ...]:
    names = [module.name for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")]
    return tuple(one for name in names for one in importlib.import_module(name).FORMATS)


@cache
def tool_formats() -> tuple[ToolFormat, ...]:
    return _formats_in(tool_calls)


@cache
def reasoning_formats() -> tuple[ReasoningFormat, ...]:
    return _formats_in(reasoning)


@cache
def tool_markers() -> tuple[str, ...]:
    return tuple(dict.fromkeys(marker for one in tool_formats() for marker in one.markers))


def tool_format_of(probe: str) -> ToolFormat:
    """`probe` is what a template wrote for the probe's call. The most specific signature in it wins.

    One with a marker is more specific than one of plain JSON, and after that a longer one is.
    """

    def specificity(candidate: ToolFormat) -> tuple[bool, int]:
        has_marker = any(marker in candidate.signature for marker in candidate.markers)
        return has_marker, len(candidate.signature)

    candidates = [one for one in tool_formats() if one.signature in probe]
    return max(candidates, key=specificity, default=DEFAULT_TOOL_FORMAT)


def reasoning_format_of(tokenizer: Tokenizer, template: str) -> ReasoningFormat | None:
    """Of two formats that fit, one with a signature wins, and then one whose tags the template's source names."""
    candidates = [
        one
        for one in reasoning_formats()
        if one.signature in template and all(tokenizer.token_to_id(marker) is not None for marker in one.markers)
    ]
    return max(candidates, key=lambda one: (bool(one.signature), one.occurs_in(template)), default=None)
