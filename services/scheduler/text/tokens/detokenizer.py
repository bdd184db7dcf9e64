"""Turns tokens into whole characters, as they are sampled."""

from tokenizers import Tokenizer

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
CONTEXT_TOKENS = 4
MAX_HELD_TOKENS = 32
"""Bytes that are still no character after this many tokens never will be."""


class Detokenizer:
    """Decodes a short window, since a token's text can depend on those before it. `copy.copy` forks one.

    The library's own DecodeStream cannot give up its held bytes at the end, and raises on invalid ones.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        self._held: list[int] = []
        self._set_context(prompt[-CONTEXT_TOKENS:])

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _set_context(self, context: list[int]) -> None:
        self._context = context
        self._context_text = self._decode(context)

    def push(self, token: int) -> str:
        self._held = [*self._held, token]  # A new list, since a fork shares the old one.
        text = self._held_text()
        if text.endswith(INCOMPLETE) and len(self._held) < MAX_HELD_TOKENS:
            return ""
        if text:
            self._set_context(self._held)
        elif not self._context_text:
            self._set_context((self._context + self._held)[-CONTEXT_TOKENS:])
        self._held = []
        return text

    def flush(self) -> str:
        text = self._held_text()
        self._held = []
        return text

    def _held_text(self) -> str:
        window = self._decode(self._context + self._held)
        if window.startswith(self._context_text):
            return window[len(self._context_text) :]
        # Byte-fallback decoders spoil a whole run of bytes for one bad one, the context's included.
        return self._decode(self._held)
