"""A client's end of one job: joins parts, notices a gap, and tells the scheduler how far the caller has read."""

import asyncio
import time

import msgspec
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg

from midspan.shared import jobs
from midspan.shared.errors import MidspanError
from midspan.shared.parts import Joiner

ACK_SECONDS = 1.0
ACK_BYTES = 512 << 10
"""Well within the scheduler's window, so that it never runs dry."""
ANSWER_SECONDS = 5.0

_decode_reply = msgspec.json.Decoder(jobs.Reply).decode


class Inbox:
    def __init__(self, connection: Connection, id: str) -> None:
        self._connection = connection
        self._id = id
        self._queue: asyncio.Queue[Msg] = asyncio.Queue()
        self.put = self._queue.put
        self._joiner = Joiner()
        self._messages = self._due = self._unacknowledged_bytes = 0
        self._acknowledged_at = time.monotonic()

    async def next(self) -> jobs.Reply:
        """Only this acknowledges, so a caller that stops reading falls silent."""
        payload = None
        while payload is None:
            if self._unacknowledged_bytes > ACK_BYTES or time.monotonic() - self._acknowledged_at > ACK_SECONDS:
                await self._connection.publish(jobs.ACK, self._acknowledgement())
            message = await self._wait() if self._queue.empty() else self._queue.get_nowait()
            if not message.data:  # The broker's word that nobody listens.
                raise MidspanError("no scheduler is running on this broker", "unavailable")
            self._messages += 1
            self._unacknowledged_bytes += len(message.data)
            try:
                payload = self._joiner.add(message.data, message.headers)
            except ValueError as error:
                raise MidspanError(f"of a large reply, {error}", "unavailable") from None
        reply = _decode_reply(payload)
        if not reply.error and reply.seq not in (None, self._due):
            raise MidspanError(f"delta {self._due} of the stream was lost", "unavailable")
        self._due += 1
        return reply

    def _acknowledgement(self) -> bytes:
        self._unacknowledged_bytes, self._acknowledged_at = 0, time.monotonic()
        return msgspec.json.encode({"id": self._id, "messages": self._messages})

    async def _wait(self) -> Msg:
        held = True
        while True:
            try:
                async with asyncio.timeout(ACK_SECONDS):
                    return await self._queue.get()
            except TimeoutError:
                if not self._queue.empty():
                    continue
            if not held:
                raise MidspanError("the scheduler restarted and lost the job", "unavailable")
            answer = await self._connection.request(jobs.ACK, self._acknowledgement(), timeout=ANSWER_SECONDS)
            held = msgspec.json.decode(answer.data).get("has_job", False)
