"""The edge's shell: runs the stages that the pipeline picks, and talks to the cloud and the scheduler."""

import asyncio
import time
from collections import deque
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch

from midspan.kernels.batch import Chunk, sampled_rows
from midspan.kernels.ops import Taps
from midspan.services.edge.calibration import Calibration
from midspan.services.edge.core.batch_policy import BatchPolicy, Observation
from midspan.services.edge.core.link_meter import LinkMeter
from midspan.services.edge.core.pipeline import Pipeline
from midspan.services.edge.core.step import Drafting, EdgeStep
from midspan.services.edge.sampling.sampler import Sampler
from midspan.services.edge.spec_decode.draft_model import DraftModel
from midspan.services.edge.spec_decode.mtp import MtpProposer
from midspan.shared.cost_model.costs import Load, Route, StageCosts
from midspan.shared.distributed.mesh import Mesh
from midspan.shared.link.builder import LinkHandle
from midspan.shared.link.calibration import calibration_prompts, secret_of
from midspan.shared.link.encoding import BITS, Codec, PayloadSpec
from midspan.shared.link.frames import Arrival, payload_spec_of, wire_of
from midspan.shared.protocol.errors import brief
from midspan.shared.protocol.jobs import PipelineStatus
from midspan.shared.protocol.messages import (
    CHANNELS,
    PREFILL,
    Admission,
    Clean,
    Edit,
    Laps,
    Plan,
    Result,
    Statistics,
    Timing,
    ToEdge,
    Void,
)
from midspan.shared.split.deployment import Deployment
from midspan.shared.worker.base import Worker
from midspan.shared.worker.site_connection import FAULTS, SiteConnection

if TYPE_CHECKING:
    from midspan.services.edge.sampling.grammars import Grammars

OBSERVE_EVERY = 8
"""Of decode steps, which are too short to pay for it each time."""
MIN_SLEEP = 0.0005


class Edge(Worker["EdgeSession"]):
    role = "edge"
    inbox = ToEdge

    def __init__(self, deployment: Deployment, mesh: Mesh | None = None) -> None:
        super().__init__(deployment, {deployment.settings.site: None}, mesh)
        self.codecs: list[Codec] = []
        """For the way up and the way down, once they have been needed."""

    @cached_property
    def grammars(self) -> "Grammars":
        from midspan.services.edge.sampling.grammars import Grammars

        return Grammars(self.deployment)

    @cached_property
    def sampler(self) -> Sampler:
        """It outlasts the epochs: malloc would put each one's logits on new pages, and keep the old."""
        return Sampler(self.resources.runner.backend, self.deployment)

    def open_session(
        self, connection: SiteConnection["EdgeSession"], link_handle: LinkHandle, epoch: int
    ) -> "EdgeSession":
        own, cloud, settings = self.resources.costs, link_handle.cloud, self.deployment.settings
        head, tail, *draft = own.stages
        middle, shared = (cloud.stages[0], own.processors.contend(cloud.processors)) if cloud else (StageCosts(), False)
        wire = wire_of(self.deployment)
        route = Route(head, middle, tail, link_handle.costs, link_handle.shape.row_bytes_in(wire), shared)
        route = route._replace(depth=cloud.depth, banks=cloud.banks) if cloud else route
        restore = own.restore + (cloud.restore if cloud else 0)
        policy = BatchPolicy(route, settings, restore, next(iter(draft), None), wire)
        return EdgeSession(self, connection, link_handle, policy, epoch)

    async def work(self) -> bool:
        (connection,) = self.connections.values()
        epoch = connection.state.epoch
        try:
            return connection.session is not None and await connection.session.work()
        except FAULTS as error:
            connection.fault(brief(error), epoch)
            return True


class Departure(NamedTuple):
    wall: int
    began: int
    sent: int
    taps: Taps | None
    alone: bool
    """No earlier frame of its channel was in flight."""
    lone: bool
    """Nor of the other."""
    size: int


