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
from midspan.services.gateway.dialect import Dialect, HttpError, Json
from midspan.services.gateway.event_stream import EventStream
from midspan.services.gateway.guard import Guard
from midspan.services.gateway.metrics import Metrics
from midspan.shared.clients.client import AsyncClient
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Reply
from midspan.shared.tracing.propagation import parse_traceparent
from midspan.shared.tracing.span import Attributes, Span
from midspan.shared.tracing.tracer import Tracer

HUNG_UP = 499
_HEADERS = {401: {"www-authenticate": "Bearer"}} | {status: {"retry-after": "1"} for status in (429, 503, 529)}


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
        request, events, began = Request(scope, receive), EventStream(send), time.time_ns()
        parent = parse_traceparent(request.headers.get("traceparent"))
        context, status, code = self.tracer.begin(parent), HUNG_UP, None
        try:
            self.guard.admit(request)
            dialect = self.dialect(await self.guard.body(request))
            dialect.model = await self.catalogue.resolve(dialect.model)
            if above := context or parent:
                dialect.jobs = [job | {"traceparent": above.traceparent} for job in dialect.jobs]
            if dialect.stream:
                await _unless_hung_up(receive, self._stream(dialect, events), events.keep_alive(dialect.keep_alive))
                await events.write(b"".join(dialect.closing()), last=True)
            else:
                replies: dict[int, Reply] = {}
                await _unless_hung_up(receive, self._gather(dialect, replies))
                answer = dialect.whole([replies[job] for job in sorted(replies)])
                await dialect.strict_calls.check()
                await json_response(answer)(scope, receive, send)
            status = 200
        except ClientDisconnect:
            pass
        except (MidspanError, asyncio.CancelledError) as failure:
            # The server cancels a request only when it stops.
            error = (
                failure if isinstance(failure, MidspanError) else MidspanError("the gateway is stopping", "unavailable")
            )
            status, code = (refusal := self.dialect.refuse(error)).status, error.code
            await _refuse(refusal, events, request, send)
        except Exception:
            status, code = 500, "internal"  # The server logs it and answers.
            raise
        finally:
            self.metrics.count_request(self.route, status)
            if context:
                attributes: Attributes = {
                    "http.request.method": "POST",
                    "http.route": self.route,
                    "http.response.status_code": status,
                }
                times, fault = (began, time.time_ns()), code if status >= 500 else None
                self.tracer.record(
                    Span("gateway", f"POST {self.route}", context, parent, *times, attributes, (), fault, True)
                )

    async def _stream(self, dialect: Dialect, events: EventStream) -> None:
        async def forward(job: int) -> None:
            async with contextlib.aclosing(self.client.stream(**dialect.jobs[job])) as deltas:
                async for delta in deltas:
                    if delta.finished:
                        self.metrics.count_job(delta)
                    data = b"".join(dialect.events(job, delta))
                    if dialect.strict_calls.finished:
                        await dialect.strict_calls.check()
                    if data:
                        await events.write(data)

        await _each(dialect, forward)

    async def _gather(self, dialect: Dialect, replies: dict[int, Reply]) -> None:
        async def generate(job: int) -> None:
            replies[job] = await self.client.generate(**dialect.jobs[job])
            self.metrics.count_job(replies[job])

        await _each(dialect, generate)


async def _each(dialect: Dialect, run: Callable[[int], Awaitable[None]]) -> None:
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


async def _refuse(refusal: HttpError, events: EventStream, request: Request, send: Send) -> None:
    if events.begun:
        await events.write(refusal.event, last=True)
    else:
        await json_response(refusal.body, refusal.status)(request.scope, request.receive, send)
