"""N-gram lookup: proposes what followed the same tokens before, in the prompt, the answer or a prediction."""

from midspan.services.edge.core.proposer import DraftRequest, Proposal, Proposer
from midspan.services.edge.core.sequence import Sequence

MATCH_LENGTHS = (2, 3, 4, 6, 10, 16)
"""One for each level of confidence."""
MAX_LOOKBACK_TOKENS = 16384
_SEPARATOR = chr(0x10FFFF)


def _as_text(tokens: list[int]) -> str:
    """A character for each token, since Python searches a string far faster than a list."""
    return "".join(map(chr, tokens))


class _History:
    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._settled_text = ""
        self._end = max(0, sequence.output.settled - MAX_LOOKBACK_TOKENS)
        """The position at which `_settled_text` ends."""
        self._prediction = ""
        admission = sequence.admission
        if admission.prediction:
            # With the prompt's end before it, a prediction is found as soon as the answer starts.
            lead = sequence.tokens[: admission.prompt][-MATCH_LENGTHS[-1] :]
            self._prediction = _as_text(lead + admission.prediction) + _SEPARATOR

    def find(self) -> Proposal | None:
        """What followed the latest occurrence of the longest suffix that has occurred before."""
        tokens = self._sequence.tokens
        settled = self._sequence.output.settled
        if settled > self._end:
            self._settled_text = self._settled_text[-MAX_LOOKBACK_TOKENS:] + _as_text(tokens[self._end : settled])
            self._end = settled
        text = self._prediction + self._settled_text + _as_text(tokens[settled:])
        found = None
        for confidence, length in enumerate(MATCH_LENGTHS):
            match = text.rfind(text[-length:], 0, -1)
            if match < 0 or text[match + length] == _SEPARATOR:
                break
            found = Proposal(ord(text[match + length]), confidence)
        return found


class NgramProposer(Proposer):
    priors = (0.45, 0.65, 0.75, 0.82, 0.9, 0.97)
    runs_model = False

    def __init__(self) -> None:
        self._histories: dict[Sequence, _History] = {}

    def next_row(self, sequence: Sequence) -> int:
        return len(sequence.tokens)

    def propose(self, requests: list[DraftRequest]) -> list[Proposal | None]:
        return [self._look_up(request.sequence) for request in requests if request.proposes]

    def release(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)

    def _look_up(self, sequence: Sequence) -> Proposal | None:
        if sequence not in self._histories:
            self._histories[sequence] = _History(sequence)
        proposal = self._histories[sequence].find()
        if proposal and sequence.guide:
            mask = sequence.guide.mask(sequence.tokens, len(sequence.tokens))
            byte, bit = divmod(proposal.token, 8)
            if not mask[byte] >> bit & 1:
                return None
        return proposal
