"""A client's end of one job: joins parts, says how far the caller has read, and asks again for what was lost."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

import msgspec
import nats
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from midspan.shared.protocol import jobs
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.identity import KEY_HEADER, ROUTE_HEADER
from midspan.shared.protocol.parts import COUNT, Headers, Joiner
from midspan.shared.transport.connection import Connection

ACK_SECONDS = 1.0
ACK_BYTES = 512 << 10
"""Well within the scheduler's window, so that it never runs dry."""
ANSWER_SECONDS = 5.0
ABSENT_SECONDS = 3.0
"""How long a job waits, on a broker that works, for a scheduler that is not connected."""
STALLED_SECONDS = 15.0
"""How long it waits for a scheduler that is connected and does not answer."""
RETRY_SECONDS = 0.2

_decode_reply = msgspec.json.Decoder(jobs.Reply).decode


class _Interrupted(Exception):
    """Messages were lost, or may have been."""


class _Refusal(msgspec.Struct):
    error: jobs.Failure | None = None


class ResponseReader:
    def __init__(
        self,
        connect: Callable[[], Awaitable[Connection]],
        id: str,
        request: bytes,
        headers: Headers | None,
        recovery_timeout: float,
        just_reconnected: Callable[[], bool],
    ) -> None:
        self._connect = connect
        self._just_reconnected = just_reconnected
        self._id = id
        self._request = request
        self._headers = headers
        self._key_header = {KEY_HEADER: headers[KEY_HEADER]} if headers and KEY_HEADER in headers else None
        """It goes with every later message, since a job can be reached only with its own key."""
        self._recovery_timeout = recovery_timeout
        self._subscription: Subscription | None = None
        self._joiner = Joiner()
        self._message_count = 0
        self._next_seq = 0
        self._unacknowledged_bytes = 0
        self._acknowledged_at = time.monotonic()
        self._is_accepted = False
        """Whether the scheduler is known to have taken the job."""
        self._finished = False

    async def open(self, connection: Connection) -> None:
        await self._listen(connection, jobs.GENERATE, self._request, self._headers)

    async def _listen(self, connection: Connection, subject: str, body: bytes, headers: Headers | None) -> None:
        """On a new subject each time, so that nothing sent before can be counted twice."""
        self._connection = connection
        self._queue: asyncio.Queue[Msg] = asyncio.Queue()
        await self._unsubscribe()
        self._subscription = await connection.subscribe(connection.new_inbox(), cb=self._queue.put)
        await connection.publish(subject, body, reply=self._subscription.subject, headers=headers)

    async def _unsubscribe(self) -> None:
        subscription = self._subscription
        self._subscription = None
        if subscription:
            with contextlib.suppress(nats.errors.Error):
                await subscription.unsubscribe()

    async def close(self) -> None:
        """Cancels the job if it has not finished."""
        if self._subscription:
            with contextlib.suppress(nats.errors.Error):
                if not self._finished:
                    await self._connection.publish(
                        jobs.CANCEL, msgspec.json.encode({"id": self._id}), headers=self._key_header
                    )
                # An error before the job was taken may concern another's id.
                elif self._is_accepted:
                    await self._acknowledge()
        await self._unsubscribe()

    async def next(self) -> jobs.Reply:
        """Only this acknowledges, so a caller that stops reading falls silent."""
        while True:
            try:
                if reply := await self._read():
                    self._finished = reply.finished
                    if reply.id is not None:
                        self._is_accepted = True
                    return reply
            except (_Interrupted, nats.errors.Error, OSError) as error:
                if isinstance(error, _Interrupted) or self._queue.empty():
                    await self._recover()

    async def _read(self) -> jobs.Reply | None:
        if self._unacknowledged_bytes > ACK_BYTES or time.monotonic() - self._acknowledged_at > ACK_SECONDS:
            await self._acknowledge()
        message = await self._wait() if self._queue.empty() else self._queue.get_nowait()
        if not message.data:  # The broker's word that nobody listens.
            # After a broker's restart, this client may be back before the scheduler is.
            if not self._is_accepted and not self._just_reconnected():
                raise MidspanError("no scheduler is running on this broker", "unavailable")
            raise _Interrupted
        reply = (
            self._decode_part(message.data, message.headers) if message.headers else self._decode_whole(message.data)
        )
        self._message_count += 1
        self._unacknowledged_bytes += len(message.data)
        if reply:
            self._next_seq += 1
        return reply

    def _decode_whole(self, data: bytes) -> jobs.Reply:
        reply = _decode_reply(data)
        is_out_of_order = self._joiner.is_joining or reply.seq not in (None, self._next_seq)
        if is_out_of_order and not reply.error:
            raise _Interrupted
        return reply

    def _decode_part(self, data: bytes, headers: Headers) -> jobs.Reply | None:
        """The reply, once its last part has come."""
        if headers.get(COUNT) != str(self._message_count):
            raise _Interrupted
        payload = self._joiner.add(data, headers)
        return _decode_reply(payload) if payload else None

    async def _acknowledge(self) -> None:
        await self._connection.publish(jobs.ACK, self._acknowledgement(), headers=self._key_header)

    def _acknowledgement(self, resume: bool = False) -> bytes:
        self._unacknowledged_bytes = 0
        self._acknowledged_at = time.monotonic()
        return msgspec.json.encode(jobs.AckRequest(self._id, self._message_count, resume))

    async def _ask(self) -> jobs.AckReply:
        # On a subject of its own, since the broker keeps the route for an answer to `ack` until its subscription ends.
        answer = await self._connection.request_alone(jobs.ACK, self._acknowledgement(), ACK_SECONDS, self._key_header)
        if refusal := msgspec.json.decode(answer.data, type=_Refusal).error:
            raise refusal.as_error()
        state = msgspec.json.decode(answer.data, type=jobs.AckReply)
        if state.has_job:
            self._is_accepted = True
        return state

    async def _wait(self) -> Msg:
        lost = False
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RETRY_SECONDS if lost else ACK_SECONDS / 2):
                    return await self._queue.get()
            if not self._queue.empty():
                continue
            if lost:
                raise _Interrupted
            state = await self._ask()
            lost = not state.has_job or state.sent > self._message_count

    async def _recover(self) -> None:
        """Waits for the broker and the scheduler, and has what is missing sent again."""
        broke_at = time.monotonic()
        unreachable_at = broke_at
        while True:
            try:
                self._connection = await self._connect()
                await self._connection.flush(timeout=1)
            except (MidspanError, nats.errors.Error, OSError) as error:
                if self._is_revoked(error):
                    raise
                unreachable_at = time.monotonic()
                if unreachable_at - broke_at > self._recovery_timeout:
                    message = f"the connection to NATS was lost for more than {self._recovery_timeout:g} seconds"
                    raise MidspanError(message, "unavailable") from None
            else:
                try:
                    return await self._resume()
                except (nats.errors.Error, OSError) as error:
                    waited = time.monotonic() - unreachable_at
                    if isinstance(error, nats.errors.NoRespondersError) and waited > ABSENT_SECONDS:
                        raise MidspanError("the scheduler has stopped", "unavailable") from None
                    if waited > STALLED_SECONDS:
                        raise MidspanError("the scheduler does not answer", "unavailable") from None
            await asyncio.sleep(RETRY_SECONDS)

    def _is_revoked(self, error: Exception) -> bool:
        """The gateway's own login may be refused for a moment, while a broker starts, so only a caller's key counts."""
        is_own_key = self._headers is not None and KEY_HEADER in self._headers and ROUTE_HEADER not in self._headers
        return is_own_key and isinstance(error, MidspanError) and error.code == "unauthorized"

    async def _resume(self) -> None:
        state = await self._ask()
        if state.has_job:
            await self._listen(self._connection, jobs.ACK, self._acknowledgement(resume=True), self._key_header)
        elif self._is_accepted or self._message_count:
            raise MidspanError("the scheduler restarted and lost the job, or ended it while no one read", "unavailable")
        else:
            await self.open(self._connection)
