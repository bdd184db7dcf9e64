"""The edge's shell: runs the stages that the pipeline picks, and talks to the cloud and the scheduler."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import torch

from midspan.kernels.ops import Op
from midspan.services.edge.pipeline import Pipeline, Step
from midspan.shared.link.frames import Arrival, Link
from midspan.shared.messages import CHANNELS, Announcement, Clean, Plan, Result, ToEdge
from midspan.shared.models.llama import Llama
from midspan.shared.telemetry import Headers, Trace
from midspan.shared.worker import Worker


class Edge(Worker):
    role = "edge"
    inbox = ToEdge

    def stages(self, model: Llama) -> Sequence[Sequence[Op]]:
        head, tail = model.layers(self.deployment.head), model.layers(self.deployment.tail)
        return [[model.embed(), *head], [*tail, model.logits()]]

    def open_session(self, link: Link, epoch: int) -> "EdgeSession":
        return EdgeSession(self, link, epoch)


class Departure(NamedTuple):
    trace: Trace
    head_ns: int
    time_ns: int


class EdgeSession:
    def __init__(self, edge: Edge, link: Link, epoch: int) -> None:
        self._edge = edge
        self._link = link
        self._epoch = epoch
        self._head, self._tail = edge.compute.stages
        self._split = bool(edge.deployment.middle)
        step_tokens, vocabulary = edge.deployment.settings.step_tokens, edge.deployment.config.vocab_size
        self._pipeline = Pipeline(step_tokens)
        self._logits = torch.empty(step_tokens, vocabulary, dtype=torch.float32, device=edge.compute.backend.device)
        self._departures: list[deque[Departure]] = [deque() for _ in CHANNELS]
        self._arrivals: deque[Arrival] = deque()
        self._frame_numbers = [count() for _ in CHANNELS]
        self._result_numbers = count()

    def receive(self, message: Plan | Clean, headers: Headers | None) -> None:
        if isinstance(message, Plan):
            self._pipeline.plan(message, headers)
        else:
            self._pipeline.clean(message.handle)
            if released := self._pipeline.take_released():
                self._report(Result(self._epoch, next(self._result_numbers), released=released))

    def arrive(self, arrival: Arrival) -> None:
        self._arrivals.append(arrival)

    async def work(self) -> bool:
        if self._arrivals:
            self._run_tail(self._arrivals.popleft())
        elif step := self._pipeline.start():
            await self._run_head(step)
        else:
            return False
        return True

    async def _run_head(self, step: Step) -> None:
        edge, link, channel = self._edge, self._link, step.channel
        trace = edge.tracer.start("step", step.sequences[0].trace, [other.trace for other in step.sequences[1:]])
        if self._split:
            # Sent first, so that it passes through the broker while the head stage runs.
            announcement = Announcement(self._epoch, channel, next(self._frame_numbers[channel]), step.extents)
            edge.bus.send(edge.subjects.to("cloud"), announcement, trace.headers)
            await edge.bus.flush()
            await asyncio.sleep(0)
        began, head = time.perf_counter_ns(), edge.tracer.start("head", trace.headers)
        rows = self._head.run(step.batch, step.tokens, link.outbox(channel))
        head.end()
        now = time.perf_counter_ns()
        self._departures[channel].append(Departure(trace, now - began, now))
        link.send(channel, rows)
        link.expect(channel, rows if edge.deployment.tail else len(step.draws))

    def _run_tail(self, arrival: Arrival) -> None:
        edge, channel = self._edge, arrival.channel
        step, departure = self._pipeline.oldest(channel), self._departures[channel].popleft()
        began, tail = time.perf_counter_ns(), edge.tracer.start("tail", departure.trace.headers)
        self._tail.run(step.batch, arrival.hidden, self._logits)
        tokens = edge.compute.backend.sample(self._logits, step.draws)
        tail.end()
        departure.trace.end({"midspan.rows": len(step.tokens), "midspan.sequences": len(step.sequences)})
        self._report(
            Result(
                self._epoch,
                next(self._result_numbers),
                self._pipeline.finish(channel, tokens),
                self._pipeline.take_released(),
                edge_ms=(departure.head_ns + time.perf_counter_ns() - began) / 1e6,
                link_ms=max(0, arrival.time_ns - departure.time_ns - arrival.held_ns) / 1e6 if self._split else 0.0,
                cloud_ms=arrival.held_ns / 1e6,
            )
        )
        self._link.release(channel)

    def _report(self, result: Result) -> None:
        edge = self._edge
        edge.bus.send(edge.subjects.results, result)
        if self._split:
            for handle in result.released:
                edge.bus.send(edge.subjects.to("cloud"), Clean(self._epoch, handle))
