"""Runs a step's head stage and sends its frame; later takes the answer, runs the tail stage, samples and verifies."""

import time
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

import torch

from midspan.kernels.backend import Taps
from midspan.kernels.batch import sampled_rows
from midspan.services.edge.core.pipeline import Pipeline
from midspan.services.edge.core.proposer import Proposer
from midspan.services.edge.core.step import EdgeStep
from midspan.services.edge.image_head import ImageHead, has_image_rows
from midspan.services.edge.projected_tail import ProjectedTail
from midspan.services.edge.sampling.sampler import Sampler
from midspan.services.edge.step_timer import StepTimer, TailTimes
from midspan.shared.link.builder import LinkHandle
from midspan.shared.link.compression import Compressor
from midspan.shared.link.encoding import Codec, PayloadSpec
from midspan.shared.link.frames import Arrival, answer_spec_of, payload_spec_of
from midspan.shared.link.projected import unpack_answer
from midspan.shared.protocol.messages import CHANNELS, PREFILL, Edit, Laps, Timing
from midspan.shared.runner.model_runner import ModelRunner

Report: TypeAlias = Callable[[list[Edit], Timing | None, Laps | None], None]


class StepRunner:
    def __init__(
        self,
        runner: ModelRunner,
        link_handle: LinkHandle,
        pipeline: Pipeline,
        sampler: Sampler,
        timer: StepTimer,
        proposers: list[Proposer],
        codecs: list[Codec],
        compressor: Compressor,
        projected_tail: ProjectedTail | None,
        image_head: Callable[[], ImageHead],
    ) -> None:
        """`codecs` has those for the way up, the way down and a projected tail, once they are fitted."""
        self._backend = runner.backend
        self._head, self._tail = runner.stages[:2]
        self._split = bool(runner.deployment.middle)
        self._has_tail_layers = bool(runner.deployment.tail)
        """Without them the cloud returns only the rows that need logits."""
        self._link = link_handle.link
        self._shape = link_handle.shape
        self._pipeline = pipeline
        self._sampler = sampler
        self._timer = timer
        self._observers = [proposer for proposer in proposers if proposer.needs_states]
        self._codecs = codecs
        self._compressor = compressor
        self._projected_tail = projected_tail
        self._image_head = image_head
        self._arrivals: list[deque[Arrival]] = [deque() for _ in CHANNELS]

    def run_head(self, step: EdgeStep) -> None:
        channel = step.channel
        wall = time.time_ns()
        began = time.perf_counter_ns()
        taps = Taps() if step.traced else None
        outbox = self._link.outbox(channel)
        if has_image_rows(step):
            rows = self._image_head().run(step, outbox, taps)
        else:
            rows = self._head.run(step.batch, step.tokens, outbox, taps=taps)
        self._backend.wait()
        payload = payload_spec_of(step.announcement) if self._split else PayloadSpec(rows)
        if payload.bits:
            self._codecs[0].pack(outbox[:rows], payload)
        size = self._shape.bytes_of(payload)
        if payload.compressed:
            size = self._compressor.compress(step.announcement, step.tokens, outbox)
        self._timer.depart(channel, wall, began, size, taps.laps if taps else [])
        self._link.send(channel, payload, size=size)
        self._link.expect(channel, answer_spec_of(step.announcement, self._has_tail_layers))
        self._sampler.prepare(step)

    def arrive(self, arrival: Arrival) -> None:
        self._arrivals[arrival.channel].append(arrival)
        self._pipeline.arrive(arrival.channel)

    def skip_tail(self, step: EdgeStep, report: Report) -> None:
        self._arrivals[step.channel].popleft()
        self._timer.take_departure(step.channel)
        report(self._pipeline.finish(step.channel, []), None, None)
        self._link.release(step.channel)

    def run_tail(self, step: EdgeStep, report: Report) -> None:
        """Reports before it tidies up, since the reader is waiting."""
        channel = step.channel
        arrival = self._arrivals[channel].popleft()
        departure = self._timer.take_departure(channel)
        resumed = time.perf_counter_ns()
        hidden, kv = self._unpack(step, arrival.hidden)
        not_finite = []
        if channel == PREFILL and self._has_tail_layers:
            hidden = hidden.to(self._backend.device)
            not_finite = _not_finite(step, hidden if kv is None else kv)
        logits, taps = self._sampler.buffers(step)
        if self._observers:
            taps = Taps(torch.empty_like(hidden, dtype=torch.float32, device=self._backend.device))
        if kv is None:
            self._tail.run(step.batch, hidden, logits, taps=taps)
        else:
            assert self._projected_tail
            self._projected_tail.run(step.batch, hidden, kv, logits, taps)
        computed = time.perf_counter_ns()
        tokens = self._sampler.sample(step, logits)
        sampled = time.perf_counter_ns()
        edits = self._pipeline.finish(channel, tokens, not_finite)
        states = taps.states if taps else None
        if self._observers and states is not None:
            for proposer in self._observers:
                proposer.observe(step, states)
            states = states[sampled_rows(step.batch)]
        self._sampler.add_logprobs(step, logits, states, edits)
        tail_times = TailTimes(resumed, computed, sampled, time.perf_counter_ns())
        timing = self._timer.timing(step, departure, arrival, tail_times)
        laps = None
        if step.traced and taps:
            laps = Laps(channel, step.announcement.number, step.traced, departure.laps, taps.laps)
        report(edits, timing, laps)
        self._link.release(channel)
        self._timer.observe(step, departure, arrival, timing)

    def _unpack(self, step: EdgeStep, frame: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """An answer's hidden states, and its keys and values if the cloud has projected those."""
        if not step.announcement.bits:
            return frame, None
        answer = answer_spec_of(step.announcement, self._has_tail_layers)
        if answer.kv:
            return unpack_answer(self._codecs[1], self._codecs[2], answer, frame)
        self._codecs[1].unpack(frame, answer)
        return frame, None


def _not_finite(step: EdgeStep, hidden: torch.Tensor) -> list[int]:
    """The chunks with NaN or infinity. A prefill has no logits to show it, and its blocks would be cached."""
    if hidden.sum(dtype=torch.float32).isfinite():
        return []
    by_chunk = hidden.split([chunk.rows for chunk in step.batch])
    return [index for index, rows in enumerate(by_chunk) if not rows.isfinite().all()]
