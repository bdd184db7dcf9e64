"""What is measured, and what a contender is."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, cast

from midspan.shared.errors import MidspanError

Kind = Literal["decode", "prefill", "streams", "start", "kl", "prefix", "mixed", "overlap", "planning"]

DEFAULT_CASES = "decode,prefill:512,streams:1,streams:4,streams:16"
FORMS = "decode[:N[xS]], prefill:N[xS], streams:S, start, kl, prefix:N, mixed:N, overlap:N, planning:S"
SHORT_PROMPT = 4
STREAM_PROMPT = 32


@dataclass(frozen=True)
class Case:
    """`streams` requests at once, each of `prompt_tokens` in and `new_tokens` out."""

    name: str
    kind: Kind
    prompt_tokens: int = 0
    new_tokens: int = 0
    streams: int = 1

    def prompts(self, vocabulary: int) -> list[list[int]]:
        """The same for every contender. Speed does not depend on what the tokens say."""
        draw = random.Random(self.name)
        return [draw.choices(range(vocabulary // 4, vocabulary), k=self.prompt_tokens) for _ in range(self.streams)]

    def rate(self, first_token_seconds: float, total_seconds: float) -> float:
        if self.kind == "prefill":
            return self.streams * self.prompt_tokens / total_seconds
        if self.kind == "decode":
            return self.streams * (self.new_tokens - 1) / (total_seconds - first_token_seconds)
        return self.streams * self.new_tokens / total_seconds


def parse_cases(text: str, new_tokens: int) -> list[Case]:
    cases = []
    for name in dict.fromkeys(word.strip() for word in text.split(",")):
        size = "[1-9][0-9]{0,8}"
        forms = f"decode|start|kl|(decode|prefill):{size}(x{size})?|(streams|prefix|mixed|overlap|planning):{size}"
        if not re.fullmatch(forms, name):
            raise MidspanError(f"--cases has {name!r}; a case is one of {FORMS}")
        kind, sizes = cast(Kind, name.partition(":")[0]), [int(number) for number in re.findall(size, name)]
        if kind in ("start", "kl"):
            cases.append(Case(name, kind))
        elif kind in ("streams", "planning"):
            cases.append(Case(name, kind, STREAM_PROMPT, new_tokens, *sizes))
        else:
            prompt_tokens, *streams = sizes or [SHORT_PROMPT]
            cases.append(Case(name, kind, prompt_tokens, new_tokens if kind == "decode" else 1, *streams))
    return cases


@dataclass
class Sample:
    """One run: tokens per second, or seconds for a start."""

    value: float
    first_token_ms: list[float] = field(default_factory=list)
    inter_token_ms: list[float] = field(default_factory=list)
    overhead_ms: float | None = None
    """Of a lone stream: a token's time beyond compute, the emulated round trip and, for a prefill, the transfer."""


class Contender(Protocol):
    def variants(self, case: Case) -> Sequence[str]:
        """Its settings that are worth trying on this case. None if it does not run the case."""

    def run(self, case: Case, variant: str) -> Sample: ...
