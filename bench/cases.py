"""What is measured, and what a contender is."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, Protocol, cast, get_args

from midspan.shared.protocol.errors import MidspanError

Race = Literal["decode", "prefill", "streams", "start", "kl", "chat", "edit", "json"]
Scenario = Literal["prefix", "mixed", "overlap", "planning", "choices", "stored"]
Kind = Race | Scenario
TEXT_KINDS = ("chat", "edit", "json")

DEFAULT_CASES = "decode,prefill:512,streams:1,streams:4,streams:16"
FORMS = (
    "decode[:N[xS]], prefill:N[xS], streams:S, chat[:S], edit[:S], json[:S], start, kl, "
    "prefix:N, mixed:N, overlap:N, planning:S, choices:S, stored:S"
)
PEERS = (
    *("unsplit", "collective", "lossless", "one-rank"),
    *("http", "traced", "off", "stepwise", "simulated", "simulated-off", "transformers"),
    *("llama.cpp", "llama-rpc", "llama-server", "llama-remote", "llama-remote-draft"),
)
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
    number: int = field(default=-1, compare=False)
    """Of the round. The warm-up comes before round 0."""

    @property
    def has_text(self) -> bool:
        return self.kind in TEXT_KINDS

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
        forms = f"decode|start|kl|(decode|prefill):{size}(x{size})?|(streams|{'|'.join(get_args(Scenario))}):{size}"
        if not re.fullmatch(f"{forms}|({'|'.join(TEXT_KINDS)})(:{size})?", name):
            raise MidspanError(f"--cases has {name!r}; a case is one of {FORMS}")
        kind, sizes = cast(Kind, name.partition(":")[0]), [int(number) for number in re.findall(size, name)]
        if kind in ("start", "kl"):
            cases.append(Case(name, kind))
        elif kind in ("streams", "planning", "choices", "stored", *TEXT_KINDS):
            cases.append(Case(name, kind, STREAM_PROMPT, new_tokens, *sizes))
        else:
            prompt_tokens, *streams = sizes or [SHORT_PROMPT]
            cases.append(Case(name, kind, prompt_tokens, new_tokens if kind == "decode" else 1, *streams))
    return cases


def latencies_ms(streams: list[list[float]]) -> tuple[list[float], list[float]]:
    """To each stream's first token, and between tokens, from the second at which each came."""
    gaps = [(later - earlier) * 1000 for times in streams for earlier, later in pairwise(times)]
    return [times[0] * 1000 for times in streams], gaps


@dataclass
class Sample:
    """One run: tokens per second, or seconds for a start."""

    value: float
    first_token_ms: list[float] = field(default_factory=list)
    inter_token_ms: list[float] = field(default_factory=list)
    overhead_ms: float | None = None
    """Of a lone stream: a token's time beyond compute, the emulated round trip and, for a prefill, the transfer."""
    tokens: int = 0
    """Where runs differ in length, those that the value counts."""
    trips: int = 0
    """How many times a whole round trip passed without a token."""

    @classmethod
    def of_answers(cls, streams: list[list[float]], rtt_ms: float) -> "Sample":
        """From the second at which each token came. A lone stream is timed from its first delta."""
        (firsts, gaps), last = latencies_ms(streams), max(times[-1] for times in streams)
        began = streams[0][0] if len(streams) == 1 else 0
        tokens = sum(time > began for times in streams for time in times)
        trips = sum(int(gap / rtt_ms) for gap in gaps) if rtt_ms and len(streams) == 1 else 0
        return cls(tokens and tokens / (last - began), firsts, gaps, tokens=tokens, trips=trips)


class Contender(Protocol):
    def variants(self, case: Case) -> Sequence[str]:
        """Its settings that are worth trying on this case. None if it does not run the case."""

    def run(self, case: Case, variant: str) -> Sample: ...
