"""One request to generate, in any dialect: from its body to its last byte, or until the caller hangs up."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from midspan.services.gateway.catalogue import Catalogue
from midspan.services.gateway.dialect import Dialect, Json
from midspan.services.gateway.event_stream import EventStream
from midspan.services.gateway.guard import Guard
from midspan.services.gateway.metrics import Metrics
from midspan.shared.clients.client import AsyncClient
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Reply
from midspan.shared.tracing.propagation import parse_traceparent
from midspan.shared.tracing.span import Attributes, Context, Span
from midspan.shared.tracing.tracer import Tracer

HUNG_UP = 499
"""The status that metrics and spans give a request whose caller left."""
_RETRY_SOON = {"retry-after": "1"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: _RETRY_SOON, 503: _RETRY_SOON, 529: _RETRY_SOON}


def json_response(body: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, _HEADERS.get(status), "application/json")


@dataclass
class Exchange:
    """An ASGI application."""

    route: str
    dialect: type[Dialect]
    client: AsyncClient
    guard: Guard
    catalogue: Catalogue
    metrics: Metrics
    tracer: Tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        events = EventStream(send)
        began = time.time_ns()
        parent = parse_traceparent(request.headers.get("traceparent"))
        context = self.tracer.begin(parent)
        status = HUNG_UP
        code = None
        try:
            dialect = await self._read(request, context or parent)
            if dialect.stream:
                await _unless_hung_up(receive, self._stream(dialect, events), events.keep_alive(dialect.keep_alive))
                await events.write(b"".join(dialect.closing()), last=True)
            else:
                replies: dict[int, Reply] = {}
                await _unless_hung_up(receive, self._gather(dialect, replies))
                answer = dialect.whole([replies[job] for job in sorted(replies)])
                await json_response(answer)(scope, receive, send)
            status = 200
        except ClientDisconnect:
            pass
        except (MidspanError, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError):  # The server cancels a request only when it stops.
                error = MidspanError("the gateway is stopping", "unavailable")
            refusal = self.dialect.refuse(error)
            status = refusal.status
            code = error.code
            if events.has_begun:
                await events.write(refusal.event, last=True)
            else:
                await json_response(refusal.body, status)(scope, receive, send)
        except Exception:
            status = 500
            code = "internal"
            raise  # The server logs it and answers.
        finally:
            self.metrics.count_request(self.route, status)
            if context:
                self._record_span(context, parent, began, status, code)

    async def _read(self, request: Request, trace: Context | None) -> Dialect:
        self.guard.admit(request)
        dialect = self.dialect(await self.guard.body(request))
        dialect.model = await self.catalogue.resolve(dialect.model)
        if trace:
            dialect.jobs = [job | {"traceparent": trace.traceparent} for job in dialect.jobs]
        return dialect

    def _record_span(self, context: Context, parent: Context | None, began: int, status: int, code: str | None) -> None:
        attributes: Attributes = {
            "http.request.method": "POST",
            "http.route": self.route,
            "http.response.status_code": status,
        }
        name = f"POST {self.route}"
        error = code if status >= 500 else None
        span = Span("gateway", name, context, parent, began, time.time_ns(), attributes, error=error, serves=True)
        self.tracer.record(span)

    async def _stream(self, dialect: Dialect, events: EventStream) -> None:
        async def forward(job: int) -> None:
            async with contextlib.aclosing(self.client.stream(**dialect.jobs[job])) as deltas:
                async for delta in deltas:
                    if delta.finished:
                        self.metrics.count_job(delta)
                    if data := b"".join(dialect.events(job, delta)):
                        await events.write(data)

        await _for_each_job(dialect, forward)

    async def _gather(self, dialect: Dialect, replies: dict[int, Reply]) -> None:
        async def generate(job: int) -> None:
            replies[job] = await self.client.generate(**dialect.jobs[job])
            self.metrics.count_job(replies[job])

        await _for_each_job(dialect, generate)


async def _for_each_job(dialect: Dialect, run: Callable[[int], Awaitable[None]]) -> None:
    """One job's failure cancels the others."""
    tasks = [asyncio.ensure_future(run(job)) for job in range(len(dialect.jobs))]
    try:
        await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def _unless_hung_up(receive: Receive, *work: Awaitable[None]) -> None:
    """Returns when any of the work is done. Raises ClientDisconnect, and cancels it, if the caller leaves first."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    tasks = [asyncio.ensure_future(one) for one in (watch(), *work)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        await _cancel(tasks)


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
