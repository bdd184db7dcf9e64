"""OpenTelemetry spans, with their context carried in NATS headers. With no endpoint it all costs nothing."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.trace import Span

Headers = dict[str, str]


class Trace:
    """An open span, or nothing when tracing is off."""

    def __init__(self, span: "Span | None" = None, headers: Headers | None = None) -> None:
        self._span = span
        self.headers = headers

    def end(self, attributes: Mapping[str, int | str] = {}, error: str | None = None) -> None:
        if self._span:
            from opentelemetry.trace import StatusCode

            self._span.set_attributes(attributes)
            if error:
                self._span.set_status(StatusCode.ERROR, error)
            self._span.end()


_OFF = Trace()


class Tracer:
    def __init__(self, service: str, endpoint: str | None) -> None:
        self._provider = None
        if endpoint:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
            resource = Resource.create({"service.name": f"midspan-{service}"})
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=2)))
            self._tracer = self._provider.get_tracer("midspan")

    def start(self, name: str, parent: Headers | None, others: Sequence[Headers | None] = ()) -> Trace:
        """`others` are further requests that the span works for."""
        if not self._provider:
            return _OFF
        from opentelemetry.trace import Link, get_current_span, set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        propagator = TraceContextTextMapPropagator()
        links = [
            Link(get_current_span(propagator.extract(_ids(other))).get_span_context()) for other in others if other
        ]
        span = self._tracer.start_span(name, propagator.extract(_ids(parent)), links=links)
        headers: Headers = {}
        propagator.inject(headers, set_span_in_context(span))
        return Trace(span, headers)

    def close(self) -> None:
        if self._provider:
            self._provider.shutdown()


def _ids(headers: Headers | None) -> Headers:
    """A caller's tracestate and baggage are free text, which must not travel on to the cloud."""
    return {key.lower(): value for key, value in (headers or {}).items() if key.lower() == "traceparent"}
