"""Submitted jobs: stored before they are acknowledged, and run until one result has been stored."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Callable

import msgspec
from nats.aio.client import Client as Connection

from midspan.services.scheduler.job_store import JOBS, RESULTS, JobStore, Record
from midspan.services.scheduler.outlet import Reader
from midspan.shared import jobs
from midspan.shared.errors import MidspanError
from midspan.shared.settings import Settings

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25
MOST_ATTEMPTS = 3
"""A job that outlasts this many recovery deadlines may be what brings the workers down."""


class _Collector:
    def __init__(self) -> None:
        self.reply: asyncio.Future[jobs.Reply] = asyncio.get_running_loop().create_future()

    def send(self, reply: jobs.Reply) -> None:
        if not self.reply.done():
            self.reply.set_result(reply)


def _failure(id: str, error: MidspanError) -> jobs.Reply:
    return jobs.Reply(id=id, finished=True, error=jobs.Failure(error.code, error.message))


class DurableJobs:
    def __init__(
        self, connection: Connection, settings: Settings, start: Callable[[jobs.Request, int, Reader], None]
    ) -> None:
        """`start` raises MidspanError for as long as the cluster can take no job."""
        self._store = JobStore(connection, 3600 * settings.job_retention_hours)
        self._start = start
        self._most_running = settings.max_running
        self._stirred = asyncio.Event()
        self._opened = False
        self._running: dict[str, asyncio.Task[None]] = {}
        self._position = 0
        self.unstored = 0
        """Jobs that have been started and have no stored result yet."""

    async def submit(self, request: jobs.Request) -> jobs.Reply:
        if request.stream or request.ack:
            raise MidspanError("a submitted job cannot have stream or ack", "invalid_request")
        id = request.id or uuid.uuid4().hex
        if not self._opened:
            self._opened = await self._store.open(create=True)
        try:
            if not (finished := bool(await self._store.get(RESULTS, id))):
                await self._store.put(JOBS, id, msgspec.json.encode(request))
        except MidspanError:
            self.look_again()
            raise
        self._stirred.set()
        return jobs.Reply(id=id, finished=finished)

    def look_again(self) -> None:
        """A write may have gone through unanswered, or the broker may have come back with another store."""
        self._opened, self._position = False, 0
        self._stirred.set()

    async def result(self, request: jobs.ResultRequest) -> jobs.Reply | bytes:
        # In this order, since a job is dropped only after its result has been stored.
        pending = await self._store.get(JOBS, request.id)
        if record := await self._store.get(RESULTS, request.id):
            return record.checked()
        if not pending:
            raise MidspanError("no job has this id, or its result has expired", "not_found")
        pending.checked()
        return jobs.Reply(id=request.id, finished=False)

    async def delete(self, request: jobs.DeleteRequest) -> jobs.DeleteReply:
        if found := bool(await self._store.get(RESULTS, request.id)):
            await self._store.drop(RESULTS, request.id)
        return jobs.DeleteReply(request.id, deleted=found)

    async def cancel(self, id: str) -> bool:
        """For one that has not started. Whichever result is stored first stands."""
        if not self._opened or not await self._store.get(JOBS, id) or await self._store.get(RESULTS, id):
            return False
        reply = jobs.Reply(id=id, finished=True, choices=[jobs.Choice(0, "", [], "cancelled")])
        await self._store.put(RESULTS, id, msgspec.json.encode(reply))
        return True

    async def run(self) -> None:
        pause: float | None = None
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._stirred.clear()
                try:
                    await self._take_jobs(tasks)
                    pause = None
                except MidspanError:
                    pause = min(2 * (pause or RETRY_SECONDS), 60)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._stirred.wait()

    async def _take_jobs(self, tasks: asyncio.TaskGroup) -> None:
        self._opened = self._opened or await self._store.open(create=False)
        while self._opened and len(self._running) < self._most_running:
            found = await self._store.job_after(position := self._position)
            if not found or position != self._position:
                return
            self._position, record = found
            if not record:
                log.warning("left the damaged message %d of %s alone", self._position, JOBS)
            elif record.id not in self._running:
                self._running[record.id] = tasks.create_task(self._see_through(record))

    async def _see_through(self, record: Record) -> None:
        try:
            request = msgspec.json.decode(record.checked(), type=jobs.Request)
        except (MidspanError, msgspec.DecodeError) as error:
            log.warning("left a stored job alone: %r", str(error)[:200])
        else:
            request.id = record.id
            await self._finish(record.id, await self._answer(request, len(record.body)))
        del self._running[record.id]
        self._stirred.set()

    async def _answer(self, request: jobs.Request, size: int) -> jobs.Reply | None:
        """None if it has a result already."""
        attempts = 0
        while True:
            with contextlib.suppress(MidspanError):
                if await self._store.get(RESULTS, request.id or ""):
                    return None
                self._start(request, size, collector := _Collector())
                self.unstored, attempts = self.unstored + 1, attempts + 1
                code = (reply := await collector.reply).error and reply.error.code
                if code != "unavailable" and (code != "worker_lost" or attempts >= MOST_ATTEMPTS):
                    return reply
                self.unstored -= 1
            await asyncio.sleep(RETRY_SECONDS)

    async def _finish(self, id: str, reply: jobs.Reply | None) -> None:
        while True:
            try:
                if reply:
                    await self._store.put(RESULTS, id, msgspec.json.encode(reply))
                    reply, self.unstored = None, self.unstored - 1
                return await self._store.drop(JOBS, id)
            except MidspanError as error:
                reply = _failure(id, error) if error.code == "reply_too_large" else reply
                await asyncio.sleep(RETRY_SECONDS)
