"""Beam search, with the scores and the stopping rule of transformers. A state machine with no I/O.

A beam is a sequence that runs for one token and reports its best continuations. Between two rounds the search holds
no block and no place among the running, so it can never keep its own beams from being admitted.
"""

from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from msgspec.structs import replace

from midspan.services.scheduler.core.sequence import ScheduledSequence
from midspan.services.scheduler.text.output.processor import OutputProcessor
from midspan.shared.protocol.jobs import FinishReason
from midspan.shared.protocol.messages import Logprobs


class Branching(NamedTuple):
    beams: list[ScheduledSequence]
    """Those of the next round."""
    spent: list[ScheduledSequence]
    """Earlier beams whose KV nothing needs any more."""


@dataclass(slots=True)
class Hypothesis:
    output: OutputProcessor
    """Only to notice a stop string."""
    total: float = 0.0
    length: int = 0
    parent: "Hypothesis | None" = None
    last: tuple[int, Logprobs] | None = None
    """The token that it adds to its parent."""
    finish_reason: FinishReason | None = None

    def path(self) -> list[tuple[int, Logprobs]]:
        steps = []
        hypothesis = self
        while hypothesis.parent and hypothesis.last:
            steps.append(hypothesis.last)
            hypothesis = hypothesis.parent
        return steps[::-1]


class _Continuation(NamedTuple):
    beam: ScheduledSequence
    token: int
    hypothesis: Hypothesis


class BeamSearch:
    def __init__(self, first: ScheduledSequence, output: OutputProcessor, width: int, length_penalty: float) -> None:
        self._width = width
        self._length_penalty = length_penalty
        self._max_tokens = first.max_length - len(first.tokens)
        first.max_length = len(first.tokens) + 1
        self._beams = {first: Hypothesis(output)}
        self._reports: dict[ScheduledSequence, Logprobs] = {}
        self._finished: list[Hypothesis] = []
        """The best first."""
        self._parents: list[ScheduledSequence] = []

    def score(self, hypothesis: Hypothesis) -> float:
        return float(hypothesis.total / max(1, hypothesis.length) ** self._length_penalty)

    def best(self) -> list[Hypothesis]:
        """Before the end, the beams that are still open count too."""
        return sorted([*self._finished, *self._beams.values()], key=self.score, reverse=True)

    def report(self, beam: ScheduledSequence, logprobs: Logprobs) -> Branching:
        """The result is empty until every beam of the round has reported."""
        self._reports[beam] = logprobs
        if len(self._reports) < len(self._beams):
            return Branching([], [])
        continuations = self._choose()
        if continuations and not self._could_place(continuations[0].hypothesis):
            continuations = []
        spent = self._parents
        self._parents = list(self._beams)
        self._beams = {one.beam.branch(one.token): one.hypothesis for one in continuations}
        self._reports = {}
        beams = list(self._beams)
        if not beams:
            return Branching([], spent + self._parents)
        beams[0].traced = self._parents[0].traced
        return Branching(beams, spent)

    def _could_place(self, hypothesis: Hypothesis) -> bool:
        return len(self._finished) < self._width or self.score(hypothesis) > self.score(self._finished[-1])

    def _choose(self) -> list[_Continuation]:
        """The best continuations that go on. Those that end join the finished."""
        offers = [
            (hypothesis.total + candidate.score, beam, candidate)
            for beam, hypothesis in self._beams.items()
            for candidate in self._reports[beam].candidates
        ]
        offers.sort(key=itemgetter(0), reverse=True)
        continuations = []
        for rank, (total, beam, candidate) in enumerate(offers):
            parent = self._beams[beam]
            token = candidate.token
            if rank >= self._width and parent.length + 1 == self._max_tokens:
                break
            logprobs = replace(self._reports[beam], logprob=candidate.logprob, candidates=[])
            child = Hypothesis(parent.output.fork(), total, parent.length + 1, parent, (token, logprobs))
            child.output.push(token)
            if token in beam.stop_token_ids or child.output.stopped:
                child.finish_reason = "stop"
            elif child.length == self._max_tokens:
                child.finish_reason = "length"
            if not child.finish_reason:
                continuations.append(_Continuation(beam, token, child))
            elif rank < self._width:
                self._finished.append(child)
            if len(continuations) == self._width:
                break
        self._finished = sorted(self._finished, key=self.score, reverse=True)[: self._width]
        return continuations
