"""Clients of the job API."""

import asyncio
import base64
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Sequence
from typing import Any, Self, TypeVar

import msgspec

from midspan.shared.clients.nats_transport import Broker, NatsTransport
from midspan.shared.clients.transport import Transport, answer_in
from midspan.shared.protocol import jobs, stored
from midspan.shared.protocol.addresses import is_http
from midspan.shared.protocol.jobs import Embeddings, Preview, Ranking, Reply
from midspan.shared.protocol.stored import State

T = TypeVar("T")

RECOVERY_SECONDS = 120.0


class AsyncClient:
    """Connects on first use. `url` is a broker's, as nats://HOST:PORT, or a gateway's, as https://HOST:PORT.

    It defaults to `MIDSPAN_URL`, to `MIDSPAN_NATS_URL`, then to 127.0.0.1 on `MIDSPAN_NATS_PORT` or 4222.
    `api_key` defaults to `MIDSPAN_API_KEY`. An http:// address beyond loopback needs `allow_plain_http`.
    A job that has been sent waits for up to `recovery_timeout` seconds for a broker that has gone.
    """

    transport: Transport

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        recovery_timeout: float = RECOVERY_SECONDS,
        allow_plain_http: bool = False,
    ) -> None:
        local = f"nats://127.0.0.1:{os.environ.get('MIDSPAN_NATS_PORT') or 4222}"
        url = url or os.environ.get("MIDSPAN_URL") or os.environ.get("MIDSPAN_NATS_URL") or local
        api_key = api_key or os.environ.get("MIDSPAN_API_KEY")
        if is_http(url):
            from midspan.shared.clients.http_transport import HttpTransport

            self.transport = HttpTransport(url, api_key, allow_plain_http)
        else:
            self.transport = NatsTransport(Broker(url, api_key), recovery_timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Leaving a `with` block does this too."""
        await self.transport.close()

    async def generate(self, prompt: str | None = None, **options: Any) -> Reply:
        """The whole answer. Raises MidspanError if the job fails."""
        (reply,) = [reply async for reply in self.transport.replies({"prompt": prompt, **options})]
        return reply

    def stream(self, prompt: str | None = None, **options: Any) -> AsyncGenerator[Reply, None]:
        """The answer in deltas. Closing the generator early cancels the job."""
        return self.transport.replies({"prompt": prompt, **options, "stream": True})

    async def submit(self, prompt: str | None = None, **options: Any) -> str:
        """Stores a job, and returns its id. With the same `id` and request, it is safe to call again."""
        answer = await self._ask(jobs.SUBMIT, {"prompt": prompt, **options})
        return str(answer["id"])

    async def result(self, id: str) -> Reply | None:
        """A submitted job's answer, or None while it has none. Raises MidspanError if the job failed."""
        reply = msgspec.json.decode(await self.transport.ask(jobs.RESULT, {"id": id}), type=Reply)
        if reply.error:
            raise reply.error.as_error()
        return reply if reply.finished else None

    async def states(self, ids: Sequence[str]) -> list[State]:
        """What has become of each of these submitted jobs, without their results."""
        states: list[State] = []
        for start in range(0, len(ids), stored.MAX_STATES):
            answer = await self._ask(stored.STATES, {"ids": ids[start : start + stored.MAX_STATES]})
            states += answer["states"]
        return states

    async def delete(self, id: str) -> bool:
        """Erases a submitted job and its result, and stops it if it has not ended. False if there is no such job."""
        answer = await self._ask(jobs.DELETE, {"id": id})
        return bool(answer["deleted"])

    async def cancel(self, id: str) -> bool:
        """False if there is no such job."""
        answer = await self._ask(jobs.CANCEL, {"id": id})
        return bool(answer["cancelled"])

    async def preview(self, text: str, *, hide: Sequence[str] | None = None) -> Preview:
        """The text as the cloud would read it, and what was replaced in it."""
        return msgspec.convert(await self._ask(jobs.PREVIEW, {"text": text, "hide": hide}), Preview)

    async def tokenize(
        self, prompt: str | None = None, *, add_special_tokens: bool | None = None, **options: Any
    ) -> list[int]:
        """The tokens of the prompt that `generate` would make of these, before any pseudonyms."""
        body = {"request": {"prompt": prompt, **options}, "add_special_tokens": add_special_tokens}
        return list((await self._ask(jobs.TOKENIZE, body))["token_ids"])

    async def detokenize(self, token_ids: Sequence[int], *, model: str | None = None) -> str:
        """The text of these tokens, with control tokens spelt out."""
        return str((await self._ask(jobs.DETOKENIZE, {"token_ids": token_ids, "model": model}))["text"])

    async def embed(
        self,
        input: str | Sequence[str],
        *,
        model: str | None = None,
        dimensions: int | None = None,
        encoding_format: str | None = None,
    ) -> Embeddings:
        """A vector for each text, from `--embedding-model`."""
        # Floats cross in base64 too, which takes a quarter of the bytes.
        wants_floats = encoding_format in (None, "float")
        on_the_wire = "base64" if wants_floats else encoding_format
        body = {"input": input, "model": model, "dimensions": dimensions, "encoding_format": on_the_wire}
        reply = msgspec.convert(await self._ask(jobs.EMBED, body), Embeddings)
        if wants_floats:
            reply.embeddings = [jobs.floats_in(base64.b64decode(str(one))) for one in reply.embeddings]
        return reply

    async def rerank(
        self, query: str, documents: Sequence[str], *, model: str | None = None, top_n: int | None = None
    ) -> Ranking:
        """The documents' indices and scores from `--rerank-model`, the best first."""
        body = {"query": query, "documents": documents, "model": model, "top_n": top_n}
        return msgspec.convert(await self._ask(jobs.RERANK, body), Ranking)

    async def status(self) -> dict[str, Any]:
        """The fields of `Status`."""
        return await self._ask(jobs.STATUS, {})

    async def _ask(self, subject: str, body: dict[str, Any]) -> dict[str, Any]:
        return answer_in(await self.transport.ask(subject, body))


class Client:
    """`AsyncClient` for code without an event loop. Threads may share one."""

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        recovery_timeout: float = RECOVERY_SECONDS,
        allow_plain_http: bool = False,
    ) -> None:
        self._client = AsyncClient(
            url, api_key=api_key, recovery_timeout=recovery_timeout, allow_plain_http=allow_plain_http
        )
        # A loop of its own keeps the connection alive between calls.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Leaving a `with` block does this too."""
        if not self._loop.is_closed():
            self._wait(self._loop.shutdown_asyncgens())
            self._wait(self._client.close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def generate(self, prompt: str | None = None, **options: Any) -> Reply:
        """The whole answer. Raises MidspanError if the job fails."""
        return self._wait(self._client.generate(prompt, **options))

    def stream(self, prompt: str | None = None, **options: Any) -> Generator[Reply, None, None]:
        """The answer in deltas. Closing the generator early cancels the job."""
        replies = self._client.stream(prompt, **options)
        reading = asyncio.Lock()

        async def advance() -> Reply | None:
            async with reading:
                return await anext(replies, None)

        async def finish() -> None:
            async with reading:  # An interrupted read unwinds first.
                await replies.aclose()

        try:
            while reply := self._wait(advance()):
                yield reply
        finally:
            if self._thread.is_alive():
                self._wait(finish())

    def submit(self, prompt: str | None = None, **options: Any) -> str:
        """Stores a job, and returns its id. With the same `id` and request, it is safe to call again."""
        return self._wait(self._client.submit(prompt, **options))

    def result(self, id: str) -> Reply | None:
        """A submitted job's answer, or None while it has none. Raises MidspanError if the job failed."""
        return self._wait(self._client.result(id))

    def states(self, ids: Sequence[str]) -> list[State]:
        """What has become of each of these submitted jobs, without their results."""
        return self._wait(self._client.states(ids))

    def delete(self, id: str) -> bool:
        """Erases a submitted job and its result, and stops it if it has not ended. False if there is no such job."""
        return self._wait(self._client.delete(id))

    def cancel(self, id: str) -> bool:
        """False if there is no such job."""
        return self._wait(self._client.cancel(id))

    def preview(self, text: str, *, hide: Sequence[str] | None = None) -> Preview:
        """The text as the cloud would read it, and what was replaced in it."""
        return self._wait(self._client.preview(text, hide=hide))

    def tokenize(
        self, prompt: str | None = None, *, add_special_tokens: bool | None = None, **options: Any
    ) -> list[int]:
        """The tokens of the prompt that `generate` would make of these, before any pseudonyms."""
        return self._wait(self._client.tokenize(prompt, add_special_tokens=add_special_tokens, **options))

    def detokenize(self, token_ids: Sequence[int], *, model: str | None = None) -> str:
        """The text of these tokens, with control tokens spelt out."""
        return self._wait(self._client.detokenize(token_ids, model=model))

    def embed(
        self,
        input: str | Sequence[str],
        *,
        model: str | None = None,
        dimensions: int | None = None,
        encoding_format: str | None = None,
    ) -> Embeddings:
        """A vector for each text, from `--embedding-model`."""
        return self._wait(
            self._client.embed(input, model=model, dimensions=dimensions, encoding_format=encoding_format)
        )

    def rerank(
        self, query: str, documents: Sequence[str], *, model: str | None = None, top_n: int | None = None
    ) -> Ranking:
        """The documents' indices and scores from `--rerank-model`, the best first."""
        return self._wait(self._client.rerank(query, documents, model=model, top_n=top_n))

    def status(self) -> dict[str, Any]:
        """The fields of `Status`."""
        return self._wait(self._client.status())

    def _wait(self, call: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()
