"""Estimates of a proposer's acceptance rate, for each sequence and at each level of the proposer's confidence."""

from collections import defaultdict

from midspan.services.edge.core.sequence import Sequence

OVERALL_PRIOR = 0.75
"""For a draft token whose confidence is not known yet."""
PRIOR_WEIGHT = 6.0
"""A prior counts as this many verified tokens."""
SEQUENCE_DECAY = 0.97
SHARED_DECAY = 1 - (1 - SEQUENCE_DECAY) / 8
LASTING_PRIOR = 0.3
"""This share of the first prior always stays, or a level that has once done badly would never be tried again."""


class _Counts:
    """Exponentially decayed, by level of confidence. The level None counts all."""

    def __init__(self, decay: float) -> None:
        self._decay = decay
        self._accepted: dict[int | None, float] = defaultdict(float)
        self._verified: dict[int | None, float] = defaultdict(float)

    def add(self, confidence: int, accepted: bool) -> None:
        for level in (confidence, None):
            self._accepted[level] = self._accepted[level] * self._decay + accepted
            self._verified[level] = self._verified[level] * self._decay + 1

    def rate(self, level: int | None, prior: float) -> float:
        return (self._accepted[level] + PRIOR_WEIGHT * prior) / (self._verified[level] + PRIOR_WEIGHT)


class AcceptanceRates:
    def __init__(self, priors: tuple[float, ...]) -> None:
        self._priors = priors
        self._shared = _Counts(SHARED_DECAY)
        self._own: dict[Sequence, _Counts] = defaultdict(lambda: _Counts(SEQUENCE_DECAY))

    def learn(self, sequence: Sequence, confidence: int, accepted: bool) -> None:
        self._shared.add(confidence, accepted)
        self._own[sequence].add(confidence, accepted)

    def rate(self, sequence: Sequence, confidence: int | None = None) -> float:
        """What all sequences have shown is the prior for this one's own counts."""
        first_prior = OVERALL_PRIOR if confidence is None else self._priors[confidence]
        prior = (1 - LASTING_PRIOR) * self._shared.rate(confidence, first_prior) + LASTING_PRIOR * first_prior
        return self._own[sequence].rate(confidence, prior)

    def forget(self, sequence: Sequence) -> None:
        self._own.pop(sequence, None)
