"""How single tokens are written in logprobs."""

import re
from collections.abc import Iterable
from functools import lru_cache

from tokenizers import Tokenizer

from midspan.services.scheduler.text.tokens.detokenizer import INCOMPLETE
from midspan.shared.loader.bpe import BYTE_ALPHABET
from midspan.shared.protocol.jobs import Logprob
from midspan.shared.protocol.messages import Logprobs

_BYTES = {character: byte for byte, character in enumerate(BYTE_ALPHABET)}


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops the space before a text's first token, so each is decoded behind another.
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False).ids[-1:]
        self._anchor_text = self.text(self._anchor)
        self._spell = lru_cache(65536)(self._spell_uncached)

    def text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def texts(self, tokens: Iterable[int]) -> list[str]:
        """Each token's own, as it is within a text."""
        decoded = self._tokenizer.decode_batch([[*self._anchor, token] for token in tokens], skip_special_tokens=False)
        return [text.removeprefix(self._anchor_text) for text in decoded]

    def _spell_uncached(self, token: int) -> tuple[str, list[int] | None]:
        """The token's text, and its bytes if those are not whole characters."""
        text = self.text([*self._anchor, token]).removeprefix(self._anchor_text)
        if INCOMPLETE not in text:
            return text, None
        piece = self._tokenizer.id_to_token(token) or ""
        if byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", piece):
            return INCOMPLETE, [int(byte[1], 16)]
        if not set(piece) <= _BYTES.keys():
            return text, None
        return text, [_BYTES[character] for character in piece]

    def logprob(self, token: int, logprobs: Logprobs | None) -> Logprob:
        """`logprobs` is None for a prompt's first token."""
        if logprobs is None:
            return self._entry(token, None)
        entry = self._entry(token, logprobs.logprob)
        entry.top_logprobs = [self._entry(other, logprob) for other, logprob in logprobs.top]
        return entry

    def _entry(self, token: int, logprob: float | None) -> Logprob:
        text, raw = self._spell(token)
        return Logprob(token, text, logprob, raw)
