"""The stand-in for Jaeger's image. conda-forge's Jaeger is older than OTLP, so spans reach it in Zipkin's form."""

import json
import signal
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

OTLP_PORT = 4318
ZIPKIN_ADDRESS = "127.0.0.1:9411"


def zipkin_spans(export: ExportTraceServiceRequest) -> Iterator[dict[str, object]]:
    for group in export.resource_spans:
        (service,) = (one.value.string_value for one in group.resource.attributes if one.key == "service.name")
        for scope in group.scope_spans:
            for span in scope.spans:
                yield {
                    "traceId": span.trace_id.hex(),
                    "id": span.span_id.hex(),
                    "parentId": span.parent_span_id.hex() or None,
                    "name": span.name,
                    "timestamp": span.start_time_unix_nano // 1000,
                    "duration": (span.end_time_unix_nano - span.start_time_unix_nano) // 1000,
                    "localEndpoint": {"serviceName": service},
                }


class Converter(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        if self.path != "/v1/traces":
            self.send_error(404)
            return
        export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(list(zipkin_spans(export))).encode()
        url = f"http://{ZIPKIN_ADDRESS}/api/v2/spans"
        urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"})).close()
        self.send_response(200)
        self.end_headers()


if __name__ == "__main__":
    # A container's first process ignores every signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    jaeger = Path(__file__).with_name("jaeger-all-in-one")
    subprocess.Popen([jaeger, f"--collector.zipkin.host-port={ZIPKIN_ADDRESS}", "--log-level=error"])
    HTTPServer(("", OTLP_PORT), Converter).serve_forever()
