"""The search attack: guesses go through the public head, and those whose states fit best are kept."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from midspan.audit.lookup import Lookup
from midspan.audit.stage import Stage

ROUNDS, MOST_ROWS = 8, 4096
PRIOR_WEIGHT = 0.25
"""Of a nat of the model's own expectation, against a standard deviation of the table's score."""
FIT_WEIGHT = 50.0
"""The nats that a candidate gains by a misfit e times smaller."""


@dataclass(frozen=True)
class Search:
    head: Stage
    lookup: Lookup
    wire: Callable[[torch.Tensor], torch.Tensor]
    budget: int
    """Candidates for each token, on average."""

    def read(self, received: torch.Tensor, prior: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
        """The tokens after `known`. `received` has the whole sequence, and `prior` log-probabilities for the rest.

        Each round tries twice as many candidates as the last, at the half as many positions that fit worst.
        """
        first, seen = len(known), self.lookup.place(received)
        guess = torch.cat([known, self._ranks(seen[first:], prior).argmax(1)])
        states, stale = self.head.run(guess), len(guess)
        for turn in range(ROUNDS):
            states[stale:] = self.head.run(guess[stale:], stale)
            # With the edge's own weights, a right guess gives the very bits that arrived.
            proven = (self.wire(states) == received).all(1)
            if not len(doubted := (~proven[first:]).nonzero()[:, 0] + first):
                break
            own = self.lookup.place(states)
            # Private layers shift all the states, and a guess that is mostly right shows by how much.
            wanted = seen - (seen - own)[1:].median(0).values
            misfit = _misfit(own[doubted], wanted[doubted])
            if proven[: doubted[0]].all():
                misfit[0] = torch.inf  # Surely wrong, however close, and it spoils the proof of all that follow.
            places = max(1, len(prior) >> turn)
            suspects = doubted[misfit.argsort(descending=True)[:places]]
            width = min(prior.shape[1], max(1, self.budget * len(prior) // ROUNDS // places))
            before = guess.clone()
            for group in suspects.split(max(1, MOST_ROWS // width)):
                guess[group] = self._choose(group, guess[group], own[group], wanted[group], prior[group - first], width)
            stale = min((guess != before).nonzero()[:, 0].tolist(), default=len(guess))
        return guess[first:]

    def _choose(
        self,
        at: torch.Tensor,
        held: torch.Tensor,
        own: torch.Tensor,
        wanted: torch.Tensor,
        prior: torch.Tensor,
        width: int,
    ) -> torch.Tensor:
        """For each position, the best of the token `held`, whose point is `own`, and `width` candidates."""
        tokens = self._ranks(wanted, prior).topk(width).indices
        tried = self.lookup.place(self.head.try_out(tokens.flatten(), at.repeat_interleave(width).tolist()))
        tokens = torch.cat([held[:, None], tokens], 1)
        misfit = _misfit(torch.cat([own[:, None], tried.unflatten(0, (-1, width))], 1), wanted[:, None])
        return tokens.gather(1, (prior.gather(1, tokens) - FIT_WEIGHT * misfit.log()).argmax(1, keepdim=True))[:, 0]

    def _ranks(self, points: torch.Tensor, prior: torch.Tensor) -> torch.Tensor:
        return self.lookup.scores(points).add_(prior, alpha=PRIOR_WEIGHT)


def _misfit(points: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    return (1 - functional.cosine_similarity(points, wanted, dim=-1)).clamp(min=1e-6)
