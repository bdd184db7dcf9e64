"""What is measured, and what a contender is."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, cast

from midspan.shared.errors import MidspanError

Kind = Literal["decode", "prefill", "streams", "start", "kl"]

DEFAULT_CASES = "decode,prefill:512,streams:1,streams:4,streams:16"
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
            return self.prompt_tokens / first_token_seconds
        if self.kind == "decode":
            return (self.new_tokens - 1) / (total_seconds - first_token_seconds)
        return self.streams * self.new_tokens / total_seconds


def parse_cases(text: str, new_tokens: int) -> list[Case]:
    cases = []
    for name in dict.fromkeys(word.strip() for word in text.split(",")):
        if not re.fullmatch(r"decode|start|kl|(decode|prefill|streams):[1-9][0-9]{0,8}", name):
            raise MidspanError(f"--cases has {name!r}; a case is decode, decode:N, prefill:N, streams:N, start or kl")
        kind, _, size = name.partition(":")
        if kind == "decode":
            cases.append(Case(name, "decode", int(size or SHORT_PROMPT), new_tokens))
        elif kind == "prefill":
            cases.append(Case(name, "prefill", int(size), 1))
        elif kind == "streams":
            cases.append(Case(name, "streams", STREAM_PROMPT, new_tokens, int(size)))
        else:
            cases.append(Case(name, cast(Kind, kind)))
    return cases


@dataclass
class Sample:
    """One run: tokens per second, or seconds for a start."""

    value: float
    first_token_ms: list[float] = field(default_factory=list)
    inter_token_ms: list[float] = field(default_factory=list)


class Contender(Protocol):
    def variants(self, case: Case) -> Sequence[str]:
        """Its settings that are worth trying on this case. None if it does not run the case."""

    def run(self, case: Case, variant: str) -> Sample: ...
