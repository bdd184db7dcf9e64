"""Submitted jobs: stored before they are acknowledged, and run until one result has been stored."""

import asyncio
import contextlib
import logging
import math
import uuid
from collections import Counter
from collections.abc import Callable
from weakref import WeakValueDictionary

import msgspec
from nats.aio.client import Client as Connection

from midspan.services.scheduler.jobs.response_stream import Reader
from midspan.services.scheduler.store.index import Index
from midspan.services.scheduler.store.job_store import JobStore
from midspan.services.scheduler.store.queue import JobQueue
from midspan.services.scheduler.store.records import UNKNOWN, Record, key_of, now, owner_in
from midspan.services.scheduler.store.streams import NoJetStream, StoreError, Unreadable, WriteRefused
from midspan.shared.config.settings import Settings
from midspan.shared.protocol import jobs, stored
from midspan.shared.protocol.errors import MidspanError, invalid
from midspan.shared.protocol.parts import HEADER_ROOM, PART, Headers

log = logging.getLogger(__name__)

MAX_PENDING = 100_000
MAX_ATTEMPTS = 3
"""A job that outlasts this many recovery deadlines may be what brings the workers down."""
RETRY_SECONDS = 0.25
MAX_RETRY_SECONDS = 8.0
ERASE_SECONDS = 10.0
CLOSING_SECONDS = 2.0


class _Run:
    """A job from its start until its result has been stored."""

    def __init__(self, job: Record, on_reply: Callable[["_Run", jobs.Reply], None]) -> None:
        self.job = job
        self.id: str | None = None
        self.reply: jobs.Reply | None = None
        self.refusal: WriteRefused | None = None
        """Why its result could not be stored."""
        self._on_reply = on_reply

    def send(self, reply: jobs.Reply) -> None:
        self._on_reply(self, reply)


class _Lane:
    """The waiting jobs of one place. Those for the premises have their own, so they never wait for the cloud."""

    def __init__(self) -> None:
        self.queue = JobQueue()
        self.last_read_serial = 0
        self.last_read_body = b""


