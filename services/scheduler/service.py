"""The scheduler's shell: the job API."""

import asyncio
import contextlib
import logging
import time
import traceback
import uuid
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import TypeVar

import msgspec
import nats
from nats.aio.msg import Msg

from midspan.services.scheduler.cluster.worker_monitor import WorkerMonitor
from midspan.services.scheduler.core.callers import STORED, RoundRobin, caller_of
from midspan.services.scheduler.core.sequence import ScheduledSequence
from midspan.services.scheduler.jobs.durable import DurableJobs
from midspan.services.scheduler.jobs.job import Job
from midspan.services.scheduler.jobs.readers import Readers
from midspan.services.scheduler.jobs.request_stats import RequestStats
from midspan.services.scheduler.jobs.response_stream import Reader, ResponseStream
from midspan.services.scheduler.text.input_processor import InputProcessor
from midspan.shared.protocol import jobs
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.parts import Headers
from midspan.shared.split.deployment import Deployment
from midspan.shared.tracing.propagation import parse_traceparent
from midspan.shared.tracing.span import Context
from midspan.shared.tracing.tracer import Tracer
from midspan.shared.transport.bus import Bus

log = logging.getLogger(__name__)
Body = TypeVar("Body")
Answer = msgspec.Struct | bytes | tuple[bytes, Headers] | None

TICK_SECONDS = 0.1
INLINE_REQUEST_BYTES = 4096
"""A larger request, or one with a grammar, is prepared on another thread, so that streams do not wait for it."""
MAX_STORE_CALLS = 1024
STOPPING = "the scheduler is shutting down"


def _failure(error: MidspanError) -> jobs.Reply:
    return jobs.Reply(finished=True, error=jobs.Failure(error.code, error.message))


