"""transformers' `generate` as a contender, in whichever dtype is fastest here."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from midspan.bench.cases import Case, Sample
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.errors import MidspanError


class _TimingStreamer:
    """`generate` hands it the prompt, and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """The last token has been timed already."""


class Transformers:
    def __init__(self, settings: Settings, threads: int) -> None:
        try:
            from transformers import AutoModelForCausalLM
        except ImportError:
            raise MidspanError("--peers transformers needs the transformers package") from None
        self._load = partial(AutoModelForCausalLM.from_pretrained, settings.model, revision=settings.revision)
        self._threads = threads
        self._dtype = ""
        self._model: Any = None

    def variants(self, case: Case) -> Sequence[str]:
        return [] if case.kind == "start" or case.has_text else ["float32", "bfloat16", "float16"]

    def run(self, case: Case, variant: str) -> Sample:
        torch.set_num_threads(self._threads)
        if variant != self._dtype:
            self._model = None  # The old one is freed first, so that two copies are never held.
            self._model = self._load(dtype=variant)
            self._dtype = variant
            self._generate(torch.ones(1, 1, dtype=torch.long), 2)
        prompts = torch.tensor(case.prompts(self._model.config.vocab_size))
        began, *token_times = self._generate(prompts, case.new_tokens)
        return Sample(case.rate(token_times[0] - began, token_times[-1] - began))

    def _generate(self, prompts: torch.Tensor, count: int) -> list[float]:
        streamer = _TimingStreamer()
        with torch.inference_mode():
            self._model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=count,
                min_new_tokens=count,
                do_sample=False,
                streamer=streamer,
            )
        return streamer.times
