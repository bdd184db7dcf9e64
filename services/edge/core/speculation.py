"""How far each sequence guesses ahead, from which source, and when its guesses leave. No I/O and no tensors.

A guess is made while its chance of counting, times the time that a token now takes, beats what its row costs.
"""

from collections import defaultdict
from typing import Literal, NamedTuple

from midspan.services.edge.core.batch_policy import Prices
from midspan.services.edge.core.lookup import MATCHES, Lookup
from midspan.services.edge.core.sequence import Sequence

Advice = Literal["draft", "send", "wait"]

LOOKUP_PRIORS = (0.45, 0.65, 0.75, 0.82, 0.9, 0.97)
DRAFT_PRIORS = (0.2, 0.3, 0.42, 0.52, 0.65, 0.73, 0.8, 0.88, 0.93, 0.99)
"""By the tenth of the draft model's own probability for its token."""
ANY_DRAFT = len(MATCHES) + len(DRAFT_PRIORS)
PRIORS = (*LOOKUP_PRIORS, *DRAFT_PRIORS, 0.75)
PRIOR_WEIGHT, MEMORY = 6.0, 0.97
MARGIN = 1.15
"""A guess must promise this much more than it costs, since the cost model is not exact."""
MAX_GUESSES, MAX_WINDOW, MIN_NAMED = 64, 16, 3
NEAR_TOKENS = 16
"""The draft model catches up on more than this only while a step is away."""
LIKELY_REST = 128
SECOND_CHOICE = 0.5
"""How often the draft's second choice is right when its first is wrong."""
MENDED = 0.65
"""How often the draft is right where a lookup is wrong. The other way round is rare."""


class Drafted(NamedTuple):
    token: int
    probability: float
    alternative: int | None = None


class _Record:
    """How often guesses of each kind were right, lately."""

    def __init__(self) -> None:
        self._right: dict[int, float] = defaultdict(float)
        self._tried: dict[int, float] = defaultdict(float)

    def note(self, kind: int, right: bool, memory: float) -> None:
        self._right[kind] = self._right[kind] * memory + right
        self._tried[kind] = self._tried[kind] * memory + 1

    def chance(self, kind: int, prior: float) -> float:
        return (self._right[kind] + PRIOR_WEIGHT * prior) / (self._tried[kind] + PRIOR_WEIGHT)


class _Outlook:
    """Of a sequence's guesses so far: the chance that all are right, and the tokens that they and the draw bring."""

    def __init__(self, sequence: Sequence) -> None:
        self.survival = self.tokens = 1.0
        self.unsent = 0.0
        for guess in sequence.guesses:
            self.add(guess.chance, guess.position >= sequence.computed)

    def add(self, chance: float, unsent: bool = True) -> None:
        self.survival *= chance
        self.tokens += self.survival
        self.unsent += self.survival * unsent


