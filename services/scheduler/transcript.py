"""Turns sampled tokens into text that is final: whole characters, and no part of a stop string."""

from tokenizers import Tokenizer

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
CONTEXT_TOKENS = 4
MOST_HELD_TOKENS = 32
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
        self._held.append(token)
        text = self._held_text()
        if text.endswith(INCOMPLETE) and len(self._held) < MOST_HELD_TOKENS:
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
        self._stops = stops
        self._beginnings = {stop[:end] for stop in stops for end in range(1, len(stop))}
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """Returns what can no longer be part of a stop string."""
        text = self._held + text
        # The string that is complete first wins, so that the answer does not depend on where tokens end.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._held, self.stopped = "", True
            return text[: min(found)[1]]
        free = next((at for at in range(len(text)) if text[at:] in self._beginnings), len(text))
        self._held = text[free:]
        return text[:free]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


class Transcript:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: list[str]) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._matcher = StopMatcher(stops)
        self._tokens: list[int] = []
        self._texts: list[str] = []
        self.token_count = 0

    @property
    def stopped(self) -> bool:
        return self._matcher.stopped

    def push(self, token: int, spoken: bool = True) -> None:
        """Tokens after the one that completes a stop string are dropped."""
        if not self.stopped:
            self._tokens.append(token)
            self.token_count += 1
            if spoken:
                self._texts.append(self._matcher.push(self._detokenizer.push(token)))

    def close(self) -> None:
        if not self.stopped:
            self._texts += self._matcher.push(self._detokenizer.flush()), self._matcher.flush()

    def take(self) -> tuple[str, list[int]]:
        """What has become final since the last call."""
        taken = "".join(self._texts), self._tokens
        self._texts, self._tokens = [], []
        return taken
