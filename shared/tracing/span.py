"""A span, and the W3C trace context that names it."""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

Attributes: TypeAlias = Mapping[str, int | float | str | Sequence[str]]


class Context(NamedTuple):
    """Names one span. A caller's tracestate and baggage are free text, and are not kept."""

    trace_id: int
    span_id: int
    sampled: bool = True

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id:032x}-{self.span_id:016x}-{self.sampled:02x}"

    def child(self) -> "Context":
        return Context(self.trace_id, random.getrandbits(64) or 1, self.sampled)


class Span(NamedTuple):
    service: str
    name: str
    context: Context
    parent: Context | None
    began: int
    ended: int
    """Like `began`, in nanoseconds of Unix time."""
    attributes: Attributes | None = None
    links: Sequence[Context] = ()
    error: str | None = None
    serves: bool = False
    """Whether it stands for a whole request to its service."""
