"""Beam search, with the scores and the stopping rule of transformers. A state machine with no I/O.

A beam is a sequence that runs for one token and reports its best continuations. Between two rounds the search holds
no block and no place among the running, so it can never keep its own beams from being admitted.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

from msgspec.structs import replace

from midspan.services.scheduler.core.sequence import ScheduledSequence
from midspan.services.scheduler.text.output_processor import OutputProcessor
from midspan.shared.protocol.jobs import FinishReason
from midspan.shared.protocol.messages import Logprobs


@dataclass(slots=True)
class Hypothesis:
    transcript: OutputProcessor
    """Only to notice a stop string."""
    total: float = 0.0
    length: int = 0
    last: tuple["Hypothesis", int, Logprobs] | None = None
    reason: FinishReason | None = None

    def path(self) -> Iterator[tuple[int, Logprobs]]:
        steps: list[tuple[int, Logprobs]] = []
        link = self.last
        while link:
            steps.append(link[1:])
            link = link[0].last
        return reversed(steps)


class BeamSearch:
    def __init__(
        self, first: ScheduledSequence, transcript: OutputProcessor, width: int, length_penalty: float
    ) -> None:
        self._width = width
        self._length_penalty = length_penalty
        self._most_tokens = first.max_length - len(first.tokens)
        first.max_length = len(first.tokens) + 1
        self._beams = {first: Hypothesis(transcript)}
        self._readings: dict[ScheduledSequence, Logprobs] = {}
        self._finished: list[Hypothesis] = []
        self._parents: list[ScheduledSequence] = []

    def score(self, hypothesis: Hypothesis) -> float:
        return float(hypothesis.total / max(1, hypothesis.length) ** self._length_penalty)

    def best(self) -> list[Hypothesis]:
        """Before the end, the beams that are still open count too."""
        return sorted([*self._finished, *self._beams.values()], key=self.score, reverse=True)

    def report(
        self, beam: ScheduledSequence, reading: Logprobs
    ) -> tuple[list[ScheduledSequence], list[ScheduledSequence]]:
        """Once the round is complete: the next beams, and the earlier ones whose KV nothing needs any more."""
        self._readings[beam] = reading
        if len(self._readings) < len(self._beams):
            return [], []
        going_on = self._choose()
        if going_on and len(self._finished) == self._width and self.score(going_on[0][2]) <= self._worst():
            going_on = []
        spent, self._parents = self._parents, list(self._beams)
        self._beams = {parent.branch(token): hypothesis for parent, token, hypothesis in going_on}
        self._readings = {}
        if not going_on:
            return [], spent + self._parents
        next(iter(self._beams)).traced = self._parents[0].traced
        return list(self._beams), spent

    def _worst(self) -> float:
        return self.score(self._finished[-1])

    def _choose(self) -> list[tuple[ScheduledSequence, int, Hypothesis]]:
        offers = [
            (hypothesis.total + candidate.score, beam, candidate)
            for beam, hypothesis in self._beams.items()
            for candidate in self._readings[beam].candidates
        ]
        going_on = []
        for place, (total, beam, candidate) in enumerate(sorted(offers, key=itemgetter(0), reverse=True)):
            parent, token = self._beams[beam], candidate.token
            if place >= self._width and parent.length + 1 == self._most_tokens:
                break
            reading = replace(self._readings[beam], logprob=candidate.logprob, candidates=[])
            child = Hypothesis(parent.transcript.branch(), total, parent.length + 1, (parent, token, reading))
            child.transcript.push(token)
            if token in beam.stop_token_ids or child.transcript.stopped:
                child.reason = "stop"
            elif child.length == self._most_tokens:
                child.reason = "length"
            if not child.reason:
                going_on.append((beam, token, child))
            elif place < self._width:
                self._finished.append(child)
            if len(going_on) == self._width:
                break
        self._finished = sorted(self._finished, key=self.score, reverse=True)[: self._width]
        return going_on
