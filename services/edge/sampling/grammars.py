"""Compiles grammars for the edge's tokenizer, off the event loop, and keeps the recent ones."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache

import numpy
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from midspan.services.edge.sampling.guide import GrammarGuide
from midspan.services.edge.sampling.vocabulary import load_vocabulary
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.messages import Admission
from midspan.shared.split.deployment import Deployment

MAX_KEPT_GRAMMARS = 32
COMPILE_SECONDS = 20.0
MAX_PARSER_ITEMS = 20_000
"""At one point in the text. Each optional property that may come next takes about five."""


class Grammars:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._thread = ThreadPoolExecutor(1)
        self._tokenizer = lru_cache(2)(self._load_tokenizer)
        self._matcher = lru_cache(MAX_KEPT_GRAMMARS)(self._compile)
        self._allowed = lru_cache(4)(self._text_tokens_and)

    @cached_property
    def _tokenizer_json(self) -> str:
        """Read at the first grammar, so that an edge that never meets one does not pay for it."""
        return self._deployment.checkpoint.text("tokenizer.json") or ""

    def _load_tokenizer(self, eos: tuple[int, ...]) -> LLTokenizer:
        return load_vocabulary(self._tokenizer_json, self._deployment.config.vocab_size, list(eos))

    def _compile(self, source: str, eos: tuple[int, ...]) -> LLMatcher:
        limits = LLParserLimits(max_items_in_row=MAX_PARSER_ITEMS, verbose_errors=False)
        return LLMatcher(self._tokenizer(eos), source, log_level=0, limits=limits)

    def _text_tokens_and(self, specials: tuple[int, ...], eos: tuple[int, ...]) -> NDArray[numpy.uint8]:
        """A bit for each token."""
        tokenizer = self._tokenizer(eos)
        bits = [token in specials or not tokenizer.is_special_token(token) for token in range(tokenizer.vocab_size)]
        return numpy.packbits(bits, bitorder="little")

    async def guide(self, admission: Admission) -> GrammarGuide | str:
        """Returns a string, the reason, if the grammar cannot be used."""
        grammar = admission.grammar
        assert grammar
        eos = tuple(grammar.eos)

        def build() -> GrammarGuide | str:
            try:
                matcher = self._matcher(grammar.source, eos).deep_copy()
                allowed = None if grammar.specials is None else self._allowed(tuple(grammar.specials), eos)
                guide = GrammarGuide(matcher, self._tokenizer(eos), admission.prompt, grammar.is_json, allowed)
            except (ValueError, MidspanError) as error:
                return f"this model's tokenizer cannot be used: {error}"[:300]
            return guide.problem or guide

        try:
            async with asyncio.timeout(COMPILE_SECONDS):
                return await asyncio.wrap_future(self._thread.submit(build))
        except TimeoutError:
            return f"it was not compiled within {COMPILE_SECONDS:.0f} seconds"
