"""The job API over NATS."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any
from urllib.parse import quote

import msgspec
import nats
from nats.aio.msg import Msg

from midspan.shared.clients.connect import connect_caller
from midspan.shared.clients.parted_reply import request_in_parts
from midspan.shared.clients.response_reader import (
    ABSENT_SECONDS,
    ANSWER_SECONDS,
    RETRY_SECONDS,
    STALLED_SECONDS,
    ResponseReader,
)
from midspan.shared.clients.transport import encoded
from midspan.shared.protocol import jobs, stored
from midspan.shared.protocol.addresses import split_parameters
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.identity import KEY_HEADER, is_named_key
from midspan.shared.protocol.jobs import Reply
from midspan.shared.protocol.parts import PART, Headers
from midspan.shared.transport.connection import Connection

HEADER_FRAMING_BYTES = 26
"""Enough for the line that opens a message's headers, and the one that ends them."""
SLOW_SUBJECTS = {
    jobs.PREVIEW: 600.0,
    jobs.TOKENIZE: 600.0,
    **dict.fromkeys((stored.STATES, *stored.OF_THE_GATEWAY), 30.0),
}
"""The seconds that each may take."""


class Broker:
    """A connection that is made on first use, and again once it has been lost."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = url
        self._api_key = api_key
        self._connection = Connection()
        self._connecting = asyncio.Lock()
        self._connection_count = 0
        self._connected_at = 0.0

    async def connect(self) -> Connection:
        async with self._connecting:
            if not self._connection.is_connected:
                self._connection = await connect_caller(self._url, self._api_key)
                self._connection_count += 1
                self._connected_at = time.monotonic()
        return self._connection

    def just_reconnected(self) -> bool:
        return self._connection_count > 1 and time.monotonic() - self._connected_at < ABSENT_SECONDS

    async def close(self) -> None:
        if self._connection.is_connected:
            await self._connection.close()

    def key_header(self) -> Headers:
        """A named key goes with each message too, since only Midspan's own broker vouches for a connection."""
        key = split_parameters(self._url)[1].get("api_key") or self._api_key
        return {KEY_HEADER: key} if key and is_named_key(key) else {}


class NatsTransport:
    def __init__(self, broker: Broker, recovery_timeout: float) -> None:
        self.broker = broker
        self.recovery_timeout = recovery_timeout

    async def connect(self) -> Connection:
        return await self.broker.connect()

    def headers(self) -> Headers:
        return self.broker.key_header()

    async def close(self) -> None:
        await self.broker.close()

    async def ask(self, subject: str, body: dict[str, Any]) -> bytes:
        if subject == jobs.RESULT:
            return await self._result(body)
        if subject in (jobs.EMBED, jobs.RERANK):
            return await self._retrieve(subject, body)
        return (await self._request(subject, body)).data

    async def _request(self, subject: str, body: dict[str, Any]) -> Msg:
        connection = await self.connect()
        headers = self.headers()
        payload = _payload(body, connection.max_payload, headers)
        seconds = SLOW_SUBJECTS.get(subject, ANSWER_SECONDS)
        try:
            return await connection.request(subject, payload, timeout=seconds, headers=headers or None)
        except nats.errors.Error as error:
            # After a broker's restart, this client may be back before the scheduler is.
            if isinstance(error, nats.errors.NoRespondersError) and self.broker.just_reconnected():
                await asyncio.sleep(RETRY_SECONDS)
                return await self._request(subject, body)
            raise MidspanError("the scheduler does not answer", "unavailable") from None

    async def _result(self, body: dict[str, Any]) -> bytes:
        parts: list[bytes] = []
        count = 1
        while len(parts) < count:
            message = await self._request(jobs.RESULT, body | {"part": len(parts) + 1})
            if not message.headers or PART not in message.headers:
                return message.data  # A whole reply, such as the failure for a result that has just expired.
            count = int(message.headers[PART].partition("/")[2])
            parts.append(message.data)
        return b"".join(parts)

    async def _retrieve(self, subject: str, body: dict[str, Any]) -> bytes:
        async def is_in_hand() -> bool:
            # On a subject of its own, since the broker keeps the route for this answer until its subscription ends.
            question = msgspec.json.encode(jobs.AckRequest(id, 0))
            message = await connection.request_alone(jobs.ACK, question, STALLED_SECONDS, headers or None)
            return bool(msgspec.json.decode(message.data).get("has_job"))

        id = body.get("id") or uuid.uuid4().hex
        connection = await self.connect()
        headers = self.headers()
        payload = _payload(body | {"id": id}, connection.max_payload, headers)
        try:
            return await request_in_parts(connection, subject, payload, headers, is_in_hand)
        except nats.errors.Error:
            raise MidspanError("the scheduler does not answer", "unavailable") from None
        except asyncio.CancelledError:
            with contextlib.suppress(nats.errors.Error):
                await connection.publish(jobs.CANCEL, msgspec.json.encode({"id": id}), headers=headers or None)
            raise

    async def replies(self, request: dict[str, Any]) -> AsyncGenerator[Reply, None]:
        if request.get("id") is None:
            request["id"] = uuid.uuid4().hex
        # The scheduler parses it. Quoting leaves a valid one as it is, and makes any other fit for a header.
        traceparent = quote(str(request.pop("traceparent", None) or "").strip(), errors="replace")
        connection = await self.connect()
        headers = self.headers()
        if traceparent:
            headers["traceparent"] = traceparent
        payload = _payload(request | {"ack": True}, connection.max_payload, headers)
        reader = ResponseReader(
            self.connect, request["id"], payload, headers or None, self.recovery_timeout, self.broker.just_reconnected
        )
        finished = False
        try:
            with contextlib.suppress(nats.errors.Error):  # Then the first read sends it again.
                await reader.open(connection)
            while not finished:
                reply = await reader.next()
                finished = reply.finished
                if reply.error:
                    raise reply.error.as_error()
                yield reply
        finally:
            await reader.close()


def _payload(request: dict[str, Any], limit: int, headers: Headers) -> bytes:
    payload = encoded(request)
    size = len(payload)
    if headers:
        size += HEADER_FRAMING_BYTES + sum(len(f"{name}: {value}\r\n") for name, value in headers.items())
    if size > limit:
        raise MidspanError(f"the request takes {size} bytes and the broker carries {limit}", "prompt_too_long")
    return payload
