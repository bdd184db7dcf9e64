"""The scheduler service: it serves the job API, and hands each job to its model's tracker."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Hashable
from functools import partial

import nats

from midspan.services.scheduler.core.callers import STORED, caller_of
from midspan.services.scheduler.jobs.call import Call
from midspan.services.scheduler.jobs.durable import DurableJobs
from midspan.services.scheduler.jobs.gate import Gate
from midspan.services.scheduler.jobs.job import Job, JobName
from midspan.services.scheduler.jobs.objects import Objects
from midspan.services.scheduler.jobs.readers import Readers
from midspan.services.scheduler.jobs.request_stats import RequestStats
from midspan.services.scheduler.jobs.response_stream import Reader, ResponseStream
from midspan.services.scheduler.jobs.retrieval import Retrieval
from midspan.services.scheduler.jobs.switchboard import Response, Switchboard
from midspan.services.scheduler.served_models import ServedModel, ServedModels
from midspan.services.scheduler.text_services import TextServices
from midspan.shared.protocol import jobs, stored
from midspan.shared.protocol.errors import MidspanError, invalid
from midspan.shared.split.deployment import Deployment
from midspan.shared.tracing.propagation import parse_traceparent
from midspan.shared.tracing.tracer import Tracer
from midspan.shared.transport.bus import Bus

TICK_SECONDS = 0.1
STOPPING = "the scheduler is shutting down"
STORED_ROUTE = "stored"
"""In the access log, the run of a submitted job."""


class SchedulerService:
    def __init__(self, deployment: Deployment, tracer: Tracer) -> None:
        self._deployment = deployment
        self._settings = deployment.settings
        self._tracer = tracer
        self._gate = Gate(self._settings)
        self._draining = False
        self._serving = False

    async def serve(self) -> None:
        settings = self._settings
        self._models = ServedModels(self._deployment, self._tracer)
        self._bus = self._models.bus
        self._switchboard = Switchboard(self._bus, self._gate)
        self._readers = Readers([model.tracker for model in self._models], settings.reader_timeout)
        self._retrieval = Retrieval(self._bus, settings, self._gate)
        await self._bus.connect(settings.broker_url)
        with contextlib.suppress(nats.errors.NoRespondersError, TimeoutError):
            await self._bus.connection.request(jobs.STATUS, b"", timeout=2)
            raise MidspanError("another scheduler already serves this broker")
        store_bus = Bus()
        await store_bus.connect(settings.broker_url)
        self._durable = DurableJobs(
            store_bus.connection, settings, self._start_stored, self._stop_stored, self._gate.must_wait
        )
        for model in self._models:
            await model.monitor.listen()
        await self._retrieval.listen()
        await self._listen()
        self._serving = True
        try:
            await asyncio.gather(
                self._bus.watch(),
                self._tick(),
                self._durable.run(),
                *(model.preparation.run() for model in self._models),
            )
        finally:
            for model in self._models:
                model.tracker.fail_all(MidspanError(STOPPING, "unavailable"))
            await self._retrieval.close(MidspanError(STOPPING, "unavailable"))
            self._gate.close()
            await self._bus.settle()
            await self._durable.close()

    async def drain(self) -> None:
        """Takes no more jobs, and returns once those in hand have been answered."""
        self._draining = True
        while self._serving and self._has_work():
            await asyncio.sleep(0.02)

    def _has_work(self) -> bool:
        has_jobs = any(model.tracker.by_name for model in self._models) or self._retrieval.in_hand
        return bool(has_jobs or self._durable.unstored or not self._readers.drained)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for model in self._models:
                model.monitor.tick()
            self._watch_readers()
            for job in self._gate.revoked_jobs():
                if holder := self._models.holding(job.name):
                    holder.preparation.fail(job, MidspanError("the API key has been revoked", "unauthorized"))
            await self._bus.flush()

    async def _listen(self) -> None:
        listen = self._switchboard.listen
        listen_slowly = self._switchboard.listen_slowly
        texts = TextServices(self._models, self._gate)
        objects = Objects(self._durable.store)
        await listen(jobs.GENERATE, jobs.Request, self._generate)
        await listen_slowly(jobs.SUBMIT, jobs.Request, self._submit)
        await listen_slowly(jobs.RESULT, jobs.ResultRequest, self._result)
        await listen_slowly(jobs.DELETE, jobs.DeleteRequest, self._delete)
        await listen_slowly(jobs.PREVIEW, jobs.PreviewRequest, texts.preview)
        await listen_slowly(jobs.TOKENIZE, jobs.TokenizeRequest, texts.tokenize)
        await listen_slowly(jobs.DETOKENIZE, jobs.DetokenizeRequest, texts.detokenize)
        await listen_slowly(stored.SUBMIT_HELD, stored.HeldSubmission, self._submit_held)
        # A poll is routine, and the gateway logs the request that it keeps objects for.
        await listen_slowly(stored.STATES, stored.StatesRequest, self._states, is_logged=False)
        await listen_slowly(stored.PUT_OBJECT, stored.PutObject, objects.put, is_logged=False)
        await listen_slowly(stored.GET_OBJECT, stored.ObjectRequest, objects.get, is_logged=False)
        await listen_slowly(stored.LIST_OBJECTS, stored.ListObjects, objects.list, is_logged=False)
        await listen_slowly(stored.DELETE_OBJECT, stored.ObjectRequest, objects.delete, is_logged=False)
        await listen(jobs.EMBED, jobs.EmbedRequest, self._embed)
        await listen(jobs.RERANK, jobs.RerankRequest, self._rerank)
        await listen(jobs.ACK, jobs.AckRequest, self._acknowledge)
        await listen(jobs.CANCEL, jobs.CancelRequest, self._cancel)
        await listen(jobs.STATUS, jobs.StatusRequest, self._status)

    # Starting a job.

    def _generate(self, request: jobs.Request, call: Call) -> None:
        if not call.inbox:
            return
        model = self._models.chosen_by(request)
        request = self._permitted(model, request, call)
        self._gate.check_room(call.key)
        if request.id and self._durable.is_pending(request.id, call.owner):
            raise MidspanError(f"a submitted job with the id {request.id!r} has not ended", "duplicate_id")
        id = request.id or uuid.uuid4().hex
        caller = caller_of(id, request.user, call.owner)
        gets_pseudonyms = model.pseudonyms.applies_to(request)
        model.monitor.images.check(request, gets_pseudonyms)
        model.preparation.check_room_for_images(sum(len(image.data) for image in request.images))
        self._make_room(model, request, caller, call.owner)
        response = ResponseStream(self._bus, call.inbox, bool(request.ack))
        self._readers.add(JobName(id, call.owner), response)
        job = self._accept(model, id, request, call, caller, response)
        if not request.ack and not request.timeout_ms:
            self._watch_progress(model, job)
        model.preparation.start(job, caller, call.size, gets_pseudonyms)

    def _permitted(self, model: ServedModel, request: jobs.Request, call: Call) -> jobs.Request:
        call.model = request.model or call.model
        return self._gate.permitted(call, request, model.names, model.pseudonyms.is_on)

    async def _submit(self, request: jobs.Request, call: Call, extra_seconds: int = 0) -> jobs.Reply:
        """What can never run is refused now, and not stored. A key's other limits hold the job back in the store."""
        if request.images:
            raise invalid(f"a submitted job takes no images; send it to {jobs.GENERATE}", "messages")
        model = self._models.chosen_by(request)
        request = self._permitted(model, request, call)
        model.pseudonyms.applies_to(request)
        context = model.deployment.config.max_position_embeddings
        await asyncio.to_thread(model.preparation.first_sequence, request, context)
        return await self._durable.submit(
            model.pinned(request),
            lambda id: self._models.holding(JobName(id, call.owner)) is not None,
            call.owner,
            extra_seconds,
        )

    async def _submit_held(self, body: stored.HeldSubmission, call: Call) -> jobs.Reply:
        return await self._submit(body.request, call, body.extra_seconds)

    async def _states(self, request: stored.StatesRequest, call: Call) -> Response:
        return await self._durable.states(request, call.owner)

    async def _result(self, request: jobs.ResultRequest, call: Call) -> Response:
        return await self._durable.result(request, call.owner)

    async def _delete(self, request: jobs.DeleteRequest, call: Call) -> Response:
        return await self._durable.delete(request, call.owner)

    def _start_stored(self, request: jobs.Request, size: int, reader: Reader, owner: str) -> None:
        call = Call(STORED_ROUTE)
        try:
            call.key = self._gate.key_of(owner)
            model = self._models.chosen_by(request)
        except MidspanError as error:  # The key or the models have changed since it was submitted.
            return self._refuse_stored(request, reader, call, error)
        model.monitor.cloud.admit()
        if not model.monitor.membership.ready or model.pseudonyms.problem:
            raise MidspanError("the cluster is not ready", "unavailable")
        try:
            request = self._permitted(model, request, call)
            gets_pseudonyms = model.pseudonyms.applies_to(request)
        except MidspanError as error:  # The key's limits or the settings have.
            return self._refuse_stored(request, reader, call, error)
        self._gate.check_room(call.key)
        self._make_room(model, request, STORED, owner)
        job = self._accept(model, request.id or "", request, call, STORED, reader)
        return model.preparation.start(job, STORED, size, gets_pseudonyms)

    def _refuse_stored(self, request: jobs.Request, reader: Reader, call: Call, error: MidspanError) -> None:
        reader.send(jobs.failure_reply(error, request.id))
        self._gate.log(call, error)

    def _stop_stored(self, id: str, owner: str) -> None:
        self._stop(JobName(id, owner))

    def _stop(self, name: JobName) -> None:
        if model := self._models.holding(name):
            model.tracker.cancel(model.tracker.by_name[name])
            model.tracker.plan()

    def _make_room(self, model: ServedModel, request: jobs.Request, caller: Hashable, owner: str) -> None:
        membership = model.monitor.membership
        self._check_open()
        model.monitor.cloud.admit()
        if not model.monitor.accepts:
            what = "the local model" if model is self._models.local else "the cluster"
            raise MidspanError(f"{what} is not ready: {membership.problem}", "unavailable")
        name = JobName(request.id or "", owner)
        if name.id and (self._models.holding(name) or self._readers.is_sending(name)):
            raise MidspanError(f"a job with the id {name.id!r} is already running", "duplicate_id")
        if shortage := membership.shortage:
            raise MidspanError(shortage, "overloaded")
        model.tracker.make_room(request, caller, self._settings.max_waiting)

    def _accept(
        self, model: ServedModel, id: str, request: jobs.Request, call: Call, caller: Hashable, reader: Reader
    ) -> Job:
        request = self._gate.scoped(call, request)
        parent = parse_traceparent(call.traceparent)
        stats = RequestStats(request, self._tracer, model.deployment.settings.model, model.runs_on == "split", parent)
        job = Job(id, request, reader, stats, model.input_processor, call.owner)
        self._gate.open_job(call, job)
        job.on_end = partial(self._gate.close_job, call, job)
        model.tracker.accept(job, caller)
        if request.timeout_ms:
            late = MidspanError(f"the job did not finish within {request.timeout_ms} ms", "timeout")
            job.timer = self._bus.later(request.timeout_ms / 1000, partial(model.preparation.fail, job, late))
        return job

    def _watch_progress(self, model: ServedModel, job: Job) -> None:
        """Nothing shows that a plain request's reader has gone, so only time can take it out of the queue."""
        timeout = self._settings.request_timeout
        left = job.stats.progressed_at + timeout - time.monotonic()
        if left <= 0:
            model.preparation.fail(job, MidspanError(f"the job made no progress for {timeout:g} seconds", "timeout"))
        elif model.tracker.holds(job):
            job.timer = self._bus.later(left, partial(self._watch_progress, model, job))

    def _embed(self, request: jobs.EmbedRequest, call: Call) -> None:
        self._check_open()
        self._retrieval.embed(request, call)

    def _rerank(self, request: jobs.RerankRequest, call: Call) -> None:
        self._check_open()
        self._retrieval.rerank(request, call)

    def _check_open(self) -> None:
        if self._draining:
            raise MidspanError(STOPPING, "unavailable")

    # Jobs in hand.

    def _acknowledge(self, request: jobs.AckRequest, call: Call) -> jobs.AckReply | None:
        if JobName(request.id, call.owner) in self._retrieval.in_hand and not request.resume:
            return jobs.AckReply(request.id, has_job=True)
        return self._readers.acknowledge(request, call.inbox, call.owner)

    def _watch_readers(self) -> None:
        now = time.monotonic()
        if any(not model.monitor.membership.broker_works() and model.monitor.accepts for model in self._models):
            self._readers.forgive_silence(now)  # The broker may have lost their acknowledgements.
        self._readers.watch(now)

    def _cancel(self, request: jobs.CancelRequest, call: Call) -> jobs.CancelReply | None:
        async def cancel_stored(id: str, call: Call) -> jobs.CancelReply:
            return jobs.CancelReply(id, await self._durable.cancel(id, call.owner))

        name = JobName(request.id, call.owner)
        if self._retrieval.cancel(name):
            return jobs.CancelReply(request.id, cancelled=True)
        if not self._models.holding(name) or self._durable.is_pending(request.id, call.owner):
            call.route = jobs.CANCEL  # The gateway's cancellation is not a second request to the HTTP route.
            self._switchboard.answer_later(cancel_stored, request.id, call)
            return None
        self._stop(name)
        return jobs.CancelReply(request.id, cancelled=True)

    def _status(self, _: jobs.StatusRequest, __: Call) -> jobs.Status:
        deployment = self._deployment
        monitor = self._models.main.monitor
        local = [self._models.local.status()] if self._models.local else []
        membership = monitor.membership
        encoder = monitor.encoder
        scheduler = monitor.tracker.scheduler
        usage = scheduler.kv_cache.usage()
        cloud = monitor.cloud
        problem = STOPPING if self._draining else cloud.problem or monitor.pseudonyms.problem or monitor.images.problem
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
            recoveries=monitor.recoveries,
            running=len(scheduler.running),
            waiting=monitor.tracker.waiting,
            pipeline=membership.pipeline if membership.ready else None,
            workers={role: one.heartbeat.worker for role, one in membership.present.items() if one.heartbeat.worker},
            models=[*local, *self._retrieval.statuses()],
            pseudonyms=monitor.pseudonyms.is_on,
            name_model=encoder.model.name_model if encoder.model and encoder.is_present else None,
            cause=(cloud.cause or "site_not_ready") if problem else None,
            site_certificate_days=monitor.certificate_days("edge"),
            cloud_certificate_days=monitor.certificate_days("cloud"),
        )
