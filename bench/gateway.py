"""What the gateway and tracing cost: Midspan's own cluster, with each of them in the way."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec

from midspan.bench.cases import Case, Sample
from midspan.launcher.cluster import Cluster
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.split.deployment import Deployment


class Http:
    """Streams /v1/completions and decodes each event. A chunk is text, not a token, so only whole times count."""

    def __init__(self, cluster: Cluster, deployment: Deployment) -> None:
        self._address = cluster.settings.http_address
        self._vocabulary = deployment.config.vocab_size

    def variants(self, case: Case) -> Sequence[str]:
        return [""] if case.kind in ("streams", "prefill") else []

    def run(self, case: Case, variant: str) -> Sample:
        async def stream_all() -> float:
            prompts, began = case.prompts(self._vocabulary), time.perf_counter()
            await asyncio.gather(*(self._stream(case, prompt) for prompt in prompts))
            return time.perf_counter() - began

        return Sample(case.rate(0, asyncio.run(stream_all())))

    async def _stream(self, case: Case, prompt: list[int]) -> None:
        options = {"max_tokens": case.new_tokens, "temperature": 0, "ignore_eos": True}
        body = msgspec.json.encode(
            {"prompt": prompt, **options, "stream": True, "stream_options": {"include_usage": True}}
        )
        reader, writer = await asyncio.open_connection(*self._address)
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n")
        writer.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        usage = None
        async for line in reader:
            if line.startswith(b"data: {"):
                usage = msgspec.json.decode(line[6:]).get("usage")
        writer.close()
        if not usage or usage["completion_tokens"] != case.new_tokens:
            raise MidspanError(f"in {case.name}, a stream through the gateway did not reach its end")


class _Sink(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        """It would write a line for each batch."""


@contextlib.contextmanager
def span_sink() -> Iterator[str]:
    """The URL of a collector that takes spans and drops them."""
    with HTTPServer(("127.0.0.1", 0), _Sink) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
