"""OpenTelemetry spans, recorded after the fact from times that are already known.

Only the gateway and the scheduler have a tracer. The workers send their times to the scheduler, so no stage ever
waits for a span, and the cloud needs no way to the collector.
"""

import os
import random
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias

if TYPE_CHECKING:
    from midspan.shared.collector import Collector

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


class Tracer:
    def __init__(self, collector: "Collector | None" = None) -> None:
        self._collector = collector

    @classmethod
    def of(cls, endpoint: str | None) -> Self:
        """With no endpoint, here or in OTEL_* variables, it does nothing and loads nothing."""
        variable = os.environ.get
        named = endpoint or variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or variable("OTEL_EXPORTER_OTLP_ENDPOINT")
        if (
            not named
            or variable("OTEL_SDK_DISABLED", "").lower() == "true"
            or variable("OTEL_TRACES_EXPORTER") == "none"
        ):
            return cls()
        from midspan.shared.collector import Collector

        return cls(Collector(endpoint))

    def begin(self, parent: Context | None) -> Context | None:
        """The context of a request's first span here. None when tracing is off, or the collector is down."""
        if not self._collector or not self._collector.reachable:
            return None
        trace_id = parent.trace_id if parent else random.getrandbits(128) or 1
        return Context(trace_id, 0, self._collector.samples(trace_id, parent)).child()

    def record(self, span: Span) -> None:
        if self._collector and span.context.sampled:
            self._collector.send(span)

    def close(self) -> None:
        if self._collector:
            self._collector.close()