class SchedulerService:
    def __init__(self, deployment: Deployment, tracer: Tracer) -> None:
        self._deployment = deployment
        self._settings = deployment.settings
        self._tracer = tracer
        self._input_processor = InputProcessor(deployment)
        self._long_requests: RoundRobin[Job] = RoundRobin()
        self._grammars: RoundRobin[Job] = RoundRobin()
        self._store_calls: set[asyncio.Task[None]] = set()
        self._draining = self._serving = False

    async def serve(self) -> None:
        self._monitor = monitor = WorkerMonitor(self._deployment, self._tracer)
        self._bus, self._tracker, settings = (bus := monitor.bus), monitor.tracker, self._settings
        self._readers = Readers(monitor.tracker, settings.reader_timeout)
        await bus.connect(settings.broker_url)
        with contextlib.suppress(nats.errors.NoRespondersError, TimeoutError):
            await bus.connection.request(jobs.STATUS, b"", timeout=2)
            raise MidspanError("another scheduler already serves this broker")
        store_bus = Bus()
        await store_bus.connect(settings.broker_url)
        durable = DurableJobs(store_bus.connection, settings, self._start_stored, self._stop_stored)
        self._durable = durable
        await monitor.listen()
        await bus.listen(jobs.GENERATE, partial(self._answer, jobs.Request, self._generate))
        await bus.listen(jobs.SUBMIT, partial(self._answer, jobs.Request, partial(self._ask_store, self._submit)))
        await bus.listen(
            jobs.RESULT, partial(self._answer, jobs.ResultRequest, partial(self._ask_store, durable.result))
        )
        await bus.listen(
            jobs.DELETE, partial(self._answer, jobs.DeleteRequest, partial(self._ask_store, durable.delete))
        )
        await bus.listen(jobs.ACK, partial(self._answer, jobs.AckRequest, self._acknowledge))
        await bus.listen(jobs.CANCEL, partial(self._answer, jobs.CancelRequest, self._cancel))
        await bus.listen(jobs.STATUS, partial(self._answer, jobs.StatusRequest, self._status))
        self._serving = True
        try:
            preparing = map(self._prepare, (self._long_requests, self._grammars))
            await asyncio.gather(bus.watch(), self._tick(), durable.run(), *preparing)
        finally:
            self._tracker.fail_all(MidspanError(STOPPING, "unavailable"))
            await bus.settle()
            await durable.close()

    async def drain(self) -> None:
        """Takes no more jobs, and returns once those in hand have been answered."""
        self._draining = True
        while self._serving and (self._tracker.by_id or self._durable.unstored or not self._readers.drained):
            await asyncio.sleep(0.02)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._monitor.tick()
            self._watch_readers()
            await self._bus.flush()

    # Requests and their replies.

    def _answer(self, kind: type[Body], handle: Callable[[Body, Msg], Answer], message: Msg) -> None:
        try:
            try:
                body = msgspec.json.decode(message.data.removeprefix(b"\xef\xbb\xbf").strip() or b"{}", type=kind)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise MidspanError(str(error)[:500], "invalid_request") from None
            self._reply(message, handle(body, message))
        except MidspanError as error:
            self._reply(message, _failure(error))

    def _reply(self, message: Msg, reply: Answer) -> None:
        if not reply or not message.reply:
            return
        if isinstance(reply, tuple):
            self._bus.send(message.reply, *reply)
        else:
            self._bus.send(message.reply, reply if isinstance(reply, bytes) else msgspec.json.encode(reply))

    def _ask_store(self, ask: Callable[[Body], Awaitable[Answer]], body: Body, message: Msg) -> None:
        async def answer() -> None:
            try:
                self._reply(message, await ask(body))
            except MidspanError as error:
                self._reply(message, _failure(error))
            await self._bus.flush()

        if len(self._store_calls) >= MAX_STORE_CALLS:
            raise MidspanError(f"{MAX_STORE_CALLS} requests are waiting for the job store already", "overloaded")
        self._store_calls.add(task := asyncio.create_task(answer()))
        task.add_done_callback(self._store_calls.discard)

    # Starting a job.

    def _generate(self, request: jobs.Request, message: Msg) -> None:
        if not message.reply:
            return
        if request.id and self._durable.is_pending(request.id):
            raise MidspanError(f"a submitted job with the id {request.id!r} has not ended", "duplicate_id")
        id = request.id or uuid.uuid4().hex
        caller = caller_of(id, request.user)
        self._make_room(request, caller)
        headers = {name.lower(): value for name, value in (message.headers or {}).items()}
        response = ResponseStream(self._bus, message.reply, bool(request.ack))
        self._readers.add(id, response)
        job = self._accept(id, request, caller, response, parse_traceparent(headers.get("traceparent")))
        if not request.ack and not request.timeout_ms:
            self._watch_progress(job)
        self._start(job, caller, len(message.data))

    async def _submit(self, request: jobs.Request) -> jobs.Reply:
        """What can never run is refused now, and not stored."""
        await asyncio.to_thread(self._first_sequence, request, self._deployment.config.max_position_embeddings)
        return await self._durable.submit(request, self._tracker.by_id.__contains__)

    def _start_stored(self, request: jobs.Request, size: int, reader: Reader) -> None:
        if not self._monitor.membership.ready:
            raise MidspanError("the cluster is not ready", "unavailable")
        self._make_room(request, STORED)
        self._start(self._accept(request.id or "", request, STORED, reader, None), STORED, size)

    def _stop_stored(self, id: str) -> None:
        if job := self._tracker.by_id.get(id):
            self._tracker.cancel(job)
            self._tracker.plan()

    def _make_room(self, request: jobs.Request, caller: Hashable) -> None:
        membership = self._monitor.membership
        if self._draining:
            raise MidspanError(STOPPING, "unavailable")
        if not self._monitor.accepts:
            raise MidspanError(f"the cluster is not ready: {membership.problem}", "unavailable")
        if (id := request.id) and (id in self._tracker.by_id or self._readers.is_sending(id)):
            raise MidspanError(f"a job with the id {id!r} is already running", "duplicate_id")
        if shortage := membership.shortage:
            raise MidspanError(shortage, "overloaded")
        self._tracker.make_room(request, caller, self._settings.max_waiting)

    def _accept(self, id: str, request: jobs.Request, caller: Hashable, reader: Reader, parent: Context | None) -> Job:
        account = RequestStats(request, self._tracer, self._settings.model, not self._settings.unsplit, parent)
        job = Job(id, request, reader, account, self._input_processor)
        self._tracker.accept(job, caller)
        if request.timeout_ms:
            late = MidspanError(f"the job did not finish within {request.timeout_ms} ms", "timeout")
            job.alarm = self._bus.later(request.timeout_ms / 1000, partial(self._fail, job, late))
        return job

    def _watch_progress(self, job: Job) -> None:
        """Nothing shows that a plain request's reader has gone, so only time can take it out of the queue."""
        patience = self._settings.request_timeout
        left = job.account.progressed + patience - time.monotonic()
        if left <= 0:
            self._fail(job, MidspanError(f"the job made no progress for {patience:g} seconds", "timeout"))
        elif self._tracker.holds(job):
            job.alarm = self._bus.later(left, partial(self._watch_progress, job))

    def _start(self, job: Job, caller: Hashable, size: int) -> None:
        request = job.request
        if request.response_format or request.structured_outputs or request.tool_choice:
            self._grammars.put(caller, job)
        elif size > INLINE_REQUEST_BYTES:
            self._long_requests.put(caller, job)
        else:
            self._admit(job, self._tokenize(job))

    def _tokenize(self, job: Job) -> ScheduledSequence | MidspanError:
        try:
            return self._first_sequence(job.request, self._tracker.scheduler.kv_cache.max_tokens)
        except MidspanError as error:
            return error

    def _first_sequence(self, request: jobs.Request, kv_tokens: int) -> ScheduledSequence:
        """Raises only MidspanError, since one request's content must not stop the others."""
        try:
            return self._input_processor.sequence(request, self._input_processor.tokens(request), kv_tokens)
        except MidspanError:
            raise
        except Exception as error:
            # Not its message, which may quote the user's text.
            place, kind = traceback.extract_tb(error.__traceback__)[-1], type(error).__name__
            log.error("%s in preparing a request, at %s:%s", kind, place.filename, place.lineno)
            raise MidspanError(f"the request could not be prepared: {kind}", "invalid_request") from None

    async def _prepare(self, queue: RoundRobin[Job]) -> None:
        while True:
            job = await queue.get()
            if self._tracker.holds(job):
                self._admit(job, await asyncio.to_thread(self._tokenize, job))
                await self._bus.flush()

    def _admit(self, job: Job, first: ScheduledSequence | MidspanError) -> None:
        if isinstance(first, MidspanError):
            self._fail(job, first)
        elif self._tracker.holds(job):
            self._tracker.submit(job, first)

    def _fail(self, job: Job, error: MidspanError) -> None:
        if self._tracker.holds(job):
            self._tracker.fail(job, error)
            self._tracker.plan()

    # Jobs in hand.

    def _acknowledge(self, request: jobs.AckRequest, message: Msg) -> jobs.AckReply | None:
        return self._readers.acknowledge(request, message.reply)

    def _watch_readers(self) -> None:
        now = time.monotonic()
        if not self._monitor.membership.broker_works() and self._monitor.accepts:
            self._readers.forgive_silence(now)  # It may be the broker's.
        self._readers.watch(now)

    def _cancel(self, request: jobs.CancelRequest, message: Msg) -> jobs.CancelReply | None:
        async def cancel_stored(id: str) -> jobs.CancelReply:
            return jobs.CancelReply(id, await self._durable.cancel(id))

        job = self._tracker.by_id.get(request.id)
        if not job or self._durable.is_pending(request.id):
            self._ask_store(cancel_stored, request.id, message)
            return None
        self._tracker.cancel(job)
        self._tracker.plan()
        return jobs.CancelReply(request.id, cancelled=True)

    def _status(self, _: jobs.StatusRequest, __: Msg) -> jobs.Status:
        deployment, membership, scheduler = self._deployment, self._monitor.membership, self._tracker.scheduler
        usage = scheduler.kv_cache.usage()
        problem = STOPPING if self._draining else membership.problem
        return jobs.Status(
            ready=not problem,
            problem=problem or membership.shortage,
            model=self._settings.model,
            revision=deployment.checkpoint.revision,
            dtype=deployment.dtype,
            edge_layers=None if self._settings.unsplit else self._settings.edge_layers,
            context_tokens=deployment.config.max_position_embeddings,
            kv_cache_tokens=usage.capacity,
            max_sequence_tokens=min(deployment.config.max_position_embeddings, scheduler.kv_cache.max_tokens),
            kv_free_tokens=usage.free,
            kv_cached_tokens=usage.idle,
            kv_touched_tokens=usage.touched,
            kv_spilled_tokens=usage.offloaded,
            restored_tokens=usage.restored,
            preemptions=scheduler.preemptions,
            recoveries=self._monitor.recoveries,
            running=len(scheduler.running),
            waiting=self._tracker.waiting,
            pipeline=membership.pipeline if membership.ready else None,
            workers={role: one.heartbeat.worker for role, one in membership.present.items() if one.heartbeat.worker},
        )
