"""OpenTelemetry spans, recorded after the fact from times that are already known.

Only the gateway and the scheduler have a tracer. The workers send their times to the scheduler, so no stage ever
waits for a span, and the cloud needs no way to the collector.
"""

import os
import random
from typing import TYPE_CHECKING, Self

from midspan.shared.tracing.span import Context, Span

if TYPE_CHECKING:
    from midspan.shared.tracing.collector import Collector


class Tracer:
    def __init__(self, collector: "Collector | None" = None) -> None:
        self._collector = collector

    @classmethod
    def of(cls, endpoint: str | None) -> Self:
        """With no endpoint, here or in OTEL_* variables, it does nothing and loads nothing."""
        variables = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"
        has_endpoint = bool(endpoint) or any(map(os.getenv, variables))
        is_disabled = (
            os.getenv("OTEL_SDK_DISABLED", "").lower() == "true" or os.getenv("OTEL_TRACES_EXPORTER") == "none"
        )
        if is_disabled or not has_endpoint:
            return cls()
        from midspan.shared.tracing.collector import Collector

        return cls(Collector(endpoint))

    def begin(self, parent: Context | None) -> Context | None:
        """The context of a request's first span here. None when tracing is off, or the collector is down."""
        if not self._collector or not self._collector.reachable:
            return None
        trace_id = parent.trace_id if parent else random.randrange(1, 1 << 128)
        sampled = self._collector.samples(trace_id, parent)
        return Context(trace_id, 0, sampled).child()

    def record(self, span: Span) -> None:
        if self._collector and span.context.sampled:
            self._collector.send(span)

    def close(self) -> None:
        if self._collector:
            self._collector.close()
