"""The search attack: token by token, candidates go through the public head, and the one that fits best is kept."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from midspan.audit.lookup import Lookup
from midspan.audit.stage import STEP_ROWS, Stage
from midspan.audit.victim import Wire

STRETCH = 16
"""The positions that are ranked and tried at once, since a step of few rows costs about as much."""
FIRST_WIDTH = 4
PRIOR_WEIGHT = 0.25
"""Of a nat of the model's own expectation, against a standard deviation of the table's score."""
FIT_WEIGHT = 50.0
"""The nats that a candidate gains by a misfit e times smaller."""


@dataclass(frozen=True)
class Search:
    head: Stage
    lookup: Lookup
    wire: Wire
    budget: int
    """Candidates for each token, on average."""

    def read(self, received: torch.Tensor, prior: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
        """The tokens after `known`. `received` has the whole sequence, and `prior` log-probabilities for the rest."""
        first, seen, left = len(known), self.lookup.place(received), self.budget * len(prior)
        guess, states = torch.cat([known, prior.argmax(1)]), torch.empty_like(received)
        states[:first] = self.head.run(known)
        # With the edge's own weights and kernels, a right guess gives the very bits that arrived.
        provable = torch.equal(self.wire(states[:first]), received[:first])
        for start in range(first, len(guess), STRETCH):
            end, drift = min(start + STRETCH, len(guess)), torch.zeros(())
            if not provable and start > STRETCH:
                # Private layers shift all the states, and the text so far shows by how much.
                drift = (seen[1:start] - self.lookup.place(states[1:start])).median(0).values
            wanted, expected = seen[start:end] - drift, prior[start - first : end - first]
            ranks = self.lookup.scores(wanted).add_(expected, alpha=PRIOR_WEIGHT)
            guess[start:end] = ranks.argmax(1)
            states[start:end] = self.head.run(guess[start:end], start)
            for row, at in enumerate(range(start, end)):
                if self._proofs(states[at, None], received[at]).any():
                    continue
                # While proofs work, a hard token may take what earlier ones saved, and half of the later ones' share.
                later = len(guess) - at - 1
                most = max(1, left - self.budget // 2 * later if provable else left // (later + 1))
                candidates = ranks[row].topk(min(most, ranks.shape[1])).indices
                tried = self._try(candidates, at, received[at], FIRST_WIDTH if provable else STEP_ROWS)
                candidates, proofs = candidates[: len(tried)], self._proofs(tried, received[at])
                misfit = 1 - functional.cosine_similarity(self.lookup.place(tried), wanted[row, None])
                merit = expected[row, candidates] - FIT_WEIGHT * misfit.clamp(min=1e-6).log()
                best = candidates[merit.masked_fill(proofs, torch.inf).argmax()]
                left, provable = left - len(tried), provable and bool(proofs.any())
                if best != guess[at]:
                    guess[at] = best
                    states[at:end] = self.head.run(guess[at:end], at)
        return guess[first:]

    def _try(self, candidates: torch.Tensor, at: int, received: torch.Tensor, width: int) -> torch.Tensor:
        """The states of the first candidates, in widening batches until one is proven."""
        batches = []
        while len(batch := candidates[:width]):
            batches.append(self.head.try_out(batch, [at] * len(batch)))
            if self._proofs(batches[-1], received).any():
                break
            candidates, width = candidates[width:], min(4 * width, STEP_ROWS)
        return torch.cat(batches)

    def _proofs(self, states: torch.Tensor, received: torch.Tensor) -> torch.Tensor:
        return (self.wire(states, start=1) == received).all(1)
