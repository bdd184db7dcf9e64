"""The scheduler's shell: the job API on one side, the workers on the other."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import msgspec
import nats
from nats.aio.msg import Msg

from midspan.kernels.batch import BLOCK_TOKENS
from midspan.services.scheduler.account import Account
from midspan.services.scheduler.blocks import BlockPool
from midspan.services.scheduler.docket import Docket
from midspan.services.scheduler.intake import Intake
from midspan.services.scheduler.job import Job
from midspan.services.scheduler.membership import Membership
from midspan.services.scheduler.outlet import Outlet
from midspan.services.scheduler.planner import Planner, Sequence
from midspan.services.scheduler.step_spans import StepSpans
from midspan.shared import jobs
from midspan.shared.bus import Bus
from midspan.shared.deployment import Deployment
from midspan.shared.errors import MidspanError
from midspan.shared.messages import PROTOCOL, CloudTimes, Greeting, Heartbeat, Refusal, Result, Role, Subjects
from midspan.shared.telemetry import Context, Tracer

log = logging.getLogger(__name__)
Body = TypeVar("Body")

TICK_SECONDS = 0.25
INLINE_REQUEST_BYTES = 4096
"""A larger request, or one with a grammar, is prepared on another thread, so that streams do not wait for it."""


class Scheduler:
    def __init__(self, deployment: Deployment, tracer: Tracer) -> None:
        self._deployment = deployment
        self._settings = deployment.settings
        self._tracer = tracer
        self._subjects = Subjects()
        self._intake = Intake(deployment)
        # From the clock, so that a restarted scheduler never repeats an epoch.
        self._membership = Membership(deployment.identity(), time.time_ns() // 1_000_000)
        self._docket: Docket | None = None
        self._spans = StepSpans(tracer, deployment)
        self._outlets: dict[str, Outlet] = {}
        """By the job's id. One outlives its job for as long as a large reply takes to be read."""
        self._tokenizing: asyncio.Queue[Job] = asyncio.Queue()

    async def serve(self) -> None:
        self._bus = bus = Bus(lambda reason: self._update(self._membership.fault(reason, time.monotonic())))
        await bus.connect(self._settings.broker_url)
        with contextlib.suppress(nats.errors.NoRespondersError, TimeoutError):
            await bus.connection.request(jobs.STATUS, b"", timeout=2)
            raise MidspanError("another scheduler already serves this broker")
        await bus.subscribe(self._subjects.results, Result, self._on_result, in_parts=True)
        await bus.subscribe(self._subjects.cloud_times, CloudTimes, self._spans.hear_cloud)
        for role in ("edge", "cloud"):
            await bus.listen(self._subjects.heartbeats(role), partial(self._on_heartbeat, role))
        await bus.listen(jobs.GENERATE, partial(self._answer, jobs.Request, self._generate))
        await bus.listen(jobs.ACK, partial(self._answer, jobs.AckRequest, self._acknowledge))
        await bus.listen(jobs.CANCEL, partial(self._answer, jobs.CancelRequest, self._cancel))
        await bus.listen(jobs.STATUS, partial(self._answer, jobs.StatusRequest, self._status))
        try:
            await asyncio.gather(bus.watch(), self._tick(), self._tokenize_long_prompts())
        finally:
            if self._docket and bus.connection.is_connected:
                self._docket.fail_all(MidspanError("the scheduler is shutting down", "unavailable"))
                await bus.flush()
                with contextlib.suppress(nats.errors.Error):
                    await bus.connection.flush(timeout=1)

    # The workers.

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._update(self._membership.tick(time.monotonic()))
            self._watch_readers()
            await self._bus.flush()

    def _on_heartbeat(self, role: Role, message: Msg) -> None:
        try:
            greeting = msgspec.msgpack.decode(message.data, type=Greeting)
            heartbeat = msgspec.msgpack.decode(message.data, type=Heartbeat) if greeting.protocol == PROTOCOL else None
        except (msgspec.DecodeError, UnicodeDecodeError):
            log.warning("ignored an unreadable heartbeat")
            return
        stranger = f"its protocol version is {greeting.protocol}, but the scheduler's is {PROTOCOL}"
        if reason := self._membership.vet(role, heartbeat) if heartbeat else stranger:
            log.warning("refused the %s: %r", role, reason)
            self._membership.refuse(role, reason)
            self._bus.send(self._subjects.to(role), Refusal(greeting.instance, reason))
        elif heartbeat:
            self._update(self._membership.hear(role, heartbeat, time.monotonic()))

    def _update(self, fault: str | None) -> None:
        membership = self._membership
        if fault and self._docket:
            log.warning("not serving: %r", fault)
            self._docket.fail_all(MidspanError(fault, "worker_lost"))
            self._docket = None
        if self._bus.connection.is_connected and (connect := membership.begin(time.monotonic())):
            for role in membership.roles:
                self._bus.send(self._subjects.to(role), connect)
        if membership.ready and not self._docket:
            pool = BlockPool(membership.kv_blocks, membership.spill_blocks)
            planner = Planner(membership.epoch, pool, self._settings.max_running)
            self._docket = Docket(self._bus, self._subjects, planner, self._spans)
            log.info("serving %s with room for %d tokens", self._settings.model, pool.capacity * BLOCK_TOKENS)
        if self._docket and bool(shortage := membership.shortage) != self._docket.planner.pool.frugal:
            log.warning("%s", f"admitting nothing: {shortage}" if shortage else "there is memory again")
            self._docket.planner.be_frugal(bool(shortage))
            self._docket.plan()

    def _on_result(self, result: Result) -> None:
        if self._docket and result.epoch == self._docket.planner.epoch:
            if result.number == self._docket.results:
                self._docket.apply(result)
            else:
                self._update(self._membership.fault("a result from the edge was lost", time.monotonic()))

    # The job API.

    def _answer(self, kind: type[Body], handle: Callable[[Body, Msg], msgspec.Struct | None], message: Msg) -> None:
        try:
            try:
                body = msgspec.json.decode(message.data.removeprefix(b"\xef\xbb\xbf").strip() or b"{}", type=kind)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise MidspanError(str(error)[:500], "invalid_request") from None
            reply = handle(body, message)
        except MidspanError as error:
            reply = jobs.Reply(finished=True, error=jobs.Failure(error.code, error.message))
        if reply and message.reply:
            self._bus.send(message.reply, msgspec.json.encode(reply))

    def _generate(self, request: jobs.Request, message: Msg) -> None:
        if not message.reply:
            return
        if not (docket := self._docket):
            raise MidspanError(f"the cluster is not ready: {self._membership.problem}", "unavailable")
        if request.id and self._has_job(request.id):
            raise MidspanError(f"a job with the id {request.id!r} is already running", "duplicate_id")
        if shortage := self._membership.shortage:
            raise MidspanError(shortage, "overloaded")
        if docket.waiting >= self._settings.max_waiting:
            raise MidspanError(f"the queue is full, at {self._settings.max_waiting} requests", "overloaded")
        settings, id = self._settings, request.id or uuid.uuid4().hex
        parent = Context.parse(
            {name.lower(): value for name, value in (message.headers or {}).items()}.get("traceparent")
        )
        account = Account(request, self._tracer, settings.model, not settings.unsplit, parent)
        self._outlets[id] = outlet = Outlet(self._bus, message.reply, bool(request.ack))
        docket.accept(job := Job(id, request, outlet, account, self._intake))
        # Nothing shows that a plain request's reader has gone, so only time can bound it.
        if milliseconds := request.timeout_ms or (0 if request.ack else settings.request_timeout * 1000):
            late = MidspanError(f"the job did not finish within {milliseconds:.0f} ms", "timeout")
            job.alarm = self._bus.later(milliseconds / 1000, partial(self._fail, job, late))
        if (
            len(message.data) > INLINE_REQUEST_BYTES
            or request.response_format
            or request.structured_outputs
            or request.tool_choice
        ):
            self._tokenizing.put_nowait(job)
        else:
            self._admit(job, self._tokenize(job, docket))

    def _tokenize(self, job: Job, docket: Docket) -> Sequence | MidspanError:
        try:
            kv_tokens = docket.planner.pool.capacity * BLOCK_TOKENS
            return self._intake.sequence(job.request, self._intake.tokens(job.request), kv_tokens)
        except MidspanError as error:
            return error

    async def _tokenize_long_prompts(self) -> None:
        while True:
            job = await self._tokenizing.get()
            if self._docket and self._docket.holds(job):
                self._admit(job, await asyncio.to_thread(self._tokenize, job, self._docket))
                await self._bus.flush()

    def _admit(self, job: Job, first: Sequence | MidspanError) -> None:
        if isinstance(first, MidspanError):
            self._fail(job, first)
        elif self._docket and self._docket.holds(job):
            self._docket.submit(job, first)

    def _fail(self, job: Job, error: MidspanError) -> None:
        if self._docket and self._docket.holds(job):
            self._docket.fail(job, error)
            self._docket.plan()

    def _has_job(self, id: str) -> bool:
        return id in self._outlets and not self._outlets[id].drained

    def _acknowledge(self, request: jobs.AckRequest, _: Msg) -> jobs.AckReply:
        if has_job := self._has_job(request.id):
            self._outlets[request.id].acknowledge(request.messages)
        return jobs.AckReply(request.id, has_job)

    def _watch_readers(self) -> None:
        now, patience = time.monotonic(), self._settings.reader_timeout
        for id, outlet in list(self._outlets.items()):
            if not outlet.drained and outlet.silent_for(now) > patience:
                error = MidspanError(f"the reader acknowledged nothing for {patience:g} seconds", "reader_stalled")
                if self._docket and id in self._docket.by_id:
                    self._fail(self._docket.by_id[id], error)
                else:
                    outlet.send(jobs.Reply(id=id, finished=True, error=jobs.Failure(error.code, error.message)))
            if outlet.drained:
                del self._outlets[id]

    def _cancel(self, request: jobs.CancelRequest, _: Msg) -> jobs.CancelReply:
        if not self._docket or not (job := self._docket.by_id.get(request.id)):
            return jobs.CancelReply(request.id, cancelled=False)
        self._docket.cancel(job)
        self._docket.plan()
        return jobs.CancelReply(request.id, cancelled=True)

    def _status(self, _: jobs.StatusRequest, __: Msg) -> jobs.Status:
        deployment, members = self._deployment, self._membership.members
        planner = self._docket.planner if self._docket else Planner(0, BlockPool(0), 0)
        pool = planner.pool
        return jobs.Status(
            ready=self._docket is not None,
            problem=self._membership.problem or self._membership.shortage,
            model=self._settings.model,
            revision=deployment.checkpoint.revision,
            dtype=deployment.dtype,
            edge_layers=None if self._settings.unsplit else self._settings.edge_layers,
            context_tokens=deployment.config.max_position_embeddings,
            kv_cache_tokens=pool.capacity * BLOCK_TOKENS,
            kv_free_tokens=pool.free * BLOCK_TOKENS,
            kv_cached_tokens=len(pool.idle) * BLOCK_TOKENS,
            kv_touched_tokens=pool.touched * BLOCK_TOKENS,
            kv_spilled_tokens=len(pool.spilled) * BLOCK_TOKENS,
            restored_tokens=pool.restored * BLOCK_TOKENS,
            preemptions=planner.preemptions,
            running=len(planner.running),
            waiting=self._docket.waiting if self._docket else 0,
            pipeline=self._membership.pipeline if self._docket else None,
            workers={role: member.heartbeat.worker for role, member in members.items() if member.heartbeat.worker},
        )
