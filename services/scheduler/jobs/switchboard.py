"""Takes each call off the broker, learns whose it is, hands it to its handler and sends back the reply."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import msgspec
from nats.aio.msg import Msg

from midspan.services.scheduler.jobs.call import Call
from midspan.services.scheduler.jobs.gate import Gate
from midspan.shared.protocol import jobs
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.parts import Headers
from midspan.shared.transport.bus import Bus

Body = TypeVar("Body")
Response = msgspec.Struct | bytes | tuple[bytes, Headers] | None

MAX_SLOW_CALLS = 1024
"""Requests that wait for the job store, a preview or the tokenizer."""


class Switchboard:
    def __init__(self, bus: Bus, gate: Gate) -> None:
        self._bus = bus
        self._gate = gate
        self._slow_calls: set[asyncio.Task[None]] = set()

    async def listen_slowly(
        self, subject: str, kind: type[Body], ask: Callable[[Body, Call], Awaitable[Response]], is_logged: bool = True
    ) -> None:
        """For a handler that waits. One that `is_logged` has a line in the access log for each call."""
        await self.listen(subject, kind, partial(self.answer_later, ask, is_logged=is_logged))

    async def listen(self, subject: str, kind: type[Body], handle: Callable[[Body, Call], Response]) -> None:
        await self._bus.listen(subject, partial(self._answer, kind, handle))

    def _answer(self, kind: type[Body], handle: Callable[[Body, Call], Response], message: Msg) -> None:
        subject = message.subject
        call = Call.read(message)
        try:
            # The launcher and the gateway ask for the status on their own account, with no key.
            if call.proof or subject != jobs.STATUS:
                self._gate.identify(call, starts_nothing=subject in (jobs.ACK, jobs.CANCEL))
            body = jobs.decode_body(message.data.removeprefix(BOM_UTF8).strip() or b"{}", kind)
            self._reply(call, handle(body, call))
        except MidspanError as error:
            self._reply(call, jobs.failure_reply(error))
            if subject not in (jobs.ACK, jobs.CANCEL):  # Clients send these by themselves, for a job that has its line.
                self._gate.log(call, error)

    def _reply(self, call: Call, reply: Response) -> None:
        if not reply or not call.inbox:
            return
        if isinstance(reply, tuple):
            payload, headers = reply
            self._bus.send(call.inbox, payload, headers)
        elif isinstance(reply, bytes):
            self._bus.send(call.inbox, reply)
        else:
            self._bus.send(call.inbox, msgspec.json.encode(reply))

    def answer_later(
        self, ask: Callable[[Body, Call], Awaitable[Response]], body: Body, call: Call, is_logged: bool = True
    ) -> None:
        async def answer() -> None:
            failure = None
            try:
                self._reply(call, await ask(body, call))
            except MidspanError as error:
                self._reply(call, jobs.failure_reply(error))
                failure = error
            if is_logged:
                self._gate.log(call, failure)
            await self._bus.flush()

        if len(self._slow_calls) >= MAX_SLOW_CALLS:
            raise MidspanError(
                f"{MAX_SLOW_CALLS} requests are waiting for the job store, a preview or tokens already", "overloaded"
            )
        task = asyncio.create_task(answer())
        self._slow_calls.add(task)
        task.add_done_callback(self._slow_calls.discard)
