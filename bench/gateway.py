"""Midspan through its HTTP gateway as a contender, which shows what the gateway costs."""

import asyncio
import time
from collections.abc import Sequence

import msgspec

from midspan.bench.cases import Case, Sample
from midspan.launcher.cluster import Cluster
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.split.deployment import Deployment


class Http:
    """Streams /v1/completions and decodes each event. An event is not one token, so only the total is timed."""

    def __init__(self, cluster: Cluster, deployment: Deployment) -> None:
        self._address = cluster.settings.http_address
        self._vocab_size = deployment.config.vocab_size

    def variants(self, case: Case) -> Sequence[str]:
        return [""] if case.kind in ("streams", "prefill") else []

    def run(self, case: Case, variant: str) -> Sample:
        seconds = asyncio.run(self._time_streams(case))
        return Sample(case.rate(0, seconds))

    async def _time_streams(self, case: Case) -> float:
        prompts = case.prompts(self._vocab_size)
        began = time.perf_counter()
        await asyncio.gather(*(self._stream(case, prompt) for prompt in prompts))
        return time.perf_counter() - began

    async def _stream(self, case: Case, prompt: list[int]) -> None:
        request = {
            "prompt": prompt,
            "max_tokens": case.new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body = msgspec.json.encode(request)
        reader, writer = await asyncio.open_connection(*self._address)
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n")
        writer.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        usage = None
        async for line in reader:
            if line.startswith(b"data: {"):
                usage = msgspec.json.decode(line.removeprefix(b"data: ")).get("usage")
        writer.close()
        if not usage or usage["completion_tokens"] != case.new_tokens:
            raise MidspanError(f"in {case.name}, a stream through the gateway did not reach its end")
