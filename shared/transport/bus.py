"""A service's connection to NATS: it waits for the broker, and says when messages may have been lost."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
import nats
from nats.aio.msg import Msg

from midspan.shared.protocol.addresses import broker_address
from midspan.shared.protocol.parts import Headers, Joiner, cut
from midspan.shared.transport.connection import Connection
from midspan.shared.transport.logins import service_options

log = logging.getLogger(__name__)

PENDING_BYTES = 512 << 20
"""What may wait for one handler: a few steps' logits for many streams."""


class Bus:
    """Handlers are plain functions. What they `send` goes out in order, at the next `flush`."""

    def __init__(self, on_loss: Callable[[str], None] | None = None) -> None:
        self.connection = Connection()
        self._on_loss = on_loss
        self._outbox: deque[tuple[str, bytes, Headers | None]] = deque()
        self._encode = msgspec.msgpack.Encoder().encode
        self._complained = False
        self._denied: deque[str] = deque(maxlen=64)
        self.loop = asyncio.get_running_loop()
        self._crash: asyncio.Future[None] = self.loop.create_future()

    async def connect(self, url: str) -> None:
        host, port = broker_address(url)

        async def on_error(error: Exception) -> None:
            if "permissions violation" in str(error).lower():
                # A new epoch would be denied too, so this does not count as a loss.
                if str(error) not in self._denied:
                    self._denied.append(str(error))
                    log.warning("NATS reported: %s; check --nats-credentials, or the user in --nats-url", error)
            elif self.connection.is_connected:
                self._lost(f"NATS reported: {error}")
            elif self._on_loss and not self._complained:
                self._complained = True
                log.warning("waiting for NATS at %s:%d (%s)", host, port, error or type(error).__name__)

        async def on_disconnect() -> None:
            self._lost("the connection to NATS was lost")

        await self.connection.connect(
            **service_options(url),
            error_cb=on_error,
            disconnected_cb=on_disconnect,
            reconnected_cb=on_disconnect,  # What was sent to it meanwhile is lost too.
            max_reconnect_attempts=-1,
            reconnect_time_wait=0.2,  # type: ignore[arg-type]
        )

    def _lost(self, reason: str) -> None:
        if self._on_loss:
            self._on_loss(reason)

    async def _run(self, handle: Callable[..., None], *arguments: Any) -> None:
        try:
            handle(*arguments)
            await self.flush()
        except Exception as error:
            self._fail(error)

    def later(self, seconds: float, handle: Callable[[], None]) -> asyncio.Task[None]:
        """Runs a handler after a delay. The caller must keep the task, and may cancel it."""

        async def wait() -> None:
            await asyncio.sleep(seconds)
            await asyncio.shield(self._run(handle))

        return asyncio.create_task(wait())

    def soon(self, handle: Callable[..., None], *arguments: Any) -> None:
        """Runs a handler on the loop, from any thread. The caller sees to the next `flush`."""
        self.loop.call_soon_threadsafe(self.now, handle, *arguments)

    def now(self, handle: Callable[..., None], *arguments: Any) -> None:
        """As `soon`, for a caller that is on the loop."""
        try:
            handle(*arguments)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """Ends the service. nats-py or the loop would only log the error, and leave the state half changed."""
        if not self._crash.done():
            self._crash.set_exception(error)

    async def listen(self, subject: str, handle: Callable[[Msg], None]) -> None:
        async def deliver(message: Msg) -> None:
            await self._run(handle, message)

        await self.connection.subscribe(subject, cb=deliver, pending_bytes_limit=PENDING_BYTES)

    async def subscribe(self, subject: str, kind: Any, handle: Callable[[Any], None], in_parts: bool = False) -> None:
        """Only a sender on the premises may send a message `in_parts`, since that has no bound on its size."""
        decode = msgspec.msgpack.Decoder(kind).decode
        joiner = Joiner()

        def decoded(message: Msg) -> None:
            try:
                payload = joiner.add(message.data, message.headers) if in_parts else message.data
                if payload is None:  # More parts are to come.
                    return
                content = decode(payload)
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                log.warning("ignored an unreadable message on %s: %r", subject, str(error)[:200])
            else:
                handle(content)

        await self.listen(subject, decoded)

    async def settle(self) -> None:
        """Waits until the broker has all that was sent, unless it has gone."""
        with contextlib.suppress(nats.errors.Error):
            await self.flush()
            await self.connection.flush(timeout=1)

    async def catch_up(self) -> None:
        """Lets messages that have reached the socket reach their handlers, which takes several turns of the loop."""
        for _ in range(4):
            await asyncio.sleep(0)

    async def watch(self) -> None:
        """Never returns: raises what a handler raised."""
        await self._crash

    def send(self, subject: str, message: msgspec.Struct | bytes, headers: Headers | None = None) -> None:
        if isinstance(message, bytes):
            self._outbox.append((subject, message, headers))
        else:
            for payload, part_headers in cut(self._encode(message), self.connection.max_payload):
                self._outbox.append((subject, payload, part_headers))

    async def flush(self) -> None:
        """Hands the outbox to the client, which writes it at the event loop's next turn."""
        while self._outbox:
            subject, payload, headers = self._outbox.popleft()
            try:
                await self.connection.publish(subject, payload, headers=headers)
            except nats.errors.BadSubjectError:
                log.warning("dropped a reply to an invalid subject")
            except (nats.errors.Error, OSError) as error:
                self._lost(f"a message could not be sent: {error}")