class EdgeSession:
    def __init__(
        self,
        edge: Edge,
        connection: SiteConnection["EdgeSession"],
        link_handle: LinkHandle,
        policy: BatchPolicy,
        epoch: int,
    ) -> None:
        self._edge = edge
        self._connection = connection
        self._link = link_handle.link
        self._shape = link_handle.shape
        self._meter = LinkMeter(link_handle.costs, prompt=edge.deployment.settings.link == "tls")
        self._policy = policy
        self._epoch = epoch
        self._backend = edge.resources.runner.backend
        self._head, self._tail, *draft = edge.resources.runner.stages
        config, predicts = edge.deployment.config, edge.deployment.settings.speculate == "mtp"
        self._predictor = MtpProposer(self._backend, draft, config) if predicts else None
        self._draft: MtpProposer | DraftModel | None = self._predictor
        if draft and not predicts:
            self._draft = DraftModel(self._backend, draft[0], config.vocab_size, edge.deployment.draft_vocab_size)
        self._compiling: dict[int, asyncio.Task[None]] = {}
        self._split = bool(edge.deployment.middle)
        self._pipeline = Pipeline(epoch, edge.deployment.settings, policy, connection.partition.blocks)
        self._sampler = edge.sampler
        self._departures: list[deque[Departure]] = [deque() for _ in CHANNELS]
        self._arrivals: list[deque[Arrival]] = [deque() for _ in CHANNELS]
        self._result_numbers, self._plan_numbers = count(), count()
        self._calibration: Calibration | None = None
        self._share_codecs()

    @property
    def busy(self) -> bool:
        return bool(self._pipeline.sequences)

    @property
    def prepared(self) -> bool:
        return self._policy.chosen.wire == "full" or bool(self._edge.codecs)

    def receive(self, message: Plan | Clean) -> None:
        if isinstance(message, Plan):
            if message.serial != next(self._plan_numbers):
                raise ValueError("a plan from the scheduler was lost")
            self._edge.resources.runner.move(self._connection.partition.place(message.moves))
            self._pipeline.plan(message, time.monotonic())
            if self._draft:
                self._draft.plan(message, self._pipeline.sequences.get(message.handle))
            if message.admission and message.admission.grammar:
                self._compiling[message.handle] = asyncio.create_task(self._compile(message.handle, message.admission))
        else:
            if compiling := self._compiling.pop(message.handle, None):
                compiling.cancel()
            self._pipeline.clean(message.handle)
            self._report([])

    async def _compile(self, handle: int, admission: Admission) -> None:
        guide = await self._edge.grammars.guide(admission)
        del self._compiling[handle]
        if self._connection.session is self:
            self._report(self._pipeline.guide(handle, guide))
            self._edge.stir()

    def arrive(self, arrival: Arrival) -> None:
        if self._calibration and arrival.channel == PREFILL:
            self._calibration.note_returned(arrival.hidden)
            self._link.release(PREFILL)
        else:
            self._arrivals[arrival.channel].append(arrival)
            self._pipeline.arrive(arrival.channel)

    def describe(self) -> PipelineStatus:
        return self._policy.describe(self._meter.costs)

    async def work(self) -> bool:
        if not self.prepared and not self._pipeline.in_flight[PREFILL]:
            return self._calibrate()
        if (pause := self._pipeline.gathering(time.monotonic())) > MIN_SLEEP:
            await asyncio.sleep(pause)
            return True
        if not (step := self._pipeline.next()):
            return False
        if isinstance(step, Drafting):
            assert self._draft
            self._pipeline.drafted(step, self._draft.run(*step))
            await self._edge.bus.catch_up()  # A verdict may have come.
        elif step.voided:
            self._skip_tail(step)
        elif step.returned:
            self._run_tail(step)
        else:
            await self._run_head(step)
        return True

    def _calibrate(self) -> bool:
        """Nothing else runs meanwhile."""
        edge = self._edge
        if not self._calibration:
            self._calibration = Calibration(
                calibration_prompts(edge.deployment, secret_of(edge.resources.runner.ops[0]))
            )
        if self._calibration.unsent:
            payload_spec, outbox = (
                PayloadSpec(len(tokens := self._calibration.unsent.popleft())),
                self._link.outbox(PREFILL),
            )
            self._connection.tell(self._pipeline.trial(payload_spec.rows))
            self._head.run(
                [Chunk(0, payload_spec.rows, payload_spec.rows, self._connection.partition.trial_table())],
                tokens,
                outbox,
            )
            self._calibration.note_sent(outbox[: payload_spec.rows])
            self._link.expect(PREFILL, payload_spec)
            self._link.send(PREFILL, payload_spec)
            return True
        if codecs := self._calibration.codecs():
            edge.codecs, self._calibration = codecs, None
            self._share_codecs()
            self._connection.report()
        return bool(codecs)

    def _share_codecs(self) -> None:
        if self._edge.codecs:
            self._connection.tell(Statistics(self._epoch, *(codec.dumps() for codec in self._edge.codecs)))

    async def _run_head(self, step: EdgeStep) -> None:
        edge, link, channel, announcement = self._edge, self._link, step.channel, step.announcement
        if edge.codecs:
            announcement.bits = cast(Any, BITS[self._policy.chosen.wire])
        if self._split:
            # Sent first, so that it crosses while the head stage runs. So does the last result.
            self._connection.tell(announcement)
            await edge.bus.flush()
            await asyncio.sleep(0)
            if self._connection.session is not self:
                return
        wall, began, taps = time.time_ns(), time.perf_counter_ns(), Taps() if step.traced else None
        rows = self._head.run(step.batch, step.tokens, link.outbox(channel), taps=taps)
        self._backend.wait()
        if (payload_spec := payload_spec_of(announcement) if self._split else PayloadSpec(rows)).bits:
            edge.codecs[0].pack(link.outbox(channel)[:rows], payload_spec)
        departures = self._departures[channel]
        alone, lone = not departures, not any(self._departures)
        departures.append(
            Departure(wall, began, time.perf_counter_ns(), taps, alone, lone, self._shape.bytes_of(payload_spec))
        )
        link.send(channel, payload_spec)
        link.expect(channel, payload_spec if edge.deployment.tail else payload_spec_of(announcement, sampled_only=True))
        self._sampler.prepare(step)

    def _skip_tail(self, step: EdgeStep) -> None:
        self._arrivals[step.channel].popleft(), self._departures[step.channel].popleft()
        self._report(self._pipeline.finish(step.channel, []))
        self._link.release(step.channel)

    def _run_tail(self, step: EdgeStep) -> None:
        channel, clock = step.channel, time.perf_counter_ns
        arrival, departure = self._arrivals[channel].popleft(), self._departures[channel].popleft()
        marks = [clock()]
        if step.announcement.bits:
            self._edge.codecs[1].unpack(
                arrival.hidden, payload_spec_of(step.announcement, not self._edge.deployment.tail)
            )
        spoilt = _spoilt(step, arrival.hidden) if channel == PREFILL and self._edge.deployment.tail else ()
        logits, taps = self._sampler.buffers(step)
        if predictor := self._predictor:
            states = torch.empty_like(arrival.hidden, dtype=torch.float32, device=self._backend.device)
            taps, live = Taps(states), predictor.expect(step)
        self._tail.run(step.batch, arrival.hidden, logits, taps=taps)
        marks.append(clock())
        tokens = self._sampler.sample(step, logits)
        marks.append(clock())
        edits = self._pipeline.finish(channel, tokens, spoilt)
        if predictor and taps:
            predictor.absorb(step, live, states)
            taps.states = states[sampled_rows(step.batch)]
        self._sampler.read(step, logits, taps, edits)
        marks.append(clock())
        timing = self._timing(step, departure, arrival, marks)
        laps = None
        if departure.taps and taps:
            laps = Laps(channel, step.announcement.number, step.traced, departure.taps.laps, taps.laps)
        self._report(edits, timing, laps)
        self._link.release(channel)
        if channel == PREFILL or step.announcement.number % OBSERVE_EVERY == 0:
            link_handle = max(0, timing.returned - timing.sent - arrival.held_ns)
            head, middle, tail, link = (
                ns / 1e9 for ns in (timing.sent, arrival.busy_ns, marks[-1] - marks[0], link_handle)
            )
            self._policy.observe(Observation(channel, Load.of(step.batch), head, middle, tail, link, departure.alone))

    def _timing(self, step: EdgeStep, departure: Departure, arrival: Arrival, marks: list[int]) -> Timing:
        """The cloud says only how long it held the frame, so the rest of the absence is placed here."""
        sent = returned = departure.sent - departure.began
        up = down = 0.0
        if self._split:
            returned = arrival.time_ns - departure.began
            link_handle = max(0, returned - sent - arrival.held_ns) / 1e9
            up, down = self._meter.place(
                step.channel, departure.sent / 1e9, link_handle, departure.size, departure.lone
            )
        return Timing(
            *(len(step.tokens), arrival.busy_ns, departure.wall),
            *(sent, sent + int(up * 1e9), returned - int(down * 1e9), returned),
            *(mark - departure.began for mark in marks),
        )

    def _report(self, edits: list[Edit], timing: Timing | None = None, laps: Laps | None = None) -> None:
        edge, released = self._edge, self._pipeline.take_released()
        handles, voided = [sequence.handle for sequence in released], self._pipeline.take_voided()
        if edits or released:
            result = Result(self._epoch, next(self._result_numbers), edits, handles, timing, laps, self._pipeline.moved)
            edge.bus.send(self._connection.subjects.results, result)
        if self._draft:
            for sequence in released:
                self._draft.release(sequence)
        if self._split:
            if voided:
                self._connection.tell(Void(self._epoch, voided))
            for handle in handles:
                self._connection.tell(Clean(self._epoch, handle))


def _spoilt(step: EdgeStep, hidden: torch.Tensor) -> list[int]:
    """The spans with NaN or infinity. A chunk has no logits to show it, and its blocks would enter the prefix cache."""
    if hidden.sum(dtype=torch.float32).isfinite():
        return []
    pieces = hidden.split([span.rows for span in step.batch])
    return [index for index, rows in enumerate(pieces) if not rows.isfinite().all()]
