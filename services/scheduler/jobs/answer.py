"""One of a job's choices, as it grows: its text, and what was read for each token."""

import math
from typing import Any

import msgspec

from midspan.services.scheduler.text.output_processor import OutputProcessor
from midspan.services.scheduler.text.spelling import Spelling
from midspan.shared.protocol.jobs import Choice, FinishReason, Request
from midspan.shared.protocol.messages import Logprobs


def encoded(value: object) -> Any:
    """Written as JSON when it arrives, so that a large reply takes little memory and never holds up other streams."""
    return msgspec.Raw(msgspec.json.encode(value))


class Answer:
    def __init__(self, index: int, request: Request, transcript: OutputProcessor, spelling: Spelling) -> None:
        self._index = index
        self._request = request
        self._spelling = spelling
        self.transcript = transcript
        self.reason: FinishReason | None = None
        self.beam_score: float | None = None
        self._stop_token: int | None = None
        self._cumulative = 0.0
        self._read: dict[str, list[Any]] = {}

    def push(self, token: int, reading: Logprobs | None, stops: bool) -> None:
        """A token that `stops` the answer is counted but not spoken, even where the tokenizer takes it for a word."""
        if self.transcript.stopped:
            return
        self.transcript.push(token, spoken=not stops)
        if stops and token in (self._request.stop_token_ids or ()):
            self._stop_token = token
        if reading:
            self._note(token, reading)

    def _note(self, token: int, reading: Logprobs) -> None:
        self._cumulative += reading.logprob
        vectors = {"logits": reading.logits, "all_probs": reading.probs, "hidden_states": reading.states}
        entries: dict[str, Any] = {name: memoryview(raw).cast("f").tolist() for name, raw in vectors.items() if raw}
        if self._request.top_count is not None:
            entries["logprobs"] = self._spelling.logprob(token, reading)
        if self._request.wants("probs"):
            entries["probs"] = math.exp(reading.logprob)
        for name, entry in entries.items():
            self._read.setdefault(name, []).append(encoded(entry))

    def close(self, reason: FinishReason) -> None:
        self.transcript.close()
        self.reason = "stop" if self.transcript.stopped else reason

    def take(self) -> Choice:
        """What is new since the last call."""
        choice = Choice(self._index, *self.transcript.take(), self.reason)
        choice.reasoning_content = self.transcript.take_thought() or None
        if self.reason:
            # The model's own stop strings end an answer as its end-of-sequence token does.
            is_own = self.transcript.stopped in self._request.stop_strings
            choice.stop_reason = self.transcript.stopped if is_own else self._stop_token
            choice.beam_score = self.beam_score
        if self._request.include and self._request.wants("cumulative_logprob"):
            choice.cumulative_logprob = self._cumulative
        while self._read:
            setattr(choice, *self._read.popitem())
        return choice