class DurableJobs:
    def __init__(
        self,
        connection: Connection,
        settings: Settings,
        start: Callable[[jobs.Request, int, Reader, str], None],
        stop: Callable[[str, str], None],
        must_wait: Callable[[str], bool],
    ) -> None:
        """`start` raises MidspanError for as long as the cluster cannot take the job. `stop` cancels a started one.

        The last argument of all three is an owner: a named key, whose ids are its own, or empty for all other callers.

        Give it a connection of its own: with a full disk, nats-server 2.9 stops reading from the one that wrote.
        """
        self._connection = connection
        self.store = JobStore(connection, round(3600e6 * settings.job_retention_hours))
        self._start = start
        self._stop = stop
        self._must_wait = must_wait
        self._max_running = settings.max_running
        self._lanes = {False: _Lane(), True: _Lane()}
        """By whether their jobs must stay on the premises."""
        self._queued_from: Index | None = None
        self._may_start = asyncio.Event()
        self._runs: dict[int, _Run] = {}
        """By their jobs' serials."""
        self._attempts: Counter[int] = Counter()
        self._submitting: set[str] = set()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._replies: asyncio.Queue[tuple[_Run, jobs.Reply]] = asyncio.Queue()

    @property
    def unstored(self) -> int:
        """Jobs that have been started and have no stored result yet."""
        return len(self._runs)

    def is_pending(self, id: str, owner: str = "") -> bool:
        """Whether a submitted job with this id waits or runs."""
        key = key_of(id, owner)
        record = self.store.index.get(key)
        return key in self._submitting or (record is not None and record.kind == "job")

    def _lock(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    def _lane_of(self, job: Record) -> _Lane:
        return self._lanes[job.stays_on_premises]

    # Requests.

    async def submit(
        self, request: jobs.Request, is_generating: Callable[[str], bool], owner: str = "", extra_seconds: int = 0
    ) -> jobs.Reply:
        """`is_generating` says whether a job that was not submitted has an id. `extra_seconds` add to the retention."""
        for name in ("stream", "ack"):
            if getattr(request, name):
                raise invalid(f"a submitted job cannot have {name}")
        id = request.id or uuid.uuid4().hex
        job = Record.of_job(key_of(id, owner), request, self.store.retention + 1_000_000 * extra_seconds, owner)
        async with self._lock(job.key):
            if known := await self.store.get(job.key):
                _check_same(id, known, job)
                return jobs.Reply(id=id, finished=known.kind == "result")
            if is_generating(id):
                raise MidspanError(f"a job with the id {id!r} is already running", "duplicate_id")
            self._check_room()
            self._submitting.add(job.key)
            try:
                await self.store.put(job, msgspec.json.encode(msgspec.structs.replace(request, id=id)))
            finally:
                self._submitting.remove(job.key)
        self._lane_of(job).queue.push(job)
        self._may_start.set()
        return jobs.Reply(id=id, finished=False)

    def _check_room(self) -> None:
        if self.store.index.pending + len(self._submitting) >= MAX_PENDING:
            raise MidspanError(f"{MAX_PENDING} submitted jobs are waiting already", "overloaded")
        # Room that comes free goes to the jobs that have been acknowledged.
        for run in self._runs.values():
            if run.refusal:
                raise StoreError(run.refusal.message)

    async def result(self, request: jobs.ResultRequest, owner: str = "") -> jobs.Reply | bytes | tuple[bytes, Headers]:
        record = await self.store.get(key_of(request.id, owner))
        if record is None:
            raise MidspanError("no job has this id, or its result has expired or been deleted", "not_found")
        if record.kind == "damaged":
            raise StoreError("what is stored for this id is damaged, or of a version that this release does not read")
        if record.kind == "job":
            return jobs.Reply(id=request.id, finished=False)

        limit = self._connection.max_payload
        step = limit - HEADER_ROOM
        parts = 1 if record.size <= limit else math.ceil(record.size / step)
        if request.part and request.part > parts:
            raise invalid(f"part is {request.part}, and the result's last is {parts}")
        if parts == 1:
            return await self.store.read(record)
        if not request.part:
            remedy = f'ask for each "part" from 1 to {parts} and join them, or use a client'
            message = f"the result takes {record.size} bytes and the broker carries {limit}; {remedy}"
            raise MidspanError(message, "reply_too_large")
        data = await self.store.read(record, (request.part - 1) * step, request.part * step)
        return data, {PART: f"{request.part}/{parts}"}

    async def states(self, request: stored.StatesRequest, owner: str = "") -> stored.States:
        return stored.States([await self._state(key_of(id, owner)) for id in request.ids])

    async def _state(self, key: str) -> stored.State:
        record = await self.store.get(key)
        if record is None:
            return "not_found"
        if record.kind == "job":
            return "running" if record.serial in self._runs else "waiting"
        if record.kind == "damaged":
            return "failed"
        if record.outcome is None:  # It was stored before the scheduler started.
            record.outcome = _outcome(msgspec.json.decode(await self.store.read(record), type=jobs.Reply))
        return record.outcome

    async def delete(self, request: jobs.DeleteRequest, owner: str = "") -> jobs.DeleteReply:
        """A job that waits or runs ends with no result."""
        key = key_of(request.id, owner)
        async with self._lock(key):
            if record := await self.store.get(key):
                await self.store.put(Record("deleted", key, expires=1), b"")
                self._end(record)
        return jobs.DeleteReply(request.id, deleted=record is not None)

    async def cancel(self, id: str, owner: str = "") -> bool:
        """Returns once the job's result, with what it has so far, is stored. False if it had ended."""
        key = key_of(id, owner)
        async with self._lock(key):
            try:
                job = await self.store.get(key)
            except NoJetStream:
                return False
            if job is None or job.kind != "job":
                return False
            reply = jobs.Reply(id=id, finished=True, choices=[jobs.Choice(0, "", [], "cancelled")])
            if run := self._runs.get(job.serial):
                if run.reply:
                    return False
                self._stop(id, owner)
                reply = run.reply or reply
            await self._store_result(job, reply)
        return True

    # Running jobs.

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_starting())
            tasks.create_task(self._keep_erasing())
            while True:
                run, reply = await self._replies.get()
                tasks.create_task(self._finish(run, reply))

    async def _keep_starting(self) -> None:
        pause = RETRY_SECONDS
        while True:
            self._may_start.clear()
            try:
                await self.store.open()
                await self._start_jobs()
                pause = RETRY_SECONDS
            except StoreError:
                pause = min(2 * pause, MAX_RETRY_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._may_start.wait()

    def _is_waiting(self, job: Record) -> bool:
        latest = self.store.index.get(job.key)
        return latest is job and job.serial not in self._runs

    async def _start_jobs(self) -> None:
        if self._queued_from is not self.store.index:
            self._queued_from = self.store.index
            stored = self.store.index.jobs()
            for lane in self._lanes.values():
                lane.queue = JobQueue(job for job in stored if self._lane_of(job) is lane)
        for lane in self._lanes.values():
            await self._start_jobs_of(lane)

    async def _start_jobs_of(self, lane: _Lane) -> None:
        while sum(self._lane_of(run.job) is lane for run in self._runs.values()) < self._max_running:
            job = lane.queue.pop(self._must_wait)
            if job is None:
                return
            if not self._is_waiting(job):
                continue
            try:
                await self._start_job(job)
            except MidspanError as error:
                if isinstance(error, Unreadable) or error.code == "duplicate_id":
                    # The trouble is this job's own, so it must not hold up the others.
                    asyncio.get_running_loop().call_later(MAX_RETRY_SECONDS, lane.queue.put_back, job)
                    continue
                lane.queue.put_back(job)
                return
            if self._is_waiting(job):  # It was turned back as it started.
                return

    async def _start_job(self, job: Record) -> None:
        # A cluster that is busy or not ready is offered the same job again and again.
        lane = self._lane_of(job)
        if lane.last_read_serial != job.serial:
            lane.last_read_body = await self.store.read(job)
            lane.last_read_serial = job.serial
        body = lane.last_read_body
        async with self._lock(job.key):
            if not self._is_waiting(job):
                return
            run = _Run(job, self._on_reply)
            self._runs[job.serial] = run
            try:
                request = msgspec.json.decode(body, type=jobs.Request)
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                run.send(jobs.failure_reply(invalid(f"the stored job cannot be read: {str(error)[:200]}")))
                return
            run.id = request.id
            try:
                self._start(request, len(body), run, owner_in(job.user))
            except MidspanError:
                del self._runs[job.serial]
                raise

    def _on_reply(self, run: _Run, reply: jobs.Reply) -> None:
        job = run.job
        if run.reply or self._runs.get(job.serial) is not run:
            return
        code = reply.error.code if reply.error else None
        if code == "worker_lost":
            self._attempts[job.serial] += 1
        may_recover = code == "worker_lost" and self._attempts[job.serial] < MAX_ATTEMPTS
        if may_recover or code in ("unavailable", "overloaded"):
            del self._runs[job.serial]
            # The store may have been read again since the job started.
            latest = self.store.index.get(job.key)
            if latest and latest.serial == job.serial:
                self._lane_of(latest).queue.put_back(latest)
        else:
            run.reply = reply
            self._replies.put_nowait((run, reply))

    async def _finish(self, run: _Run, reply: jobs.Reply) -> None:
        pause = RETRY_SECONDS
        while True:
            try:
                async with self._lock(run.job.key):
                    latest = await self.store.get(run.job.key)
                    if latest and latest.serial == run.job.serial:
                        await self._store_result(latest, reply)
                    self._end(run.job)
                    return
            except StoreError as error:
                run.refusal = error if isinstance(error, WriteRefused) else None
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_RETRY_SECONDS)

    async def _store_result(self, job: Record, reply: jobs.Reply) -> None:
        result = Record("result", job.key, job.fingerprint, expires=now() + job.retention, outcome=_outcome(reply))
        await self.store.put(result, msgspec.json.encode(reply))
        self._end(job)

    def _end(self, job: Record) -> None:
        """Lets go of a job that the store does not have any more."""
        self._attempts.pop(job.serial, None)
        run = self._runs.pop(job.serial, None)
        if run and run.id and not run.reply:
            self._stop(run.id, owner_in(run.job.user))
        self._may_start.set()

    # Erasing.

    async def _keep_erasing(self) -> None:
        has_warned = False
        while True:
            await asyncio.sleep(ERASE_SECONDS)
            if not self.store.is_open:
                continue
            try:
                await self.store.erase()
                has_warned = False
            except StoreError as error:
                if not has_warned:
                    log.warning("the text of ended jobs cannot be erased for now: %s", error.message)
                has_warned = True

    async def close(self) -> None:
        """Once `run` has ended: erases what is due, or as much of it as a moment allows."""

        async def erase() -> None:
            with contextlib.suppress(StoreError, TimeoutError):
                async with asyncio.timeout(CLOSING_SECONDS):
                    await self.store.erase()

        # In a task of its own, since the caller's may have been cancelled.
        await asyncio.create_task(erase())


def _outcome(reply: jobs.Reply) -> stored.State:
    if reply.error:
        return "failed"
    return "cancelled" if any(choice.finish_reason == "cancelled" for choice in reply.choices) else "completed"


def _check_same(id: str, known: Record, job: Record) -> None:
    if known.fingerprint == job.fingerprint:
        return
    if known.fingerprint == UNKNOWN:
        cause = "has a result from an earlier release, which did not record the request"
    else:
        cause = "was submitted with a different request"
    raise MidspanError(f"the id {id!r} {cause}; use another id, or delete that job", "duplicate_id")
