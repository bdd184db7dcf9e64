"""The jobs in hand: hands their sequences to the planner, and turns the edge's results into replies."""

import time
from dataclasses import dataclass, field

import msgspec
from tokenizers import Tokenizer

from midspan.services.scheduler.job import Job
from midspan.services.scheduler.planner import Planner, Sequence
from midspan.shared.bus import Bus
from midspan.shared.errors import MidspanError
from midspan.shared.jobs import Reply
from midspan.shared.messages import Plan, Result, Subjects


@dataclass
class Docket:
    """Lives for one epoch."""

    bus: Bus
    subjects: Subjects
    planner: Planner
    tokenizer: Tokenizer
    split: bool
    by_id: dict[str, Job] = field(default_factory=dict)
    results: int = 0
    _by_sequence: dict[Sequence, Job] = field(default_factory=dict)
    _unfinished: int = 0

    @property
    def waiting(self) -> int:
        """Choices that are not running, those of prompts still to be tokenized included."""
        return self._unfinished - len(self.planner.running)

    def holds(self, job: Job) -> bool:
        return self.by_id.get(job.id) is job

    def accept(self, job: Job) -> None:
        self.by_id[job.id] = job
        self._unfinished += job.unfinished

    def submit(self, job: Job, sequence: Sequence) -> None:
        choices = [sequence, *map(sequence.fork, range(1, job.unfinished))]
        job.prepare(choices, self.tokenizer)
        self._by_sequence |= dict.fromkeys(choices, job)
        self.planner.submit(choices, time.monotonic())
        self.plan()

    def apply(self, result: Result) -> None:
        self.results += 1
        for edit in result.edits:
            if sequence := self.planner.edit(edit):
                job = self._by_sequence[sequence]
                reply = job.advance(sequence, edit, result, self.split)
                if sequence not in job.open_answers:
                    self._unfinished -= 1
                    self._drop(sequence)
                if reply:
                    self.reply(job, reply)
        for handle in result.released:
            self.planner.release(handle)
        self.plan()

    def plan(self) -> None:
        for sequence, message in self.planner.schedule():
            headers = None
            if isinstance(message, Plan) and message.admission:
                job = self._by_sequence[sequence]
                job.planned(sequence)
                headers = job.trace.headers
            self.bus.send(self.subjects.to("edge"), message, headers)

    def reply(self, job: Job, reply: Reply) -> None:
        payload, limit = msgspec.json.encode(reply), self.bus.connection.max_payload
        if len(payload) > limit:
            message = f"the answer takes {len(payload)} bytes and the broker carries {limit}; ask for a stream"
            reply = job.fail(MidspanError(message, "reply_too_large"))
            payload = msgspec.json.encode(reply)
        self.bus.send(job.inbox, payload)
        if reply.finished:
            job.end_trace(reply)
            del self.by_id[job.id]
            self._unfinished -= job.unfinished
            for sequence in reversed(job.open_answers):
                self._drop(sequence)

    def _drop(self, sequence: Sequence) -> None:
        del self._by_sequence[sequence]
        self.planner.remove(sequence)

    def fail_all(self, error: MidspanError) -> None:
        for job in list(self.by_id.values()):
            self.reply(job, job.fail(error))
