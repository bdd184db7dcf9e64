"""The job API over HTTP, for callers who cannot reach the broker: `POST /midspan/v1/NAME` is `midspan.v1.NAME`."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from midspan.services.gateway.event_stream import EventStream
from midspan.services.gateway.exchange import unless_hung_up
from midspan.services.gateway.guard import Guard
from midspan.services.gateway.metrics import Metrics
from midspan.services.gateway.relay import Relay
from midspan.services.gateway.visit import visit_of
from midspan.shared.clients.client import AsyncClient
from midspan.shared.protocol import jobs, stored
from midspan.shared.protocol.addresses import http_path
from midspan.shared.protocol.errors import MidspanError, invalid
from midspan.shared.protocol.statuses import HUNG_UP, status_of

SUBJECTS = (
    *(jobs.GENERATE, jobs.SUBMIT, jobs.RESULT, stored.STATES, jobs.DELETE, jobs.CANCEL),
    *(jobs.PREVIEW, jobs.TOKENIZE, jobs.DETOKENIZE, jobs.EMBED, jobs.RERANK, jobs.STATUS),
)
OF_NATS_ALONE = "ack", "part"
KEEP_ALIVE = b": keep-alive\n\n"


class _Outcome(msgspec.Struct):
    error: jobs.Failure | None = None


def job_api_routes(client: AsyncClient, guard: Guard, metrics: Metrics) -> list[Route]:
    return [Route(http_path(one), _Bridge(one, client, guard, metrics), methods=["POST"]) for one in SUBJECTS]


@dataclass
class _Bridge:
    """An ASGI application. It answers in events if the job streams or the caller accepts them, and else in JSON."""

    subject: str
    client: AsyncClient
    guard: Guard
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        route = http_path(self.subject)
        events = EventStream(send)
        status = 500
        try:
            relay = Relay(self.client, self.guard.admit(request), route)
            body = await self._read(request)
            replies = self._replies(relay, body)
            if body.get("stream") is True or "text/event-stream" in request.headers.get("accept", ""):
                await unless_hung_up(receive, _forward(replies, events), events.keep_alive(KEEP_ALIVE))
                await events.write(b"", last=True)
            else:
                reading = asyncio.ensure_future(_joined(replies))
                await unless_hung_up(receive, reading)
                await Response(reading.result(), media_type="application/json")(scope, receive, send)
            status = 200
        except ClientDisconnect:
            status = HUNG_UP
        except (MidspanError, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError):  # The server cancels a request only when it stops.
                error = MidspanError("the gateway is stopping", "unavailable")
            status = status_of(error.code)
            visit_of(scope).refuse(error, status)
            failure = msgspec.json.encode(jobs.failure_reply(error))
            if events.has_begun:
                await events.write(b"data: %s\n\n" % failure, last=True)
            else:
                headers = {"retry-after": str(error.retry_after)} if error.retry_after else None
                await Response(failure, status, headers, "application/json")(scope, receive, send)
        finally:
            self.metrics.count_request(route, status)

    async def _read(self, request: Request) -> dict[str, Any]:
        body = jobs.decode_body((await self.guard.body(request)).strip() or b"{}", dict[str, Any])
        for name in OF_NATS_ALONE:
            if body.get(name):
                raise invalid("this field is for NATS, and HTTP has no need of it", name)
        if self.subject == jobs.GENERATE:
            body.setdefault("traceparent", request.headers.get("traceparent"))
        return body

    async def _replies(self, relay: Relay, body: dict[str, Any]) -> AsyncGenerator[bytes, None]:
        if self.subject != jobs.GENERATE:
            answer = await relay.transport.ask(self.subject, body)
            outcome = msgspec.json.decode(answer, type=_Outcome)
            if outcome.error:
                raise outcome.error.as_error()
            yield answer
            return
        async with contextlib.aclosing(relay.transport.replies(body)) as replies:
            async for reply in replies:
                if reply.finished:
                    self.metrics.count_job(reply)
                yield msgspec.json.encode(reply)


async def _forward(replies: AsyncGenerator[bytes, None], events: EventStream) -> None:
    async with contextlib.aclosing(replies):
        async for reply in replies:
            await events.write(b"data: %s\n\n" % reply)


async def _joined(replies: AsyncGenerator[bytes, None]) -> bytes:
    return b"".join([reply async for reply in replies])
