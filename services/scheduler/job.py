"""One request from admission to its last reply."""

import time
from itertools import count

from tokenizers import Tokenizer

from midspan.services.scheduler.planner import Sequence
from midspan.services.scheduler.transcript import Transcript
from midspan.shared.errors import MidspanError
from midspan.shared.jobs import Choice, Failure, FinishReason, Reply, Request, Stats, Usage
from midspan.shared.messages import Edit, Result
from midspan.shared.telemetry import Trace


class Job:
    def __init__(self, id: str, request: Request, inbox: str, trace: Trace) -> None:
        self.id = id
        self.request = request
        self.inbox = inbox
        self.trace = trace
        self.sequence: Sequence | None = None
        """None until the prompt is tokenized."""
        self._transcript: Transcript | None = None
        self._usage = Usage(0, 0)
        self._stats = Stats()
        self._arrived = time.perf_counter()
        self._deltas = count()

    def _elapsed_ms(self) -> float:
        return (time.perf_counter() - self._arrived) * 1000

    def prepare(self, sequence: Sequence, tokenizer: Tokenizer) -> None:
        stop = self.request.stop or []
        self.sequence = sequence
        self._transcript = Transcript(tokenizer, sequence.tokens, [stop] if isinstance(stop, str) else stop)
        self._usage.prompt_tokens = len(sequence.tokens)

    def planned(self) -> None:
        self._stats.wait_ms = self._stats.wait_ms or self._elapsed_ms()

    def advance(self, edit: Edit, step: Result, crossed: bool) -> Reply | None:
        stats, transcript = self._stats, self._transcript
        assert transcript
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
            transcript.push(token, spoken=not (edit.end == "stop" and index == len(edit.tokens)))
        if edit.end or transcript.stopped:
            return self.finish(edit.end or "stop")
        return self._reply(None) if self.request.stream else None

    def finish(self, reason: FinishReason) -> Reply:
        if self._transcript:
            self._transcript.close()
            self._usage.completion_tokens = self._transcript.token_count
            reason = "stop" if self._transcript.stopped else reason
        self._stats.total_ms = self._elapsed_ms()
        for name in Stats.__struct_fields__:
            setattr(self._stats, name, round(getattr(self._stats, name), 3))
        reply = self._reply(reason)
        reply.usage, reply.stats = self._usage, self._stats
        return reply

    def fail(self, error: MidspanError) -> Reply:
        return Reply(id=self.id, seq=self._seq(), finished=True, error=Failure(error.code, error.message))

    def _reply(self, reason: FinishReason | None) -> Reply:
        text, tokens = self._transcript.take() if self._transcript else ("", [])
        return Reply(
            id=self.id, seq=self._seq(), finished=reason is not None, choices=[Choice(0, text, tokens, reason)]
        )

    def _seq(self) -> int | None:
        return next(self._deltas) if self.request.stream else None

    def end_trace(self, last: Reply) -> None:
        usage = self._usage
        self.trace.end(
            {"gen_ai.usage.input_tokens": usage.prompt_tokens, "gen_ai.usage.output_tokens": usage.completion_tokens},
            error=last.error.code if last.error else None,
        )
