"""A sequence as the scheduler has it. Its tokens are the truth: all that the workers hold can be rebuilt from them."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from msgspec.structs import replace

from midspan.kernels.batch import BLOCK_TOKENS
from midspan.services.scheduler.core.block_hashes import BlockHashes, ImageSpan
from midspan.services.scheduler.core.cache_specs import LOOKAHEAD_TOKENS
from midspan.services.scheduler.core.kv_cache_manager import BlockTable
from midspan.services.scheduler.core.request_queue import Ticket
from midspan.shared.protocol.messages import (
    NOTHING_HELD,
    Admission,
    Grammar,
    HeldTokens,
    OutputSpec,
    Sampling,
    ThinkingBudget,
)

THROTTLED_TOKENS = 2
"""A sequence whose every token brings a whole row of numbers gets only this far ahead of the scheduler."""


@dataclass(slots=True)
class SequenceStats:
    """Over all of a sequence's runs."""

    cached_tokens: int | None = None
    """What the prefix cache held at its first admission."""
    written: int = 0
    """The most tokens that it has had in KV."""
    recomputed: int = 0
    preemptions: int = 0

    def note_start(self, cached: int) -> None:
        if self.cached_tokens is None:
            self.cached_tokens = cached
        self.recomputed += max(0, self.written - cached)


@dataclass(eq=False, slots=True)
class ScheduledSequence:
    # What the request asks for.
    tokens: list[int]
    max_length: int
    stop_token_ids: list[int]
    sampling: Sampling
    salt: bytes | None = None
    """Only sequences with the same salt share blocks. None shares with none."""
    priority: int = 0
    output_spec: OutputSpec | None = None
    prompt: int = 0
    """How many of its tokens are the prompt."""
    unscored: int = 0
    """How many of the prompt's last tokens still need logprobs. Those take logits, so cached KV cannot serve them."""
    prompt_top: int = 0
    traced: bool = False
    grammar: Grammar | None = None
    thinking: ThinkingBudget | None = None
    prediction: list[int] = field(default_factory=list)
    images: list[ImageSpan] = field(default_factory=list)
    """Kept as long as the tokens, since a recompute needs their rows again."""
    caller: Hashable = None
    """Sequences of one caller have one share of the places. None stands for its request alone."""

    # Where it stands.
    ticket: "Ticket[ScheduledSequence]" = field(init=False)
    run: "Run | None" = None
    held: HeldTokens = NOTHING_HELD
    hashes: BlockHashes = field(default_factory=BlockHashes)
    stats: SequenceStats = field(default_factory=SequenceStats)
    followers: list["ScheduledSequence"] = field(default_factory=list)
    """Other choices for the same prompt, which wait until its blocks are there to share."""
    ended: bool = False

    def fork(self, choice: int) -> "ScheduledSequence":
        return self._sibling(list(self.tokens), self.max_length, replace(self.sampling, choice=choice))

    def branch(self, token: int) -> "ScheduledSequence":
        """A beam runs for one token. This gives the next, with `token` in place of the one that was sampled."""
        written = self.stats.written
        child = self._sibling([*self.tokens[:written], token], written + 2, self.sampling)
        child.ticket = self.ticket
        child.hashes = self.hashes.for_child()
        child.stats.written = written
        return child

    def _sibling(self, tokens: list[int], max_length: int, sampling: Sampling) -> "ScheduledSequence":
        return ScheduledSequence(
            tokens,
            max_length,
            self.stop_token_ids,
            sampling,
            salt=self.salt,
            priority=self.priority,
            output_spec=self.output_spec,
            prompt=self.prompt,
            grammar=self.grammar,
            thinking=self.thinking,
            prediction=self.prediction,
            images=self.images,
        )

    @property
    def is_beam(self) -> bool:
        return self.output_spec is not None and self.output_spec.candidates > 0

    @property
    def is_throttled(self) -> bool:
        spec = self.output_spec
        return spec is not None and (spec.probs or (spec.logits and not spec.selected))

    @property
    def firm(self) -> int:
        """How many tokens lie before any that a rollback could compute again."""
        return len(self.tokens) - len(self.held.tokens) - 1

    @property
    def shareable_blocks(self) -> int:
        """The last token is always computed, for its logits, and so is the rest of its block."""
        if self.salt is None:
            return 0
        return (self.prompt - self.unscored - 1 if self.unscored else self.firm) // BLOCK_TOKENS

    def wanted_tokens(self, lookahead: int = LOOKAHEAD_TOKENS) -> int:
        """The positions that it should have blocks for. The last token is sampled and never computed."""
        return min(len(self.tokens) + lookahead, self.max_length - 1)

    def block_hashes(self, length: int) -> list[bytes]:
        """At least those of the first `length` blocks, or none if it shares nothing."""
        if self.salt is not None:
            self.hashes.extend(self.salt, self.tokens, length, self.images)
        return self.hashes.full

    def admission(self, cached: int, bulk: bool) -> Admission:
        return Admission(
            known=len(self.tokens),
            max_length=self.max_length,
            stop_token_ids=self.stop_token_ids,
            sampling=self.sampling,
            cached=cached,
            priority=self.priority,
            bulk=bulk or self.ticket.extra,
            prompt=self.prompt,
            output_spec=self.output_spec,
            unscored=self.unscored,
            prompt_top=self.prompt_top,
            traced=self.traced,
            grammar=self.grammar,
            thinking=self.thinking,
            prediction=self.prediction,
            speculates=not self.is_throttled,
            held=self.held,
            images=[part for image in self.images if (part := image.rows.between(cached, self.prompt))],
        )


@dataclass(eq=False, slots=True)
class Run:
    """A sequence from one admission to its end or preemption."""

    handle: int
    """Each run has a new one, so a late message about an earlier run is never mistaken for this one's."""
    sequence: ScheduledSequence
    table: BlockTable
    written: int
    """The tokens whose KV both sites hold. After a fault that keeps the blocks, it goes on from here."""
    is_throttled: bool
    """The sequence's, kept here since every token asks for it."""
    lookahead: int = LOOKAHEAD_TOKENS

    @property
    def limit(self) -> int:
        """How many tokens the edge may compute."""
        sequence = self.sequence
        if self.is_throttled:
            return min(self.table.room, len(sequence.tokens) - sequence.held.final + THROTTLED_TOKENS - 1)
        return self.table.room
