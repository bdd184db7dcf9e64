"""Lets a parser read a stream as if all of it were there. The parser is a generator, which yields to wait for text.

Nothing is read twice, but for a look ahead of one marker, so parsing takes linear time.
"""

import re
from collections.abc import Generator
from functools import cache
from typing import TypeAlias, TypeVar

from midspan.services.scheduler.text.scanning.stream_buffer import Markers, StreamBuffer

T = TypeVar("T")
Parser: TypeAlias = Generator[None, None, T]
"""A step of a parser. `yield from` gives its result."""

_WHITESPACE = re.compile(r"\s*")
_markers = cache(Markers)


class Scanner:
    """What it takes stays *held* until it is released, since the parser may not know yet whether it is markup."""

    def __init__(self) -> None:
        self.buffer = StreamBuffer()
        self._held: list[str] = []

    @property
    def held(self) -> str:
        return "".join(self._held)

    def release(self) -> str:
        held = self.held
        self._held = []
        return held

    def _hold(self, text: str) -> str:
        self._held.append(text)
        return text

    def ends_within(self, *words: str) -> bool:
        return self.buffer.ends_within(_markers(words))

    def peek(self, *words: str) -> Parser[str]:
        """The word that comes next, or ""."""
        markers = _markers(words)
        while self.buffer.waits_for(markers):
            yield
        return self.buffer.peek(markers)

    def take(self, *words: str) -> Parser[str]:
        """Takes the word that comes next, if one does."""
        word = yield from self.peek(*words)
        return self._hold(self.buffer.take(len(word)))

    def take_character(self) -> Parser[str]:
        """Gives "" at the end of the text."""
        while self.buffer.is_empty and not self.buffer.has_ended:
            yield
        return self._hold(self.buffer.take(1))

    def take_available(self, characters: re.Pattern[str]) -> str:
        """Takes as much of a run of characters as has arrived."""
        return self._hold(self.buffer.take_match(characters))

    def take_run(self, characters: re.Pattern[str]) -> Parser[str]:
        """Takes a whole run of characters. The pattern is one class of them, with a star."""
        parts = [self.take_available(characters)]
        while self.buffer.is_empty and not self.buffer.has_ended:
            yield
            parts.append(self.take_available(characters))
        return "".join(parts)

    def take_whitespace(self) -> Parser[str]:
        return self.take_run(_WHITESPACE)

    def take_until(self, *words: str) -> Parser[str | None]:
        """Takes the text before the first of these words. Gives None if the text ends without one."""
        parts = []
        while True:
            text, word = self.buffer.take_until(_markers(words))
            parts.append(self._hold(text))
            if word:
                return "".join(parts)
            if self.buffer.has_ended:
                return None
            yield

    def take_through(self, word: str) -> Parser[str | None]:
        """As `take_until`, and takes the word too."""
        text = yield from self.take_until(word)
        yield from self.take(word)
        return text
