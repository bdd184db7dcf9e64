"""The jobs in hand: hands their sequences to the scheduler, and turns the edge's results into replies."""

import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

from midspan.services.scheduler.core.callers import STORED
from midspan.services.scheduler.core.kv_cache_manager import KVCacheManager
from midspan.services.scheduler.core.scheduler import Scheduler
from midspan.services.scheduler.core.sequence import ScheduledSequence
from midspan.services.scheduler.jobs.job import Job, JobName
from midspan.services.scheduler.jobs.step_spans import StepSpans
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Reply, Request
from midspan.shared.protocol.messages import Edit, Plan, Result, Subjects
from midspan.shared.transport.bus import Bus


@dataclass
class RequestTracker:
    bus: Bus
    subjects: Subjects
    scheduler: Scheduler
    spans: StepSpans
    by_name: dict[JobName, Job] = field(default_factory=dict)
    results: int = 0
    """How many have come from the edge in this epoch."""
    _by_sequence: dict[ScheduledSequence, Job] = field(default_factory=dict)
    _untokenized: dict[Job, int] = field(default_factory=dict)
    """Each job whose prompt is still being prepared, with its number of choices."""
    _callers: dict[Job, Hashable] = field(default_factory=dict)

    @property
    def waiting(self) -> int:
        """Choices that are not running, those of prompts still to be tokenized included."""
        return len(self._by_sequence) - len(self.scheduler.running) + sum(self._untokenized.values())

    def holds(self, job: Job) -> bool:
        return self.by_name.get(job.name) is job

    def make_room(self, request: Request, caller: Hashable, max_waiting: int) -> None:
        """Raises MidspanError if the queue is full, the caller has its share of it, and no worse priority can go."""
        if self.waiting < max_waiting:
            return
        choices = request.n or 1
        shares = Counter({caller: 0})
        for job in self.by_name.values():
            if waiting := self._waiting_of(job):
                shares[self._callers[job]] += waiting
        if shares[caller] + choices <= max_waiting // len(shares):
            return
        needed = min(choices, self.waiting + 1 - max_waiting)
        victims = []
        for job in self._unstarted_worse_than(request.priority or 0):
            victims.append(job)
            needed -= self._waiting_of(job)
            if needed <= 0:
                for victim in victims:
                    self.fail(victim, MidspanError("the queue is full, and a better priority came", "overloaded"))
                return
        raise MidspanError(f"the queue is full, at {max_waiting} requests", "overloaded")

    def _waiting_of(self, job: Job) -> int:
        return self._untokenized.get(job, 0) + sum(sequence.run is None for sequence in job.sequences)

    def _unstarted_worse_than(self, priority: int) -> list[Job]:
        """The worst and newest first. A stored job would only come back."""
        worse = [
            job
            for job in reversed(self.by_name.values())
            if (job.request.priority or 0) > priority and not job.stats.has_started and self._callers[job] != STORED
        ]
        return sorted(worse, key=lambda job: job.request.priority or 0, reverse=True)

    def accept(self, job: Job, caller: Hashable) -> None:
        self.by_name[job.name] = job
        self._callers[job] = caller
        self._untokenized[job] = job.request.n or 1
        job.wake = partial(self._wake, job)

    def submit(self, job: Job, first: ScheduledSequence) -> None:
        if not self._fit(job, [first], self.scheduler.kv_cache):
            return
        del self._untokenized[job]
        first.caller = self._callers[job]
        job.prepare(first)
        self._by_sequence |= dict.fromkeys(job.sequences, job)
        self.scheduler.submit(list(job.sequences), time.monotonic())
        self.plan()

    def apply(self, result: Result) -> None:
        self.results += 1
        self.scheduler.kv_cache.moves.confirm(result.moved)
        began = time.time_ns()
        now = time.monotonic()
        batched: dict[int, Job] = {}
        for edit in result.edits:
            running = self.scheduler.running.get(edit.handle)
            written = running.sequence.stats.written if running else 0
            sequence = self.scheduler.edit(edit)
            if not sequence:
                continue
            job = self._by_sequence[sequence]
            batched[edit.handle] = job
            job.stats.on_step(result, edit)
            if edit.tokens or edit.written > written:
                job.stalled_seconds = 0.0
                job.stats.progressed_at = now
            if job.progress:
                self._send_progress(job, edit.written, has_sampled=bool(edit.tokens))
            self._advance(job, sequence, edit)
        for job in dict.fromkeys(batched.values()):
            self._send_due_reply(job)
        for handle in result.released:
            self.scheduler.release(handle)
        self.plan()
        self._trace(result, batched, began)

    def _trace(self, result: Result, batched: dict[int, Job], began: int) -> None:
        """Records a step that the edge has timed. `batched` has the jobs that were in it, by their handles."""
        if not result.laps or not result.timing:
            return
        traced = [batched[handle].stats for handle in result.laps.handles if handle in batched]
        for stats in traced:
            stats.record_span("postprocess", began)
        parents = [stats.context for stats in traced if stats.context]
        links = [job.stats.context for job in dict.fromkeys(batched.values()) if job.stats.context]
        self.spans.hear_edge(result.epoch, result.timing, result.laps, parents, links)

    async def _wake(self, job: Job) -> None:
        """A finished answer has been checked against its schema."""
        self._send_due_reply(job)
        self.plan()
        await self.bus.flush()

    def _send_progress(self, job: Job, written: int, has_sampled: bool) -> None:
        if reply := job.progress_reply(written, has_sampled):
            self._reply(job, reply)

    def _send_due_reply(self, job: Job) -> None:
        if not self.holds(job):
            return
        try:
            reply = job.next_reply()
        except MidspanError as error:
            self.fail(job, error)
        else:
            if reply:
                self._reply(job, reply)

    def _advance(self, job: Job, sequence: ScheduledSequence, edit: Edit) -> None:
        try:
            branching = job.advance(sequence, edit)
        except MidspanError as error:
            self.fail(job, error)
            return
        if sequence not in job.sequences:
            self._drop(job, sequence)
        if branching:
            self._by_sequence |= dict.fromkeys(branching.beams, job)
            self.scheduler.branch(branching.beams, branching.spent)

    def stall(self, seconds: float, max_seconds: float, error: MidspanError) -> None:
        """Outages add up for a job that makes no progress between them, as when it is what causes them."""
        for job in list(self.by_name.values()):
            job.stalled_seconds += seconds
            if job.stalled_seconds > max_seconds:
                self.fail(job, error)

    def resume(self, epoch: int, kv_cache: KVCacheManager | None) -> None:
        for job in list(self.by_name.values()):
            if not any(sequence.run or sequence.stats.written for sequence in job.sequences):
                job.stalled_seconds = 0.0  # It only waits its turn.
            if kv_cache:
                self._fit(job, list(job.sequences), kv_cache)
        self.results = 0
        self.scheduler.resume(epoch, kv_cache)
        self.plan()

    def _fit(self, job: Job, sequences: list[ScheduledSequence], kv_cache: KVCacheManager) -> bool:
        """Other workers may have a smaller cache than the job was checked against."""
        room = kv_cache.max_tokens
        if any(len(sequence.tokens) >= room for sequence in sequences) or job.max_beam_length > room:
            self.fail(job, MidspanError(f"the workers that took over hold only {room} tokens", "worker_lost"))
            return False
        for sequence in sequences:
            sequence.max_length = min(sequence.max_length, room)
        return True

    def plan(self) -> None:
        for sequence, message in self.scheduler.schedule():
            if isinstance(message, Plan) and message.admission:
                job = self._by_sequence[sequence]
                job.stats.on_planned(sequence)
                if job.progress:
                    self._send_progress(job, message.admission.cached, has_sampled=False)
            self.bus.send(self.subjects.to("edge"), message)

    def cancel(self, job: Job) -> None:
        self._drop_all(job)
        self._reply(job, job.finish())

    def fail(self, job: Job, error: MidspanError) -> None:
        self._drop_all(job)
        self._reply(job, job.fail(error))

    def fail_all(self, error: MidspanError) -> None:
        for job in list(self.by_name.values()):
            self.fail(job, error)

    def _reply(self, job: Job, reply: Reply) -> None:
        try:
            job.response.send(reply)
        except MidspanError as error:
            self.fail(job, error)
            return
        if reply.finished:
            job.stats.close(reply)
            del self.by_name[job.name]
            del self._callers[job]
            if job.timer:
                job.timer.cancel()
            if job.on_end:
                job.on_end(reply)

    def _drop_all(self, job: Job) -> None:
        self._untokenized.pop(job, None)
        while job.sequences:
            sequence, _ = job.sequences.popitem()
            self._drop(job, sequence)

    def _drop(self, job: Job, sequence: ScheduledSequence) -> None:
        del self._by_sequence[sequence]
        self.scheduler.remove(sequence)
        job.stats.on_retired(sequence)
