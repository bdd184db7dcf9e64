"""Compiles grammars for the edge's tokenizer, off the event loop, and keeps the recent ones."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from midspan.services.edge.guide import GrammarGuide
from midspan.shared.deployment import Deployment
from midspan.shared.errors import MidspanError
from midspan.shared.messages import Admission

KEPT_GRAMMARS = 32
COMPILE_SECONDS = 20.0


class Grammars:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._thread = ThreadPoolExecutor(1)
        self._tokenizer = lru_cache(2)(self._load_tokenizer)
        self._matcher = lru_cache(KEPT_GRAMMARS)(self._compile)

    @cached_property
    def _tokenizer_json(self) -> str:
        """Read at the first grammar, so that an edge that never meets one does not pay for it."""
        return self._deployment.checkpoint.text("tokenizer.json") or ""

    def _load_tokenizer(self, eos: tuple[int, ...]) -> LLTokenizer:
        return LLTokenizer(self._tokenizer_json, self._deployment.config.vocab_size, list(eos))

    def _compile(self, source: str, eos: tuple[int, ...]) -> LLMatcher:
        return LLMatcher(self._tokenizer(eos), source, log_level=0, limits=LLParserLimits(verbose_errors=False))

    async def guide(self, admission: Admission) -> GrammarGuide | str:
        """Or why there can be none."""
        assert admission.grammar
        source, eos = admission.grammar.source, tuple(admission.grammar.eos)

        def build() -> GrammarGuide | str:
            try:
                guide = GrammarGuide(self._matcher(source, eos).deep_copy(), self._tokenizer(eos), admission.prompt)
            except (ValueError, MidspanError) as error:
                return f"this model's tokenizer cannot be used: {error}"[:300]
            return guide.problem or guide

        try:
            async with asyncio.timeout(COMPILE_SECONDS):
                return await asyncio.wrap_future(self._thread.submit(build))
        except TimeoutError:
            return f"it was not compiled within {COMPILE_SECONDS:.0f} seconds"