class Speculation:
    def __init__(self, mode: str, has_draft: bool) -> None:
        self._looks_up = mode in ("auto", "ngram")
        self._drafts = has_draft and mode != "ngram"
        self._least = 0 if mode == "auto" else MIN_NAMED
        self._overall = _Record()
        self._records: dict[Sequence, _Record] = defaultdict(_Record)
        self._lookups: dict[Sequence, Lookup] = {}

    def learn(self, sequence: Sequence) -> None:
        for guess, right in sequence.verdicts:
            for kind in (guess.kind, ANY_DRAFT) if guess.kind >= len(MATCHES) else (guess.kind,):
                self._overall.note(kind, right, 1 - (1 - MEMORY) / 8)
                self._records[sequence].note(kind, right, MEMORY)

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self._lookups.pop(sequence, None)

    def _chance(self, sequence: Sequence, kind: int) -> float:
        # Part of the first prior always stays, or a kind that has once done badly would never be tried again.
        prior = 0.7 * self._overall.chance(kind, PRIORS[kind]) + 0.3 * PRIORS[kind]
        return self._records[sequence].chance(kind, prior)

    def take(self, sequence: Sequence, drafted: Drafted) -> None:
        kind = len(MATCHES) + min(int(drafted.probability * len(DRAFT_PRIORS)), len(DRAFT_PRIORS) - 1)
        sequence.guess(drafted.token, self._chance(sequence, kind), kind, drafted.alternative)

    def advise(self, sequence: Sequence, prices: Prices) -> Advice:
        """Adds the guesses that cost no time to make, and says what the sequence needs next."""
        following = sequence.live > 0
        if following and not prices.pipelined:
            return "draft" if self._catches_up(sequence, prices) else "wait"
        if not self._least and prices.row * MARGIN * prices.waiting_share > prices.latency:
            return "send"
        outlook, share = _Outlook(sequence), prices.waiting_share if following else 1.0

        def pays(chance: float, cost: float) -> bool:
            token_time = (prices.latency + len(sequence.guesses) * prices.row) / outlook.tokens
            cost += prices.frame / _window(prices, cost) if following else 0
            return len(sequence.guesses) < self._least or outlook.survival * chance * token_time > MARGIN * share * cost

        while self._may_guess(sequence):
            found = self._look_up(sequence) if self._looks_up else None
            chance = self._chance(sequence, found[1]) if found else 0.0
            draft_chance = self._chance(sequence, ANY_DRAFT) if self._drafts else 0.0
            behind = len(sequence.tokens) - sequence.drafted
            if found and self._drafts:
                mended = (1 - chance) * min(MENDED, draft_chance)
                draft_chance = (chance + mended) * (mended * prices.latency > MARGIN * prices.draft)
            if draft_chance and pays(draft_chance, prices.row + prices.draft):
                if behind <= NEAR_TOKENS:
                    full = prices.pipelined and sequence.pending >= _window(prices, prices.row + prices.draft)
                    return "send" if full else "draft"
                if not found and following and not sequence.pending and self._catches_up(sequence, prices):
                    return "draft"
            if not found or not pays(chance, prices.row):
                break
            if prices.pipelined and sequence.pending >= _window(prices, prices.row):
                return "send"
            sequence.guess(found[0], chance, found[1])
            outlook.add(chance)
        sure = sequence.computed < sequence.confirmed
        worth = outlook.unsent * prices.latency / outlook.tokens > share * prices.frame
        if sequence.pending and (not following or sure or worth or self._least):
            return "send"
        return "draft" if following and self._catches_up(sequence, prices) else "wait"

    def _may_guess(self, sequence: Sequence) -> bool:
        room = min(sequence.limit, sequence.admission.max_length - 1)
        return not sequence.stumped and len(sequence.tokens) < room and len(sequence.guesses) < MAX_GUESSES

    def _look_up(self, sequence: Sequence) -> tuple[int, int] | None:
        lookup = self._lookups.get(sequence) or self._lookups.setdefault(sequence, Lookup(sequence))
        if (found := lookup.find()) and sequence.guide:
            allowed = sequence.guide.mask(sequence.tokens, len(sequence.tokens))
            return found if allowed[found[0] >> 3] >> (found[0] & 7) & 1 else None
        return found

    def _catches_up(self, sequence: Sequence, prices: Prices) -> bool:
        """Whether the draft model is far behind, and what is left of the answer will repay its catching up."""
        behind = min(len(sequence.tokens), sequence.limit) - sequence.drafted
        if not self._drafts or behind <= NEAR_TOKENS:
            return False
        saving = self._chance(sequence, ANY_DRAFT) * prices.latency - MARGIN * (prices.row + prices.draft)
        rest = min(sequence.admission.max_length - len(sequence.tokens), LIKELY_REST)
        return bool(self._least) or rest * saving / 2 > behind * prices.draft_row

    def alternatives(self, sequence: Sequence, rows: range, prices: Prices) -> list[tuple[int, int]]:
        """Second choices that are worth a row, as (position, token), the likeliest first.

        Each must ride with the row before it, whose draw decides it.
        """
        survival, offers = 1.0, []
        token_time = prices.latency / _Outlook(sequence).tokens
        for guess in sequence.guesses:
            gain = survival * (1 - guess.chance) * SECOND_CHOICE * (token_time - prices.row)
            if (
                guess.alternative is not None
                and guess.position - 1 in rows
                and (self._least or gain > MARGIN * prices.row)
            ):
                offers.append((-gain, guess.position, guess.alternative))
            survival *= guess.chance
        return [(position, token) for _, position, token in sorted(offers)]


def _window(prices: Prices, row: float) -> int:
    """Enough rows to share a frame's fixed cost, and to cover a round trip with the frames that may be in flight."""
    return max(2, min(round(max(1.5 * prices.frame, prices.latency / 12) / row + 0.5), MAX_WINDOW))
