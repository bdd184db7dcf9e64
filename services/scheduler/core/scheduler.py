"""The scheduler's core: the queue, and the plans that give sequences room. A state machine with no I/O and no text."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import TypeAlias

from msgspec.structs import replace

from midspan.kernels.batch import BLOCK_TOKENS, blocks_for
from midspan.services.scheduler.core.block_pool import chained
from midspan.services.scheduler.core.kv_cache_manager import KVCacheManager
from midspan.services.scheduler.core.request_queue import RequestQueue, Ticket
from midspan.shared.protocol.messages import Admission, Clean, Edit, Grammar, OutputSpec, Plan, Sampling

LOOKAHEAD_TOKENS = 16
"""A sequence gets its next block this many tokens early, so that the plan is there before the edge needs it."""
GUESSING_TOKENS = 80
"""And this many while the edge guesses ahead, as long as blocks are plenty."""
PLAN_TOKENS = 32768
"""A longer prompt is shared over several plans, to stay under the broker's payload limit."""
BULKY_TOKENS = 2
"""A sequence whose every token brings a whole row of numbers gets only this far ahead of the scheduler."""


@dataclass(eq=False, slots=True)
class ScheduledSequence:
    """`tokens` is the truth: everything that the edge and the cloud hold can be rebuilt from it."""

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
    """How many of the prompt's last tokens still need a reading, which takes their logits, and so no cached KV."""
    prompt_top: int = 0
    traced: bool = False
    grammar: Grammar | None = None
    prediction: list[int] = field(default_factory=list)
    held: int = 0
    """How many of its last tokens have not gone to the reader, since a grammar may still respell them."""
    unread: int = 0
    """How many of those are final, and wait only for their readings."""
    seam: bool = False
    lookahead: int = LOOKAHEAD_TOKENS
    caller: Hashable = None
    """Sequences of one caller have one share of the places. None stands for its request alone."""
    ticket: "Ticket[ScheduledSequence]" = field(init=False)
    handle: int | None = None
    """Set while it runs. Each admission has a new one, so word of an earlier run is never mistaken for this one."""
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    published: int = 0
    cached_tokens: int | None = None
    """What the prefix cache held at its first admission."""
    followers: list["ScheduledSequence"] = field(default_factory=list)
    """Other choices for the same prompt, which wait until its blocks are there to share."""
    stem: bytes | None = None
    """Of a beam: names the part-filled block that its parent left."""
    stub: bytes | None = None
    """Of a beam that has run: names the part-filled block that it left."""
    written: int = 0
    """The most tokens that it has had in KV."""
    kept: int = 0
    """How many its present blocks hold, on both sites."""
    recomputed: int = 0
    preemptions: int = 0
    ended: bool = False

    def fork(self, choice: int) -> "ScheduledSequence":
        return self._like(list(self.tokens), self.max_length, replace(self.sampling, choice=choice))

    def branch(self, token: int) -> "ScheduledSequence":
        """A beam runs for one token. This gives the next, with `token` in place of the one that was drawn."""
        child = self._like([*self.tokens[: self.written], token], self.written + 2, self.sampling)
        child.ticket = self.ticket
        child.hashes = list(self.hashes)
        child.stem = self.stub
        child.written = self.written
        return child

    def _like(self, tokens: list[int], max_length: int, sampling: Sampling) -> "ScheduledSequence":
        like = ScheduledSequence(
            tokens, max_length, self.stop_token_ids, sampling, self.salt, self.priority, self.output_spec
        )
        like.prompt, like.grammar, like.prediction = self.prompt, self.grammar, self.prediction
        return like

    @property
    def is_beam(self) -> bool:
        return self.output_spec is not None and self.output_spec.candidates > 0

    @property
    def bulky(self) -> bool:
        output_spec = self.output_spec
        return output_spec is not None and (output_spec.probs or (output_spec.logits and not output_spec.selected))

    @property
    def room(self) -> int:
        return len(self.blocks) * BLOCK_TOKENS

    @property
    def limit(self) -> int:
        return min(self.room, len(self.tokens) - self.unread + BULKY_TOKENS - 1) if self.bulky else self.room

    @property
    def wanted_blocks(self) -> int:
        # The last token is sampled and never computed.
        return blocks_for(min(len(self.tokens) + self.lookahead, self.max_length - 1)) - len(self.blocks)

    @property
    def shareable_blocks(self) -> int:
        """The last token is always computed, for its logits, and so is the rest of its block."""
        if self.salt is None:
            return 0
        first_sampled = self.prompt - self.unscored if self.unscored else len(self.tokens) - self.held
        return (first_sampled - 1) // BLOCK_TOKENS

    def hash_up_to(self, blocks: int) -> None:
        for first in range(len(self.hashes) * BLOCK_TOKENS, blocks * BLOCK_TOKENS, BLOCK_TOKENS):
            self.hashes.append(self.next_hash(first + BLOCK_TOKENS))

    def next_hash(self, end: int) -> bytes:
        parent = self.hashes[-1] if self.hashes else self.salt or b""
        return chained(parent, self.tokens[len(self.hashes) * BLOCK_TOKENS : end])


