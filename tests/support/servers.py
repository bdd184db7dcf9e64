"""Small servers on loopback."""

import contextlib
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@contextlib.contextmanager
def _serving(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server.server_address[1]
    finally:
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def http_server(answer):
    """answer(method, path, body) gives (status, headers, body). Yields the base URL."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answer(self.command, self.path, sent)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = do_POST = respond

        def log_message(self, *_):
            pass

    with _serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as port:
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def collector(forward=None):
    """An OTLP/HTTP collector. Yields its URL and the spans so far, each also given to `forward` as part of a list."""
    spans = []

    def attributes(holder):
        return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in holder.attributes}

    def answer(_method, path, body):
        assert path == "/v1/traces"
        batch = [
            SimpleNamespace(
                resource=(resource := attributes(group.resource)),
                service=resource["service.name"],
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                began=span.start_time_unix_nano,
                ended=span.end_time_unix_nano,
                attributes=attributes(span),
                links={link.span_id.hex() for link in span.links},
                error=span.status.message,
            )
            for group in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
        if forward:
            forward(batch)
        spans.extend(batch)
        return 200, {}, b""

    with http_server(answer) as url:
        yield url, spans


@contextlib.contextmanager
def recording_relay(target_port):
    """Yields the relay's port, and for each connection all the bytes that the target sent."""
    recordings = []

    def pump(source, sink, recording):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                recording += data
                sink.sendall(data)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", target_port)) as target:
                recordings.append(recording := bytearray())
                threading.Thread(target=pump, args=(target, self.request, recording), daemon=True).start()
                pump(self.request, target, bytearray())

    with _serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)) as port:
        yield port, recordings
