"""One request to generate, in any dialect: from its body to its last byte, or until the caller hangs up."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from midspan.services.gateway.catalogue import Catalogue
from midspan.services.gateway.dialect import Dialect, HttpError, Json
from midspan.services.gateway.event_stream import EventStream
from midspan.services.gateway.guard import Guard
from midspan.services.gateway.intake import Intake, take_in
from midspan.services.gateway.metrics import Metrics
from midspan.services.gateway.relay import Relay
from midspan.services.gateway.visit import visit_of
from midspan.shared.clients.client import AsyncClient
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Reply
from midspan.shared.protocol.statuses import HUNG_UP
from midspan.shared.tracing.propagation import parse_traceparent
from midspan.shared.tracing.span import Attributes, Context, Span
from midspan.shared.tracing.tracer import Tracer

NOTES_HEADER = "midspan-document-notes"
MAX_NOTES_CHARACTERS = 2000
"""Proxies refuse a response whose headers are much larger."""
_RETRY_SOON = {"retry-after": "1"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: _RETRY_SOON, 503: _RETRY_SOON, 529: _RETRY_SOON}


def json_response(body: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, _HEADERS.get(status), "application/json")


def refusal_response(refusal: HttpError, error: MidspanError) -> Response:
    response = json_response(refusal.body, refusal.status)
    if error.retry_after:
        response.headers["retry-after"] = str(error.retry_after)
    return response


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
        headers: list[tuple[bytes, bytes]] = []
        send = _adding(headers, send)
        events = EventStream(send)
        began = time.time_ns()
        parent = parse_traceparent(request.headers.get("traceparent"))
        context = self.tracer.begin(parent)
        status = HUNG_UP
        code = None
        dialect = None
        visit = visit_of(scope)
        try:
            intake, relay = await self._read(request, context or parent)
            dialect = intake.dialect
            headers += _notes_header(intake.notes)
            if dialect.stream:
                streaming = self._stream(dialect, relay, events)
                await unless_hung_up(receive, streaming, events.keep_alive(dialect.keep_alive))
                await events.write(b"".join(dialect.closing()), last=True)
            else:
                replies: dict[int, Reply] = {}
                await unless_hung_up(receive, self._gather(dialect, relay, replies))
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
            visit.refuse(error, status)
            if dialect and events.has_begun:
                await events.write(dialect.breaking_off(refusal), last=True)
            else:
                await refusal_response(refusal, error)(scope, receive, send)
        except Exception:
            status = 500
            code = "internal"
            raise  # The server logs it and answers.
        finally:
            self.metrics.count_request(self.route, status)
            if context:
                self._record_span(context, parent, began, status, code)

    async def _read(self, request: Request, trace: Context | None) -> tuple[Intake, Relay]:
        relay = Relay(self.client, self.guard.admit(request), self.route)
        body = await self.guard.body(request)
        reading = asyncio.ensure_future(take_in(self.dialect, body, self.catalogue, relay.load_file))
        await unless_hung_up(request.receive, reading)
        intake = reading.result()
        relay = relay.asking_for(intake.asked_for)
        if trace:
            for job in intake.dialect.jobs:
                job["traceparent"] = trace.traceparent
        return intake, relay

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

    async def _stream(self, dialect: Dialect, relay: Relay, events: EventStream) -> None:
        async def forward(job: int) -> None:
            async with contextlib.aclosing(relay.stream(**dialect.jobs[job])) as deltas:
                async for delta in deltas:
                    if delta.finished:
                        self.metrics.count_job(delta)
                    if data := b"".join(dialect.events(job, delta)):
                        await events.write(data)

        await _for_each_job(dialect, forward, relay.max_jobs)

    async def _gather(self, dialect: Dialect, relay: Relay, replies: dict[int, Reply]) -> None:
        async def generate(job: int) -> None:
            replies[job] = await relay.generate(**dialect.jobs[job])
            self.metrics.count_job(replies[job])

        await _for_each_job(dialect, generate, relay.max_jobs)


def _notes_header(notes: list[str]) -> list[tuple[bytes, bytes]]:
    """No API has a field for these, and a header suits a stream too."""
    value = " ".join(notes)
    if len(value) > MAX_NOTES_CHARACTERS:
        value = f"{value[:MAX_NOTES_CHARACTERS]}... /v1/documents gives the rest."
    return [(NOTES_HEADER.encode(), value.encode())] if value else []


def _adding(headers: list[tuple[bytes, bytes]], send: Send) -> Send:
    """The response gets the headers that the list holds by the time that it starts."""

    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message["headers"], *headers]}
        await send(message)

    return send_with_headers


async def _for_each_job(dialect: Dialect, run: Callable[[int], Awaitable[None]], max_jobs: int | None) -> None:
    """One job's failure cancels the others. More than `max_jobs` at once would be refused at every try."""
    places = asyncio.Semaphore(max_jobs or len(dialect.jobs))

    async def run_in_turn(job: int) -> None:
        async with places:
            await run(job)

    tasks = [asyncio.ensure_future(run_in_turn(job)) for job in range(len(dialect.jobs))]
    try:
        await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def unless_hung_up(receive: Receive, *work: Awaitable[object]) -> None:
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


async def _cancel(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
