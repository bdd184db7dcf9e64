"""The one way in which output is held back: text stays in a buffer for as long as it may be the start of a marker.

Stop strings, reasoning tags and tool calls are all found with it, so none depends on where tokens end.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable


class Markers:
    """Some strings to look for."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = sorted(set(words))
        self.max_length = max(map(len, self.words), default=0)

    def could_begin(self, text: str) -> bool:
        """Whether more text could make this into a marker."""
        following = bisect_right(self.words, text)
        return following < len(self.words) and self.words[following].startswith(text)


class StreamBuffer:
    """Text that has arrived and has not been taken. `copy.copy` gives a buffer that goes on by itself."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._passed = 0
        """Markers that end at or before this index have been let by."""
        self.has_ended = False

    def feed(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._passed = max(0, self._passed - self._position)
        self._position = 0

    def end(self) -> None:
        """No more text will come, so nothing is held back any longer."""
        self.has_ended = True

    @property
    def is_empty(self) -> bool:
        return self._position == len(self._text)

    def ends_within(self, markers: Markers) -> bool:
        """Whether all that is left is the start of a marker."""
        left = len(self._text) - self._position
        return left < markers.max_length and markers.could_begin(self._text[self._position :])

    def waits_for(self, markers: Markers) -> bool:
        """Whether it takes more text to tell if a marker comes next."""
        return not self.has_ended and self.ends_within(markers)

    def peek(self, markers: Markers) -> str:
        """The longest marker that comes next, or ""."""
        found = [word for word in markers.words if self._text.startswith(word, self._position)]
        return max(found, key=len, default="")

    def take(self, length: int) -> str:
        taken = self._text[self._position : self._position + length]
        self._position += len(taken)
        return taken

    def take_all(self) -> str:
        return self.take(len(self._text))

    def take_match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._position)
        return self.take(len(found[0])) if found else ""

    def take_until(self, markers: Markers) -> tuple[str, str]:
        """Takes the text before the first marker, and returns it with that marker, which stays in the buffer.

        With no marker yet, it takes what cannot become part of one, and returns that with "".
        """
        matches = []
        for word in markers.words:
            start = self._text.find(word, max(self._position, self._passed + 1 - len(word)))
            if start >= 0:
                matches.append((start + len(word), start, word))
        if not matches:
            return self._take_final(markers), ""
        # The marker that is complete first wins, since a stream cannot wait to see if a longer one began earlier.
        _, start, word = min(matches)
        return self.take(start - self._position), word

    def take_past(self, markers: Markers) -> str:
        """Treats the markers that are complete as plain text. One that has only begun may still match later."""
        self._passed = len(self._text)
        return self._take_final(markers)

    def _take_final(self, markers: Markers) -> str:
        if not self.has_ended:
            earliest = max(self._position, len(self._text) + 1 - markers.max_length)
            for start in range(earliest, len(self._text)):
                if markers.could_begin(self._text[start:]):
                    return self.take(start - self._position)
        return self.take_all()
