"""The edge's shell: runs the stages that the pipeline picks, and talks to the cloud and the scheduler."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

import torch

from midspan.kernels.ops import Op
from midspan.services.edge.pace import Observation, Pace
from midspan.services.edge.pipeline import Pipeline, Step
from midspan.shared.costs import Load, Route, StageCosts
from midspan.shared.jobs import PipelineStatus
from midspan.shared.link.frames import Arrival
from midspan.shared.messages import CHANNELS, PREFILL, Clean, Plan, Result, ToEdge
from midspan.shared.models.llama import Llama
from midspan.shared.telemetry import Headers, Trace
from midspan.shared.worker import Crossing, Worker

OBSERVE_EVERY = 8
"""Of decode steps, which are too short to pay for it each time."""


class Edge(Worker):
    role = "edge"
    inbox = ToEdge

    def stages(self, model: Llama) -> Mapping[str, Sequence[Op]]:
        return {"head": model.head(self.deployment.head), "tail": model.tail(self.deployment.tail)}

    def open_session(self, crossing: Crossing, epoch: int) -> "EdgeSession":
        own, cloud = self.site.costs, crossing.cloud
        head, tail = own.stages
        middle, shared = (cloud.stages[0], own.processors.contend(cloud.processors)) if cloud else (StageCosts(), False)
        route = Route(head, middle, tail, crossing.costs, crossing.shape.row_bytes, shared)
        pace = Pace(route, self.deployment.settings, own.restore + (cloud.restore if cloud else 0))
        return EdgeSession(self, crossing, pace, epoch)


class Departure(NamedTuple):
    trace: Trace
    head_ns: int
    time_ns: int
    alone: bool


class EdgeSession:
    def __init__(self, edge: Edge, crossing: Crossing, pace: Pace, epoch: int) -> None:
        self._edge = edge
        self._link = crossing.link
        self._pace = pace
        self._epoch = epoch
        self._backend = edge.site.compute.backend
        self._head, self._tail = edge.site.compute.stages
        self._split = bool(edge.deployment.middle)
        settings, vocabulary = edge.deployment.settings, edge.deployment.config.vocab_size
        self._pipeline = Pipeline(epoch, settings, pace)
        self._logits = torch.empty(settings.step_tokens, vocabulary, dtype=torch.float32, device=self._backend.device)
        self._departures: list[deque[Departure]] = [deque() for _ in CHANNELS]
        self._arrivals: list[deque[Arrival]] = [deque() for _ in CHANNELS]
        self._result_numbers = count()

    def receive(self, message: Plan | Clean, headers: Headers | None) -> None:
        if isinstance(message, Plan):
            self._edge.site.spill.apply(message.moves)
            self._pipeline.plan(message, time.monotonic(), headers)
        else:
            self._pipeline.clean(message.handle)
            if released := self._pipeline.take_released():
                self._report(Result(self._epoch, next(self._result_numbers), released=released))

    def arrive(self, arrival: Arrival) -> None:
        self._arrivals[arrival.channel].append(arrival)
        self._pipeline.arrive(arrival.channel)

    def describe(self) -> PipelineStatus:
        return self._pace.describe()

    async def work(self) -> bool:
        if not (step := self._pipeline.next()):
            return False
        if step.returned:
            self._run_tail(step)
        else:
            await self._run_head(step)
        return True

    async def _run_head(self, step: Step) -> None:
        edge, link, channel = self._edge, self._link, step.channel
        trace = edge.tracer.start("step", step.sequences[0].trace, [other.trace for other in step.sequences[1:]])
        if self._split:
            # Sent first, so that it passes through the broker while the head stage runs.
            edge.bus.send(edge.subjects.to("cloud"), step.announcement, trace.headers)
            await edge.bus.flush()
            await asyncio.sleep(0)
        began, span = time.perf_counter_ns(), edge.tracer.start("head", trace.headers)
        rows = self._head.run(step.batch, step.tokens, link.outbox(channel))
        self._backend.wait()
        span.end()
        now, departures = time.perf_counter_ns(), self._departures[channel]
        departures.append(Departure(trace, now - began, now, alone=not departures))
        link.send(channel, rows)
        link.expect(channel, rows if edge.deployment.tail else sum(one.sampled for one in step.batch))

    def _run_tail(self, step: Step) -> None:
        edge, channel = self._edge, step.channel
        arrival, departure = self._arrivals[channel].popleft(), self._departures[channel].popleft()
        began, span = time.perf_counter_ns(), edge.tracer.start("tail", departure.trace.headers)
        self._tail.run(step.batch, arrival.hidden, self._logits)
        tokens = self._backend.sample(self._logits, step.draws())
        span.end()
        departure.trace.end({"midspan.rows": len(step.tokens), "midspan.sequences": len(step.sequences)})
        tail_ns = time.perf_counter_ns() - began
        link_ns = max(0, arrival.time_ns - departure.time_ns - arrival.held_ns) if self._split else 0
        self._report(
            Result(
                self._epoch,
                next(self._result_numbers),
                self._pipeline.finish(channel, tokens),
                self._pipeline.take_released(),
                edge_ms=(departure.head_ns + tail_ns) / 1e6,
                link_ms=link_ns / 1e6,
                cloud_ms=arrival.busy_ns / 1e6,
            )
        )
        self._link.release(channel)
        if channel == PREFILL or step.announcement.number % OBSERVE_EVERY == 0:
            head, middle, tail, link = (ns / 1e9 for ns in (departure.head_ns, arrival.busy_ns, tail_ns, link_ns))
            self._pace.observe(Observation(channel, Load.of(step.batch), head, middle, tail, link, departure.alone))

    def _report(self, result: Result) -> None:
        edge = self._edge
        edge.bus.send(edge.subjects.results, result)
        if self._split:
            for handle in result.released:
                edge.bus.send(edge.subjects.to("cloud"), Clean(self._epoch, handle))
