"""One request from admission to its last reply."""

import time
from dataclasses import dataclass
from itertools import count

from tokenizers import Tokenizer

from midspan.services.scheduler.planner import Sequence
from midspan.services.scheduler.transcript import Transcript
from midspan.shared.errors import MidspanError
from midspan.shared.jobs import Choice, Failure, FinishReason, Reply, Request, Stats, Usage
from midspan.shared.messages import Edit, Result
from midspan.shared.telemetry import Trace


@dataclass(slots=True)
class Answer:
    """One of a job's choices, as it grows."""

    index: int
    transcript: Transcript
    reason: FinishReason | None = None

    def close(self, reason: FinishReason) -> None:
        self.transcript.close()
        self.reason = "stop" if self.transcript.stopped else reason

    def take(self) -> Choice:
        return Choice(self.index, *self.transcript.take(), self.reason)


class Job:
    def __init__(self, id: str, request: Request, inbox: str, trace: Trace) -> None:
        self.id = id
        self.request = request
        self.inbox = inbox
        self.trace = trace
        self.open_answers: dict[Sequence, Answer] = {}
        """Empty until the prompt is tokenized."""
        self.unfinished = request.n or 1
        self._answers: dict[Sequence, Answer] = {}
        self._usage = Usage(0, 0)
        self._stats = Stats()
        self._last_step = -1
        self._arrived = time.perf_counter()
        self._deltas = count()

    def _elapsed_ms(self) -> float:
        return (time.perf_counter() - self._arrived) * 1000

    def prepare(self, choices: list[Sequence], tokenizer: Tokenizer) -> None:
        stops = [self.request.stop] if isinstance(self.request.stop, str) else self.request.stop or []
        for index, sequence in enumerate(choices):
            self._answers[sequence] = Answer(index, Transcript(tokenizer, sequence.tokens, stops))
        self.open_answers = dict(self._answers)
        self._usage.prompt_tokens = len(choices[0].tokens)

    def planned(self, sequence: Sequence) -> None:
        if not self._stats.wait_ms:
            self._stats.wait_ms, self._usage.cached_tokens = self._elapsed_ms(), sequence.cached_tokens or 0

    def advance(self, sequence: Sequence, edit: Edit, step: Result, crossed: bool) -> Reply | None:
        stats, answer = self._stats, self.open_answers[sequence]
        if step.number != self._last_step:
            self._last_step = step.number
            stats.round_trips += crossed
            stats.edge_ms += step.edge_ms
            stats.link_ms += step.link_ms
            stats.cloud_ms += step.cloud_ms
        if edit.end == "broken":
            return self.fail(MidspanError("the model's logits are not finite; try --dtype float32", "not_finite"))
        if not edit.tokens:
            return None
        stats.first_token_ms = stats.first_token_ms or self._elapsed_ms()
        for index, token in enumerate(edit.tokens, 1):
            # An end-of-sequence token is counted but not spoken, even where the tokenizer takes it for a word.
            answer.transcript.push(token, spoken=not (edit.end == "stop" and index == len(edit.tokens)))
        if edit.end or answer.transcript.stopped:
            if self.unfinished == 1:
                return self.finish(edit.end or "stop")
            self.open_answers.pop(sequence).close(edit.end or "stop")
            self.unfinished -= 1
        if not self.request.stream:
            return None
        return Reply(id=self.id, seq=self._seq(), finished=False, choices=[answer.take()])

    def finish(self, reason: FinishReason) -> Reply:
        """Ends the choices that are still open."""
        for answer in self.open_answers.values():
            answer.close(reason)
        self._usage.completion_tokens = sum(answer.transcript.token_count for answer in self._answers.values())
        self._stats.total_ms = self._elapsed_ms()
        for name in Stats.__struct_fields__:
            setattr(self._stats, name, round(getattr(self._stats, name), 3))
        choices = [answer.take() for answer in (self.open_answers if self.request.stream else self._answers).values()]
        choices = choices or [Choice(index, "", [], reason) for index in range(self.unfinished)]
        return Reply(id=self.id, seq=self._seq(), finished=True, choices=choices, usage=self._usage, stats=self._stats)

    def fail(self, error: MidspanError) -> Reply:
        return Reply(id=self.id, seq=self._seq(), finished=True, error=Failure(error.code, error.message))

    def _seq(self) -> int | None:
        return next(self._deltas) if self.request.stream else None

    def end_trace(self, last: Reply) -> None:
        usage = self._usage
        self.trace.end(
            {"gen_ai.usage.input_tokens": usage.prompt_tokens, "gen_ai.usage.output_tokens": usage.completion_tokens},
            error=last.error.code if last.error else None,
        )
