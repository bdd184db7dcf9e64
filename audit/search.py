"""The search attack: token by token, candidates go through the public head, and the one that fits best is kept."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from midspan.audit.lookup import Lookup
from midspan.audit.stage import STEP_ROWS, Stage
from midspan.audit.victim import Wire

WINDOW = 16
"""This many positions are ranked and run at once, since a step of one row costs about as much."""
FIRST_BATCH = 4
PRIOR_WEIGHT = 0.25
"""What a nat of the model's own logprob is worth, in standard deviations of the lookup's score."""
FIT_WEIGHT = 50.0
"""The nats that a candidate gains when its cosine distance is e times smaller."""


@dataclass(frozen=True)
class Search:
    head: Stage
    lookup: Lookup
    wire: Wire
    budget: int
    """The candidates for each token, on average."""

    def read(self, received: torch.Tensor, prior: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
        """Recovers the tokens that follow `known`.

        `received` [tokens, hidden] covers the whole sequence. `prior` [unknown tokens, vocab] holds logprobs.
        """
        return _Inversion(self, received, prior, known).run()


class _Inversion:
    """The search of one sequence, from left to right."""

    def __init__(self, search: Search, received: torch.Tensor, prior: torch.Tensor, known: torch.Tensor) -> None:
        self._search = search
        self._received = received
        self._whitened = search.lookup.whiten(received)
        self._prior = prior
        self._num_known = len(known)
        self._budget_left = search.budget * len(prior)
        self._tokens = torch.cat([known, prior.argmax(1)])
        self._states = torch.empty_like(received)
        """The public head's output for `_tokens`, as far as the search has come."""
        self._run_head(0, len(known))
        self._exact = torch.equal(search.wire(self._states[: len(known)]), received[: len(known)])
        """Whether a right token gives the very bits that arrived, as it does with the edge's weights and kernels."""

    def run(self) -> torch.Tensor:
        for start in range(self._num_known, len(self._tokens), WINDOW):
            self._search_window(start, min(start + WINDOW, len(self._tokens)))
        return self._tokens[self._num_known :]

    def _search_window(self, start: int, end: int) -> None:
        targets = self._whitened[start:end] - self._drift(start)
        prior = self._prior[start - self._num_known : end - self._num_known]
        scores = self._search.lookup.scores(targets).add_(prior, alpha=PRIOR_WEIGHT)
        self._tokens[start:end] = scores.argmax(1)
        self._run_head(start, end)
        for row, position in enumerate(range(start, end)):
            if self._matches(self._states[position, None], position).any():
                continue
            best = self._best_candidate(position, scores[row], prior[row], targets[row])
            if best != self._tokens[position]:
                self._tokens[position] = best
                self._run_head(position, end)

    def _drift(self, start: int) -> torch.Tensor:
        """Private layers shift all the hidden states, and the text recovered so far shows by how much."""
        if self._exact or start <= WINDOW:
            return torch.zeros(())
        shifts = self._whitened[1:start] - self._search.lookup.whiten(self._states[1:start])
        return shifts.median(0).values

    def _best_candidate(
        self, position: int, scores: torch.Tensor, prior: torch.Tensor, target: torch.Tensor
    ) -> torch.Tensor:
        candidates = scores.topk(min(self._allowance(position), len(scores))).indices
        states = self._try_until_match(candidates, position)
        candidates = candidates[: len(states)]
        matches = self._matches(states, position)
        self._budget_left -= len(states)
        if not matches.any():
            self._exact = False
        distance = 1 - functional.cosine_similarity(self._search.lookup.whiten(states), target[None])
        merit = prior[candidates] - FIT_WEIGHT * distance.clamp(min=1e-6).log()
        return candidates[merit.masked_fill(matches, torch.inf).argmax()]

    def _allowance(self, position: int) -> int:
        """How many candidates this position may try."""
        num_later = len(self._tokens) - position - 1
        if self._exact:
            # Most tokens match early, so a hard one may take what earlier ones saved and half of the later ones' share.
            return max(1, self._budget_left - self._search.budget // 2 * num_later)
        return max(1, self._budget_left // (num_later + 1))

    def _try_until_match(self, candidates: torch.Tensor, position: int) -> torch.Tensor:
        """Runs candidates in growing batches until one matches exactly. Returns the hidden states of those that ran."""
        batch_size = FIRST_BATCH if self._exact else STEP_ROWS
        outputs = []
        while len(candidates):
            batch = candidates[:batch_size]
            outputs.append(self._search.head.try_out(batch, [position] * len(batch)))
            if self._matches(outputs[-1], position).any():
                break
            candidates = candidates[batch_size:]
            batch_size = min(4 * batch_size, STEP_ROWS)
        return torch.cat(outputs)

    def _matches(self, states: torch.Tensor, position: int) -> torch.Tensor:
        """For each row, whether it encodes to the bits that arrived at `position`."""
        return (self._search.wire(states, start=1) == self._received[position]).all(1)

    def _run_head(self, start: int, end: int) -> None:
        self._states[start:end] = self._search.head.run(self._tokens[start:end], start)
