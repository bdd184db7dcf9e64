"""Reads a caller's W3C `traceparent` header. Only the gateway and the scheduler do, so no client needs the library."""

from opentelemetry.trace import get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from midspan.shared.tracing.span import Context


def parse_traceparent(header: str | None) -> Context | None:
    """Returns None for a missing or invalid header, and the request then starts a new trace, as the W3C asks."""
    extracted = TraceContextTextMapPropagator().extract({"traceparent": header})
    parent = get_current_span(extracted).get_span_context()
    if not parent.is_valid:
        return None
    return Context(parent.trace_id, parent.span_id, parent.trace_flags.sampled)