Plans: TypeAlias = list[tuple[ScheduledSequence, Plan]]
Orders: TypeAlias = list[tuple[ScheduledSequence, Plan | Clean]]


class Scheduler:
    def __init__(self, epoch: int, pool: KVCacheManager, max_running: int) -> None:
        self.epoch = epoch
        self.pool = pool
        self.waiting: RequestQueue[ScheduledSequence] = RequestQueue()
        self.running: dict[int, ScheduledSequence] = {}
        self.draining: dict[int, list[int]] = {}
        self.preemptions = 0
        self._max_running = max_running
        self._handles = count()
        self._hungry: set[ScheduledSequence] = set()
        self._may_admit = False
        """Something has changed since the queue's first was last found not to fit."""
        self._cleans: Orders = []
        self._again: Plans = []
        self._plan_numbers = count()
        self.paused = False
        self.closed = False
        """A worker is leaving, so only what has begun is admitted."""

    def pause(self) -> None:
        """The epoch has ended. What the edge had not reported will be drawn again."""
        self.paused = True

    def resume(self, epoch: int, pool: KVCacheManager | None) -> None:
        """With a new `pool`, every sequence is computed again. With none, each goes on in the blocks that it has."""
        self.epoch, self.paused, self._plan_numbers = epoch, False, count()
        running = list(self.running.items())
        for _, sequence in running if pool else ():
            self._retire(sequence)
            self._queue(sequence)
        for handle in list(self.draining):
            self.release(handle)
        self.pool, self._cleans, self._again = pool or self.pool, [], []
        self.pool.repeat_moves()
        for handle, sequence in () if pool else running:
            self._again += self._introduce(sequence, handle, sequence.kept, self._has_fellows(sequence))

    def submit(self, choices: list[ScheduledSequence], now: float) -> None:
        """One request's sequences, which have the same prompt."""
        leader = choices[0]
        assert len(leader.tokens) < leader.max_length <= self.pool.longest * BLOCK_TOKENS + 1
        caller = leader if leader.caller is None else leader.caller
        for sequence in choices:
            sequence.ticket = self.waiting.issue(sequence, caller, sequence.priority, sequence is not leader, now)
        leader.followers = choices[1:]
        self._queue(leader)
        if not choices[-1].shareable_blocks:
            self._call_followers(leader)

    def branch(self, beams: list[ScheduledSequence], spent: list[ScheduledSequence]) -> None:
        """Queues the next beams of a search, and lets go of what the `spent` ones left for their children."""
        for beam in spent:
            if beam.stub:
                self.pool.forget(beam.stub)
        for beam in beams:
            beam.ticket = self.waiting.copy(beam.ticket, beam)
            self._queue(beam)

    def remove(self, sequence: ScheduledSequence) -> None:
        sequence.ended = self._may_admit = True
        self._call_followers(sequence)
        if sequence.handle is not None:
            self._clean(sequence)
        else:
            self.waiting.discard(sequence.ticket)

    def edit(self, edit: Edit) -> ScheduledSequence | None:
        """Returns the sequence, or None for an edit that was overtaken by a cancel or a preemption."""
        if not (sequence := self.running.get(edit.handle)):
            return None
        sequence.tokens[edit.keep :] = edit.tokens
        if edit.held is not None:
            sequence.tokens += edit.held
            sequence.held = len(edit.held)
            sequence.unread = edit.unread
            sequence.seam = edit.seam
        sequence.kept = edit.written
        if edit.written > sequence.written:
            sequence.written = edit.written
        if edit.guessed or sequence.lookahead > LOOKAHEAD_TOKENS:
            plenty = 2 * self.pool.bank_of(sequence.blocks).free > self.pool.longest and not self.waiting
            sequence.lookahead = GUESSING_TOKENS if plenty else LOOKAHEAD_TOKENS
        if edit.scores:
            sequence.unscored -= len(edit.scores)
        if edit.end == "broken":
            # Any of its blocks may hold the NaN.
            for name in sequence.hashes:
                self.pool.forget(name)
        elif edit.written // BLOCK_TOKENS > sequence.published and sequence.salt is not None:
            self._publish(sequence, edit.written // BLOCK_TOKENS)
        if edit.end:
            if sequence.is_beam and edit.end != "broken" and sequence.salt and edit.written % BLOCK_TOKENS:
                sequence.stub = sequence.next_hash(edit.written)
                self.pool.bank_of(sequence.blocks).publish(sequence.blocks[edit.written // BLOCK_TOKENS], sequence.stub)
            sequence.ended = True
            self._retire(sequence)
        elif len(sequence.tokens) + sequence.lookahead > len(sequence.blocks) * BLOCK_TOKENS or sequence.bulky:
            self._hungry.add(sequence)
        return sequence

    def release(self, handle: int) -> None:
        if blocks := self.draining.pop(handle, None):
            self.pool.bank_of(blocks).release(blocks)
        self._may_admit = True

    def be_frugal(self, frugal: bool) -> None:
        self._may_admit |= frugal != self.pool.frugal
        for bank in self.pool.banks:
            bank.frugal = frugal

    def schedule(self) -> Orders:
        """What to tell the edge now."""
        if self.paused:
            return []
        plans, self._again = self._again, []
        if self._hungry:
            # A newcomer that may displace others comes before their next blocks.
            plans += self._admit_waiting()
        for sequence in sorted(self._hungry, key=self._rank):
            if sequence.handle is not None:
                plans += self._feed(sequence, sequence.handle)
        plans += self._admit_waiting()
        for _, plan in plans:
            plan.serial = next(self._plan_numbers)
        cleans, self._cleans = self._cleans, []
        return [*plans, *cleans]

    def _rank(self, sequence: ScheduledSequence) -> tuple[object, ...]:
        return self.waiting.rank(sequence.ticket)

    def _has_fellows(self, sequence: ScheduledSequence) -> bool:
        """Whether its caller has another sequence running."""
        return self.waiting.standing(sequence.ticket).has_place

    def _feed(self, sequence: ScheduledSequence, handle: int) -> Plans:
        bank = (bank_of := self.pool.bank_of)(sequence.blocks)
        blocks = bank.take(min(sequence.wanted_blocks, bank.free_for(self._has_fellows(sequence))))
        sequence.blocks += blocks
        limit = sequence.limit
        if sequence.wanted_blocks <= 0:
            self._hungry.remove(sequence)
        elif len(sequence.tokens) > sequence.room and bank not in map(bank_of, self.draining.values()):
            neighbours = (one for one in self.running.values() if bank_of(one.blocks) is bank)
            self._preempt(max(neighbours, key=self._rank))
        if blocks or sequence.bulky:
            return [(sequence, Plan(self.epoch, handle, limit, blocks, moves=self.pool.take_moves()))]
        return []

    def _admit_waiting(self) -> Plans:
        plans: Plans = []
        while self._may_admit and self.waiting:
            admission = self._admit_first()
            if not admission:
                self._may_admit = bool(self._hungry)
                break
            plans += admission
        return plans

    def _admit_first(self) -> Plans:
        ticket = self.waiting.first()
        sequence = ticket.holder
        if self.closed and not sequence.written:
            return []
        has_place = len(self.running) < self._max_running
        if has_place and not self._hungry and (plans := self._admit(sequence)):
            return plans
        # Two sequences could take memory from each other for ever, so only one that never lost any may take it.
        may_take_blocks = not sequence.preemptions
        if self.closed or (not may_take_blocks and (has_place or self._hungry)):
            return []
        victim = self.waiting.victim_for(ticket)
        # A search gives its places up after each token, and would displace as many again.
        if not victim or (sequence.is_beam and self._has_fellows(sequence)):
            return []
        if not has_place:
            self._displace(victim.holder)
        if plans := self._admit(sequence, overtaking=victim.caller == ticket.caller):
            return plans
        if may_take_blocks:
            self._free_blocks_for(sequence)
        return []

    def _free_blocks_for(self, sequence: ScheduledSequence) -> None:
        """From worse priorities, and from callers that would still hold more than it needs."""
        wanted = sequence.wanted_blocks
        coming = self.pool.free + sum(map(len, self.draining.values()))
        while (coming < wanted or not self.draining) and (victim := self.waiting.victim_for(sequence.ticket)):
            left = sum(len(fellow.holder.blocks) for fellow in self.waiting.fellows(victim))
            if left < wanted and victim.priority <= sequence.priority:
                return
            coming += len(victim.holder.blocks)
            self._displace(victim.holder)

    def _displace(self, victim: ScheduledSequence) -> None:
        self.waiting.charge(victim.ticket)
        self._preempt(victim)

    def _preempt(self, victim: ScheduledSequence) -> None:
        self._clean(victim)
        self._queue(victim)
        self.preemptions += 1
        victim.preemptions += 1

    def _admit(self, sequence: ScheduledSequence, overtaking: bool = False) -> Plans:
        """One that is `overtaking` its caller's other sequences does not count as bulk with them."""
        sequence.hash_up_to(shareable := sequence.shareable_blocks)
        bulk = self._has_fellows(sequence) and not overtaking
        if not (claim := self.pool.claim(sequence.hashes[:shareable], sequence.wanted_blocks, sequence.stem, bulk)):
            return []
        self.waiting.start(sequence.ticket)
        sequence.blocks, sequence.published = claim
        sequence.handle = handle = next(self._handles)
        self.running[handle] = sequence
        tokens, cached = sequence.tokens, sequence.published * BLOCK_TOKENS
        bank = self.pool.bank_of(sequence.blocks)
        if sequence.stem and sequence.published == shareable and bank.copy(sequence.stem, claim[0][shareable]):
            cached = len(tokens) - 1
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
        self._publish(sequence, sequence.published)
        return self._introduce(sequence, handle, cached, bulk)

    def _introduce(self, sequence: ScheduledSequence, handle: int, cached: int, bulk: bool) -> Plans:
        tokens, sequence.kept = sequence.tokens, cached
        sequence.recomputed += max(0, sequence.written - cached)
        plans = [
            Plan(self.epoch, handle, sequence.limit, [], tokens[first : first + PLAN_TOKENS])
            for first in range(0, len(tokens), PLAN_TOKENS)
        ]
        plans[0].blocks, plans[0].moves = list(sequence.blocks), self.pool.take_moves()
        plans[0].admission = Admission(
            known=len(tokens),
            max_length=sequence.max_length,
            stop_token_ids=sequence.stop_token_ids,
            sampling=sequence.sampling,
            cached=cached,
            priority=sequence.priority,
            bulk=bulk or sequence.ticket.extra,
            prompt=sequence.prompt,
            output_spec=sequence.output_spec,
            unscored=sequence.unscored,
            prompt_top=sequence.prompt_top,
            traced=sequence.traced,
            grammar=sequence.grammar,
            prediction=sequence.prediction,
            speculates=not sequence.bulky,
            held=sequence.held,
            unread=sequence.unread,
            seam=sequence.seam,
        )
        return [(sequence, plan) for plan in plans]

    def _publish(self, sequence: ScheduledSequence, blocks: int) -> None:
        sequence.hash_up_to(blocks)
        for index in range(sequence.published, blocks):
            self.pool.bank_of(sequence.blocks).publish(sequence.blocks[index], sequence.hashes[index])
        sequence.published = blocks
        self._may_admit |= len(self.running) < self._max_running
        if sequence.followers and blocks >= sequence.followers[0].shareable_blocks:
            self._call_followers(sequence)

    def _call_followers(self, leader: ScheduledSequence) -> None:
        for follower in leader.followers:
            if not follower.ended:
                self._queue(follower)
        leader.followers = []

    def _queue(self, sequence: ScheduledSequence) -> None:
        self.waiting.add(sequence.ticket)
        self._may_admit = True

    def _clean(self, sequence: ScheduledSequence) -> None:
        assert sequence.handle is not None
        self._cleans.append((sequence, Clean(self.epoch, sequence.handle)))
        self._retire(sequence)

    def _retire(self, sequence: ScheduledSequence) -> None:
        """Its blocks stay out of use until the edge says that no frame in flight can write them."""
        assert sequence.handle is not None
        del self.running[sequence.handle]
        self.waiting.stop(sequence.ticket)
        self.draining[sequence.handle] = sequence.blocks
        self._hungry.discard(sequence)
        sequence.handle, sequence.blocks, sequence.lookahead, self._may_admit = None, [], LOOKAHEAD_TOKENS, True
