"""The edge's shell: runs the stages that the pipeline picks, and talks to the cloud and the scheduler."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from midspan.kernels.ops import Op, Taps
from midspan.services.edge.draft_model import DraftModel
from midspan.services.edge.pace import Observation, Pace
from midspan.services.edge.pipeline import Drafting, Pipeline, Step
from midspan.services.edge.sampler import Sampler
from midspan.shared.costs import Load, Route, StageCosts
from midspan.shared.jobs import PipelineStatus
from midspan.shared.link.frames import Arrival
from midspan.shared.messages import CHANNELS, PREFILL, Admission, Clean, Edit, Laps, Plan, Result, Timing, ToEdge, Void
from midspan.shared.models.llama import Llama
from midspan.shared.weights import Weights
from midspan.shared.worker import Crossing, Worker

if TYPE_CHECKING:
    from midspan.services.edge.grammars import Grammars

OBSERVE_EVERY = 8
"""Of decode steps, which are too short to pay for it each time."""
LEAST_SLEEP = 0.0005


class Edge(Worker):
    role = "edge"
    inbox = ToEdge

    def stages(self, model: Llama) -> Mapping[str, Sequence[Op]]:
        stages = {"head": model.head(self.deployment.head), "tail": model.tail(self.deployment.tail)}
        if draft := self.deployment.draft:
            small = Llama(draft.config, Weights(draft.checkpoint, "draft "))
            stages["draft"] = [*small.head(draft.head), small.logits()]
        return stages

    @cached_property
    def grammars(self) -> "Grammars":
        from midspan.services.edge.grammars import Grammars

        return Grammars(self.deployment)

    def open_session(self, crossing: Crossing, epoch: int) -> "EdgeSession":
        own, cloud = self.site.costs, crossing.cloud
        head, tail, *draft = own.stages
        middle, shared = (cloud.stages[0], own.processors.contend(cloud.processors)) if cloud else (StageCosts(), False)
        route = Route(head, middle, tail, crossing.costs, crossing.shape.row_bytes, shared)
        pace = Pace(route, self.deployment.settings, own.restore + (cloud.restore if cloud else 0), *draft)
        return EdgeSession(self, crossing, pace, epoch)


class Departure(NamedTuple):
    wall: int
    began: int
    sent: int
    taps: Taps | None
    alone: bool


class EdgeSession:
    def __init__(self, edge: Edge, crossing: Crossing, pace: Pace, epoch: int) -> None:
        self._edge = edge
        self._link = crossing.link
        self._pace = pace
        self._epoch = epoch
        self._backend = edge.site.compute.backend
        self._head, self._tail, *draft = edge.site.compute.stages
        self._draft = DraftModel(self._backend, draft[0], edge.deployment.config.vocab_size) if draft else None
        self._compiling: dict[int, asyncio.Task[None]] = {}
        self._split = bool(edge.deployment.middle)
        self._pipeline = Pipeline(epoch, edge.deployment.settings, pace, edge.site.compute.kv_blocks)
        self._sampler = Sampler(self._backend, edge.deployment)
        self._departures: list[deque[Departure]] = [deque() for _ in CHANNELS]
        self._arrivals: list[deque[Arrival]] = [deque() for _ in CHANNELS]
        self._result_numbers = count()

    def receive(self, message: Plan | Clean) -> None:
        if isinstance(message, Plan):
            self._edge.site.spill.apply(message.moves)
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
        self._report(self._pipeline.guide(handle, guide))
        self._edge.stir()

    def arrive(self, arrival: Arrival) -> None:
        self._arrivals[arrival.channel].append(arrival)
        self._pipeline.arrive(arrival.channel)

    def describe(self) -> PipelineStatus:
        return self._pace.describe()

    async def work(self) -> bool:
        if (pause := self._pipeline.gathering(time.monotonic())) > LEAST_SLEEP:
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

    async def _run_head(self, step: Step) -> None:
        edge, link, channel = self._edge, self._link, step.channel
        if self._split:
            # Sent first, so that it passes through the broker while the head stage runs.
            edge.bus.send(edge.subjects.to("cloud"), step.announcement)
            await edge.bus.flush()
            await asyncio.sleep(0)
        wall, began, taps = time.time_ns(), time.perf_counter_ns(), Taps() if step.traced else None
        rows = self._head.run(step.batch, step.tokens, link.outbox(channel), taps=taps)
        self._backend.wait()
        departures = self._departures[channel]
        departures.append(Departure(wall, began, time.perf_counter_ns(), taps, alone=not departures))
        link.send(channel, rows)
        link.expect(channel, rows if edge.deployment.tail else sum(one.sampled for one in step.batch))
        self._sampler.prepare(step)

    def _skip_tail(self, step: Step) -> None:
        self._arrivals[step.channel].popleft(), self._departures[step.channel].popleft()
        self._report(self._pipeline.finish(step.channel, []))
        self._link.release(step.channel)

    def _run_tail(self, step: Step) -> None:
        channel, clock = step.channel, time.perf_counter_ns
        arrival, departure = self._arrivals[channel].popleft(), self._departures[channel].popleft()
        marks = [clock()]
        logits, taps = self._sampler.buffers(step)
        self._tail.run(step.batch, arrival.hidden, logits, taps=taps)
        marks.append(clock())
        tokens = self._sampler.sample(step, logits)
        marks.append(clock())
        edits = self._pipeline.finish(channel, tokens)
        self._sampler.read(step, logits, taps, edits)
        marks.append(clock())
        timing = self._timing(step, departure, arrival, marks)
        laps = None
        if departure.taps and taps:
            laps = Laps(channel, step.announcement.number, step.traced, departure.taps.laps, taps.laps)
        self._report(edits, timing, laps)
        self._link.release(channel)
        if channel == PREFILL or step.announcement.number % OBSERVE_EVERY == 0:
            crossing = timing.received - timing.sent + timing.returned - timing.answered
            head, middle, tail, link = (
                ns / 1e9 for ns in (timing.sent, arrival.busy_ns, marks[-1] - marks[0], crossing)
            )
            self._pace.observe(Observation(channel, Load.of(step.batch), head, middle, tail, link, departure.alone))

    def _timing(self, step: Step, departure: Departure, arrival: Arrival, marks: list[int]) -> Timing:
        """The cloud says only how long it held the frame. That is placed between the two crossings, taken as equal."""
        sent = departure.sent - departure.began
        returned = arrival.time_ns - departure.began if self._split else sent
        crossing = max(0, returned - sent - arrival.held_ns) // 2
        return Timing(
            *(len(step.tokens), arrival.busy_ns, departure.wall),
            *(sent, sent + crossing, returned - crossing, returned),
            *(mark - departure.began for mark in marks),
        )

    def _report(self, edits: list[Edit], timing: Timing | None = None, laps: Laps | None = None) -> None:
        edge, released = self._edge, self._pipeline.take_released()
        handles, voided = [sequence.handle for sequence in released], self._pipeline.take_voided()
        if edits or released:
            edge.bus.send(
                edge.subjects.results, Result(self._epoch, next(self._result_numbers), edits, handles, timing, laps)
            )
        if self._draft:
            for sequence in released:
                self._draft.release(sequence)
        if self._split:
            if voided:
                edge.bus.send(edge.subjects.to("cloud"), Void(self._epoch, voided))
            for handle in handles:
                edge.bus.send(edge.subjects.to("cloud"), Clean(self._epoch, handle))
