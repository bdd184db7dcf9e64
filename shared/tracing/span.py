"""A span, and the W3C trace context that names it."""

import random
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self, TypeAlias

Attributes: TypeAlias = Mapping[str, int | float | str | Sequence[str]]
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")


class Context(NamedTuple):
    """Names one span. A caller's tracestate and baggage are free text, and are not kept."""

    trace_id: int
    span_id: int
    sampled: bool = True

    @classmethod
    def parse(cls, traceparent: object) -> Self | None:
        """A header that is not valid starts a new trace, as the W3C asks."""
        if not (found := _TRACEPARENT.fullmatch(str(traceparent).strip())):
            return None
        trace_id, span_id, flags = (int(part, 16) for part in found.groups()[:3])
        return cls(trace_id, span_id, bool(flags & 1)) if trace_id and span_id else None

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
    attributes: Attributes | None = None
    links: Sequence[Context] = ()
    error: str | None = None
    serves: bool = False
    """It stands for a whole request to its service."""
