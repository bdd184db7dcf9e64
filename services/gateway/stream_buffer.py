"""Text that is still arriving, for a parser written as a generator: it yields whenever it has to wait for more.

Nothing is read twice, but for a look ahead of one marker, so parsing takes linear time wherever the deltas end.
"""

import re
from collections.abc import Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Waits: TypeAlias = Generator[None, None, T]


class StreamBuffer:
    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self._held: list[str] = []

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    @property
    def held(self) -> str:
        """What has been taken since the last release."""
        return "".join(self._held)

    def release(self) -> str:
        held, self._held = self.held, []
        return held

    def _advance(self, length: int) -> str:
        self._held.append(taken := self._text[self._at : self._at + length])
        self._at += len(taken)
        return taken

    def ends_within(self, *words: str) -> bool:
        """Whether all that is left so far is the start of one of the words."""
        left = len(self._text) - self._at
        return any(left < len(word) and word.startswith(self._text[self._at :]) for word in words)

    def sees(self, *words: str) -> Waits[str]:
        """The word that comes next, or nothing."""
        while not self._ended and self.ends_within(*words):
            yield
        return next((word for word in words if self._text.startswith(word, self._at)), "")

    def take(self, *words: str) -> Waits[str]:
        return self._advance(len((yield from self.sees(*words))))

    def letter(self) -> Waits[str]:
        """Nothing, at the end."""
        while not self._ended and self._at == len(self._text):
            yield
        return self._advance(1)

    def at_hand(self, letters: re.Pattern[str]) -> str:
        """Takes as much of a run of letters as has arrived."""
        found = letters.match(self._text, self._at)
        return self._advance(found.end() - self._at if found else 0)

    def run(self, letters: re.Pattern[str]) -> Waits[str]:
        parts = [self.at_hand(letters)]
        while not self._ended and self._at == len(self._text):
            yield
            parts.append(self.at_hand(letters))
        return "".join(parts)
