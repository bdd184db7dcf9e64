"""Guesses the next token from what followed the same tokens before: in the prompt, the answer or a prediction."""

from midspan.services.edge.core.sequence import Sequence

MATCHES = (2, 3, 4, 6, 10, 16)
"""The lengths of match that are told apart."""
REACH = 16384
"""How many tokens back it looks."""
_BORDER = chr(0x10FFFF)


def _spelt(tokens: list[int]) -> str:
    """A character for each token, since Python searches a string far faster than a list."""
    return "".join(map(chr, tokens))


class Lookup:
    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        admission, self._text = sequence.admission, ""
        self._mirrored = max(0, sequence.settled - REACH)
        # Behind the prompt's end, a prediction is found as soon as the answer starts.
        lead = sequence.tokens[: admission.prompt][-MATCHES[-1] :]
        self._prediction = _spelt(lead + admission.prediction) + _BORDER if admission.prediction else ""

    def find(self) -> tuple[int, int] | None:
        """A token, and the index in MATCHES of the match that it followed."""
        tokens, settled = self._sequence.tokens, self._sequence.settled
        if settled > self._mirrored:
            self._text, self._mirrored = self._text[-REACH:] + _spelt(tokens[self._mirrored : settled]), settled
        text, found = self._prediction + self._text + _spelt(tokens[settled:]), None
        for index, length in enumerate(MATCHES):
            if (at := text.rfind(text[-length:], 0, -1)) < 0 or text[at + length] == _BORDER:
                break
            found = ord(text[at + length]), index
        return found
