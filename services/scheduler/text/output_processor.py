"""Turns sampled tokens into text that is final: whole characters, and no part of a stop string."""

import re
import sys
from bisect import bisect_right
from collections.abc import Mapping
from copy import copy

from tokenizers import Tokenizer

from midspan.services.scheduler.text.thinking import Thinking

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
CONTEXT_TOKENS = 4
MAX_HELD_TOKENS = 32
"""Bytes that are still no character after this many tokens never will be."""


class Detokenizer:
    """Decodes a short window, since a token's text can depend on those before it.

    The library's own DecodeStream cannot give up its held bytes at the end, and raises on invalid ones.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        self._held: list[int] = []
        self._settle(prompt[-CONTEXT_TOKENS:])

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _settle(self, context: list[int]) -> None:
        self._context, self._context_text = context, self._decode(context)

    def push(self, token: int) -> str:
        self._held = [*self._held, token]
        text = self._held_text()
        if text.endswith(INCOMPLETE) and len(self._held) < MAX_HELD_TOKENS:
            return ""
        if text:
            self._settle(self._held)
        elif not self._context_text:
            self._settle((self._context + self._held)[-CONTEXT_TOKENS:])
        self._held = []
        return text

    def flush(self) -> str:
        text, self._held = self._held_text(), []
        return text

    def _held_text(self) -> str:
        window = self._decode(self._context + self._held)
        # Byte-fallback decoders spoil a whole run of bytes for one bad one, the context's included.
        return window[len(self._context_text) :] if window.startswith(self._context_text) else self._decode(self._held)


class StopMatcher:
    def __init__(self, stops: list[str]) -> None:
        self._stops = sorted(stops)
        self._held = ""
        self.stopped: str | None = None

    def _begins_a_stop(self, text: str) -> bool:
        at = bisect_right(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)

    def push(self, text: str, armed: bool = True) -> str:
        """Returns what can no longer be part of a stop string. One that ends in text that is not `armed` is let by."""
        if not self._stops:
            return text
        old, text = len(self._held), self._held + text
        places = ((text.find(stop, max(0, old + 1 - len(stop))), stop) for stop in self._stops if armed)
        # The string that is complete first wins, so that the answer does not depend on where tokens end.
        if found := [(at + len(stop), at, stop) for at, stop in places if at >= 0]:
            self._held, (_, at, self.stopped) = "", min(found)
            return text[:at]
        free = next((at for at in range(len(text)) if self._begins_a_stop(text[at:])), len(text))
        self._held = text[free:]
        return text[:free]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


class SpecialStops:
    """Stop strings that spell special tokens. Those have no text, so each is matched as a character of its own."""

    def __init__(self, stops: list[str], special: Mapping[str, int]) -> None:
        joined = "\0".join(stops)
        named = sorted((text for text in special if text in joined), key=len, reverse=True)
        letters = {text: chr(sys.maxunicode - number) for number, text in enumerate(named)}
        self.letters = {special[text]: letter for text, letter in letters.items()}
        """By token id. They are from the end of Unicode's last private plane."""
        self.erase = dict.fromkeys(map(ord, letters.values()))
        self.stops = {stop: stop for stop in stops}
        """What to look for, with the stop string that it stands for."""
        if named:
            pattern = re.compile("|".join(map(re.escape, named)))
            self.stops |= {pattern.sub(lambda found: letters[found[0]], stop): stop for stop in stops}


class OutputProcessor:
    """Special tokens have no text, but for the `markers`. Stop strings are sought in the answer, not the thinking."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        stops: list[str],
        min_tokens: int = 0,
        markers: Mapping[int, str] | None = None,
        thinking: Thinking | None = None,
        padding: str = "",
        special: Mapping[str, int] | None = None,
    ) -> None:
        self._padding = padding
        """Whitespace that a grammar lets the model write before the answer, and that is left out."""
        self._markers = markers or {}
        self._thinking = thinking
        self._thoughts: list[str] = []
        self._detokenizer = Detokenizer(tokenizer, prompt)
        unspoken = {text: id for text, id in (special or {}).items() if id not in self._markers} if stops else {}
        self._special = SpecialStops(stops, unspoken)
        self._matcher = StopMatcher(list(self._special.stops))
        self._min_tokens = min_tokens
        self._tokens: list[int] = []
        self._texts: list[str] = []
        self.token_count = 0

    @property
    def stopped(self) -> str | None:
        """The stop string that ended it."""
        found = self._matcher.stopped
        return found and self._special.stops[found]

    def branch(self) -> "OutputProcessor":
        """One that goes on from here by itself, with nothing yet to take."""
        other = copy(self)
        other._detokenizer, other._matcher = copy(self._detokenizer), copy(self._matcher)
        other._thinking = copy(self._thinking)
        other.take()
        other.take_thought()
        return other

    def push(self, token: int, spoken: bool = True) -> None:
        """Tokens after the one that completes a stop string are dropped."""
        if not self.stopped:
            self._tokens.append(token)
            self.token_count += 1
            if token in self._special.letters:
                self._push_special(self._special.letters[token], ends=not spoken)
            elif spoken and token in self._markers:
                self._write(self._detokenizer.flush())
                self._write(self._markers[token], is_marker=True)
            elif spoken:
                self._write(self._detokenizer.push(token))

    def _push_special(self, letter: str, ends: bool) -> None:
        # An end-of-sequence token is still the natural end, though a stop string names it too.
        if ends and letter in self._special.stops:
            return
        self._write(self._detokenizer.flush())
        if not (self._thinking and self._thinking.is_open):
            self._match("", letter)

    def _write(self, text: str, is_marker: bool = False) -> None:
        self._match(*(self._thinking.push(text, is_marker) if self._thinking else ("", text)))

    def _match(self, thought: str, text: str) -> None:
        if self._padding:
            text = text.lstrip(self._padding)
            if text:
                self._padding = ""
        if thought:
            self._thoughts.append(thought)
        if not self.stopped:
            self._texts.append(self._matcher.push(text, armed=self.token_count > self._min_tokens))

    def close(self) -> None:
        if not self.stopped:
            self._write(self._detokenizer.flush())
            if self._thinking:
                self._match(*self._thinking.flush())
            self._texts.append(self._matcher.flush())

    def take(self) -> tuple[str, list[int]]:
        """What has become final since the last call."""
        text = "".join(self._texts)
        tokens = self._tokens
        self._texts = []
        self._tokens = []
        return text.translate(self._special.erase) if self._special.erase else text, tokens

    def take_thought(self) -> str:
        thought, self._thoughts = "".join(self._thoughts), []
        return thought
