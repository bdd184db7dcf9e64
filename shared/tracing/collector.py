"""Exports spans to a collector through OpenTelemetry's SDK, which reads the OTEL_* variables."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from functools import cache

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from midspan.shared.protocol.errors import MidspanError
from midspan.shared.tracing.span import Context, Span

log = logging.getLogger(__name__)

PAUSE_SECONDS = 10.0
"""After an export has failed, new requests go untraced for this long."""
CLOSING_SECONDS = 2.0
DEFAULTS = {"OTEL_BSP_SCHEDULE_DELAY": "1000", "OTEL_BSP_MAX_QUEUE_SIZE": "16384", "OTEL_EXPORTER_OTLP_TIMEOUT": "2"}
_SCOPE = InstrumentationScope("midspan")
_UNSET = trace.Status()


class _Exporter(OTLPSpanExporter):
    failed_at: float | None = None

    @property
    def paused(self) -> bool:
        return self.failed_at is not None and time.monotonic() - self.failed_at < PAUSE_SECONDS

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if self.paused:
            return SpanExportResult.FAILURE
        result = super().export(spans)
        if result == SpanExportResult.FAILURE and self.failed_at is None:
            log.warning("the trace collector does not take spans over OTLP/HTTP; tracing pauses until it does")
        self.failed_at = time.monotonic() if result == SpanExportResult.FAILURE else None
        return result


class Collector:
    def __init__(self, endpoint: str | None) -> None:
        for name, value in DEFAULTS.items():
            os.environ.setdefault(name, value)
        # The exporter would log each retry.
        logging.getLogger("opentelemetry.exporter").setLevel(logging.CRITICAL)
        if endpoint:
            endpoint = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        try:
            self._exporter = _Exporter(endpoint)
            self._processor = BatchSpanProcessor(self._exporter)
            self._sampler = TracerProvider(shutdown_on_exit=False).sampler
        except ValueError as error:
            raise MidspanError(f"an OTEL_* variable is wrong: {error}") from None

    @property
    def reachable(self) -> bool:
        return not self._exporter.paused

    def samples(self, trace_id: int, parent: Context | None) -> bool:
        parent_context = None
        if parent:
            parent_context = trace.set_span_in_context(trace.NonRecordingSpan(_converted(parent, remote=True)))
        result = self._sampler.should_sample(parent_context, trace_id, "request")
        return result.decision == Decision.RECORD_AND_SAMPLE

    def send(self, span: Span) -> None:
        """A tracer's own spans would cost several times as much, for a context and hooks that are not used here."""
        self._processor.on_end(
            ReadableSpan(
                span.name,
                _converted(span.context),
                _converted(span.parent) if span.parent else None,
                _resource(span.service),
                span.attributes,
                links=[trace.Link(_converted(link)) for link in span.links],
                kind=trace.SpanKind.SERVER if span.serves else trace.SpanKind.INTERNAL,
                status=trace.Status(trace.StatusCode.ERROR, span.error) if span.error else _UNSET,
                # Jaeger rounds a start and a length apart, and takes a child that then ends late for clock skew.
                start_time=span.began // 1000 * 1000,
                end_time=span.ended // 1000 * 1000,
                instrumentation_scope=_SCOPE,
            )
        )

    def close(self) -> None:
        closing = threading.Thread(target=self._processor.shutdown, daemon=True)
        closing.start()
        closing.join(CLOSING_SECONDS)


def _converted(context: Context, remote: bool = False) -> trace.SpanContext:
    return trace.SpanContext(context.trace_id, context.span_id, remote, trace.TraceFlags(context.sampled))


@cache
def _resource(service: str) -> Resource:
    return Resource.create({"service.name": f"{os.environ.get('OTEL_SERVICE_NAME') or 'midspan'}-{service}"})
