"""Runs a command's requests as stored jobs, so that they outlive an outage and the command itself.

A job's id follows from its request. So the same command finds its results again, and keeps no record of its own.
"""

import asyncio
import contextlib
import hashlib
import os
import socket
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeAlias, TypeVar

from midspan.shared.clients.client import AsyncClient
from midspan.shared.clients.transport import encoded
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Reply
from midspan.shared.protocol.stored import UNFINISHED

T = TypeVar("T")
Request: TypeAlias = dict[str, Any]

MAX_CONCURRENCY = 1024
MAX_CALLS = 32
"""At once. The job store takes them in turn anyway."""
OUTAGE_SECONDS = 600.0
RETRY_SECONDS = 1.0
MIN_POLL_SECONDS = 0.02
MAX_POLL_SECONDS = 2.0
PASSING = "unavailable", "overloaded", "rate_limited"
OF_THE_WHOLE_RUN = "unauthorized", "setup"


class Stopped(Exception):
    """The run cannot go on. It is no MidspanError, so that nothing takes it for one request's failure."""


def check_concurrency(concurrency: int) -> None:
    if not 1 <= concurrency <= MAX_CONCURRENCY:
        raise MidspanError(f"--concurrency must be from 1 to {MAX_CONCURRENCY}")


def _why_not_storable(request: Request) -> str | None:
    messages = request.get("messages")
    if isinstance(messages, list) and any(isinstance(one, dict) and one.get("images") for one in messages):
        return "a stored job takes no images"
    return "a stored job joins no trace" if "traceparent" in request else None


class StoredRun:
    def __init__(self, client: AsyncClient, name: str, say: Callable[[str], None]) -> None:
        """Runs with different names share no job. `say` tells the user why nothing happens."""
        self._client = client
        self._name = name
        self._say = say
        self._said = ""
        self._calls = asyncio.Semaphore(MAX_CALLS)
        self._awaited: dict[str, asyncio.Future[None]] = {}
        self._progressed_at = time.monotonic()
        self._stored: list[str] = []
        # The scheduler counts jobs named GROUP/N as one caller's, who cannot crowd others out.
        self._group = uuid.uuid4().hex

    async def __aenter__(self) -> Self:
        """A wrong address or key is an error at once, and not an outage."""
        status = await self._client.status()
        models = [status["model"], status["revision"]]
        self._salt = encoded({"user": [socket.gethostname(), os.getuid()], "models": models, "name": self._name})
        self._watching = asyncio.create_task(self._watch())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._watching.cancel()
        await asyncio.gather(self._watching, return_exceptions=True)

    async def answer(self, request: Request, label: str) -> Reply:
        """Raises MidspanError if this request fails. The `label` tells equal requests apart."""
        id = hashlib.sha256(self._salt + encoded({"label": label, "request": request})).hexdigest()
        while True:
            if reply := await self._patiently(lambda: self._start(request, id)):
                return reply
            ended = self._awaited.setdefault(id, asyncio.get_running_loop().create_future())
            await asyncio.wait([ended, self._watching], return_when=asyncio.FIRST_COMPLETED)
            if self._watching.done():
                self._watching.result()
            if reply := await self._collect(id):
                self._stored.append(id)
                return reply

    async def forget(self) -> None:
        """Erases the results, so that the next run begins anew."""

        async def delete_each() -> None:
            while self._stored:
                await self._delete(self._stored.pop())

        await asyncio.gather(*(delete_each() for _ in range(MAX_CALLS)))

    async def _start(self, request: Request, id: str) -> Reply | None:
        """Returns the reply only of a request that could not be stored, and was answered all the same."""
        reason = _why_not_storable(request)
        if not reason:
            try:
                async with self._calls:
                    await self._client.submit(**request | {"id": id})
                return None
            except MidspanError as error:
                if error.code != "unavailable":
                    raise
                reason = error.message  # The store alone may be out, as with a full disk.
        reply = await self._client.generate(**request | {"id": f"{self._group}/{id}"})
        self._tell(f"an answer was not stored, and would be lost if this command stopped: {reason}")
        return reply

    async def _collect(self, id: str) -> Reply | None:
        """None if the job has gone, and must be submitted again."""
        try:
            reply = await self._patiently(lambda: self._result(id))
            if reply and any(choice.finish_reason == "cancelled" for choice in reply.choices):
                raise MidspanError("the job was cancelled", "cancelled")
        except MidspanError as error:
            if error.code == "not_found":
                return None
            await self._delete(id)  # The next run tries it again.
            raise
        return reply

    async def _result(self, id: str) -> Reply | None:
        async with self._calls:
            return await self._client.result(id)

    async def _delete(self, id: str) -> None:
        await self._patiently(lambda: self._client.delete(id))

    async def _watch(self) -> None:
        """One poll covers all the jobs. Polls thin out while none ends."""
        while True:
            quiet = time.monotonic() - self._progressed_at
            await asyncio.sleep(min(max(quiet / 10, MIN_POLL_SECONDS), MAX_POLL_SECONDS))
            try:
                await self._patiently(self._poll)
            except MidspanError as error:
                raise Stopped(error.message) from None

    async def _poll(self) -> None:
        ids = list(self._awaited)
        states = await self._client.states(ids)
        for id, state in zip(ids, states, strict=True):
            if state not in UNFINISHED:
                self._awaited.pop(id).set_result(None)
                self._progressed_at = time.monotonic()
        if set(states) == {"waiting"} and time.monotonic() - self._progressed_at > RETRY_SECONDS:
            with contextlib.suppress(MidspanError):
                if problem := (await self._client.status())["problem"]:
                    self._tell(f"waiting for the cluster: {problem}")

    async def _patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        """An outage, a full queue or a key's limits slow the run down, and fail none of it."""
        began = time.monotonic()
        while True:
            try:
                return await call()
            except MidspanError as error:
                if error.code in OF_THE_WHOLE_RUN:
                    raise Stopped(error.message) from None
                if error.code not in PASSING:
                    raise
                if error.code == "unavailable":
                    if time.monotonic() - began > OUTAGE_SECONDS:
                        raise Stopped(error.message) from None
                    self._tell(f"waiting for the server: {error.message}")
                await asyncio.sleep(error.retry_after or RETRY_SECONDS)

    def _tell(self, news: str) -> None:
        if news != self._said:
            self._said = news
            self._say(news)
