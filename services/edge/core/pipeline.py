"""Which stage the edge runs next, and on which rows. A state machine with no I/O and no tensors."""

from collections import deque
from collections.abc import Container
from itertools import islice

from midspan.kernels.batch import MAX_BRANCHES, Chunk, branch
from midspan.services.edge.core.batch_policy import BatchPolicy, Prices
from midspan.services.edge.core.prefill_queue import PrefillQueue
from midspan.services.edge.core.sequence import Guide, Sequence
from midspan.services.edge.core.speculation import NEAR_TOKENS, Drafted, Speculation
from midspan.services.edge.core.step import Drafting, EdgeStep
from midspan.shared.config.settings import Settings
from midspan.shared.cost_model.costs import Load
from midspan.shared.protocol.messages import (
    CHANNELS,
    DECODE,
    FRAMES_IN_FLIGHT,
    PREFILL,
    PRIORITY_SECONDS,
    TRIAL,
    Announcement,
    Edit,
    Extent,
    Move,
    Plan,
)
from midspan.shared.split.parallel_layout import even

DRAFT_ROWS = 32
"""The most in one stage of the draft model, which keeps tails waiting."""
FOLLOWING_FRAMES = FRAMES_IN_FLIGHT * 3 // 4
"""Guesses alone never fill the channel."""
SHORT_PROMPT = 128
"""A prompt with no more rows to compute may go ahead of heavy work, in an express step on the decode channel."""


class Pipeline:
    def __init__(self, epoch: int, settings: Settings, policy: BatchPolicy, kv_blocks: int = 0) -> None:
        self._epoch = epoch
        self._step_tokens, self._overlap = settings.step_tokens, settings.overlap
        self._policy = policy
        policy.bulk_sequences = 0
        self._kv_blocks = kv_blocks
        self._speculation = None if settings.speculate == "off" else Speculation(settings.speculate, policy.has_draft)
        self.sequences: dict[int, Sequence] = {}
        self.in_flight: list[deque[EdgeStep]] = [deque() for _ in CHANNELS]
        self._decoding: set[Sequence] = set()
        self._decode_queue: dict[Sequence, None] = {}
        self._draft_queue: dict[Sequence, None] = {}
        self._prefill_queue = PrefillQueue()
        self._express_queue: dict[Sequence, None] = {}
        self._express_rows = min(SHORT_PROMPT, settings.chunk_tokens or settings.step_tokens)
        self._express_was_last = False
        self._overtaken = 0
        """Decode stages that have run while a prefill stage was ready."""
        self._numbers = [0 for _ in CHANNELS]
        self._moves: list[Move] = []
        self.moved = 0
        """How many moves both sites are known to have made."""
        self._released: list[Sequence] = []
        self._voided: list[int] = []

    # Events.

    def plan(self, plan: Plan, now: float) -> None:
        self._moves += plan.moves
        if admission := plan.admission:
            self.sequences[plan.handle] = Sequence(plan.handle, admission, admission.cached)
            self._policy.bulk_sequences += admission.bulk
            if admission.known - admission.cached > 1:
                self._policy.note_arrival(admission.known - admission.cached, now)
        # A plan may cross with the news that its sequence has ended.
        if sequence := self.sequences.get(plan.handle):
            sequence.tokens += plan.tokens
            sequence.blocks.extend(plan.blocks)
            sequence.limit = plan.limit
            sequence.begin()
            self._place(sequence)

    def guide(self, handle: int, guide: Guide | str) -> list[Edit]:
        """A sequence's grammar has been compiled, or could not be."""
        if not (sequence := self.sequences.get(handle)):
            return []
        if isinstance(guide, str):
            self.clean(handle)
            return [Edit(handle, sequence.written, sequence.reported, [], "refused", problem=guide)]
        sequence.guide = guide
        sequence.begin()
        self._place(sequence)
        return []

    def clean(self, handle: int) -> None:
        if sequence := self.sequences.get(handle):
            sequence.ended = True
            self._place(sequence)
            self._find_voided()

    def arrive(self, channel: int) -> None:
        next(step for step in self.in_flight[channel] if not step.returned).returned = True

    def finish(self, channel: int, sampled: list[int], spoilt: Container[int] = ()) -> list[Edit]:
        """Ends the channel's oldest step, given a token for each draw, and which spans came back with NaN."""
        step, row, at = self.in_flight[channel].popleft(), 0, 0
        if moves := step.announcement.moves:
            self.moved = max(self.moved, moves[-1].number + 1)
        advanced: dict[Sequence, None] = {}
        for index, (sequence, span) in enumerate(zip(step.sequences, step.batch, strict=True)):
            sequence.in_flight -= 1
            if not span.is_branch:
                if step.live(index):
                    sequence.verify(span, sampled[row : row + span.sampled])
                    advanced[sequence] = None
                    if index in spoilt:
                        sequence.end = "broken"
            elif sequence in advanced:
                sequence.verify_branch(span.start, step.tokens[at], sampled[row])
            row, at = row + span.sampled, at + span.rows
        edits = []
        for sequence in advanced:
            if sequence.verdicts and self._speculation:
                self._speculation.learn(sequence)
            edits.append(sequence.report())
        for sequence in dict.fromkeys(step.sequences):
            if sequence in advanced or sequence.queue is None:
                self._place(sequence)
        self._find_voided()
        return edits

    def drafted(self, drafting: Drafting, guesses: list[Drafted]) -> None:
        assert self._speculation
        remaining = iter(guesses)
        for sequence, span in zip(*drafting, strict=True):
            sequence.drafted = span.start + span.rows
            if span.sampled:
                self._speculation.take(sequence, next(remaining))
            self._place(sequence)

    def take_released(self) -> list[Sequence]:
        """Sequences that have ended and have nothing in flight, so that no site will write their blocks again."""
        released, self._released = self._released, []
        return released

    def take_voided(self) -> list[int]:
        """The numbers of decode frames that the cloud may skip."""
        voided, self._voided = self._voided, []
        return voided

    def _find_voided(self) -> None:
        for step in self.in_flight[DECODE]:
            if not step.voided and not any(map(step.live, range(len(step.batch)))):
                step.voided = True
                self._voided += [step.announcement.number] * (not step.returned)

    def _place(self, sequence: Sequence) -> None:
        """Puts it in the queue for what it needs next, if anything."""
        if sequence.ended:
            return self._retire(sequence)
        if sequence.queue == PREFILL or sequence in self._express_queue or not sequence.ready:
            return None
        if sequence.queue is None and not sequence.announced_blocks and self._is_express(sequence):
            self._express_queue[sequence] = None
            return None
        # Channels can overtake each other, so a sequence changes over only with nothing in flight.
        if sequence not in self._decoding and (sequence.in_flight or sequence.computed + 1 < sequence.admission.known):
            if sequence.pending > 0:
                sequence.queue = PREFILL
                self._prefill_queue.add(sequence, PRIORITY_SECONDS * self._policy.prefill_rate)
            return None
        self._decoding.add(sequence)
        advice = "send"
        # Guessing starts once the first token is on its way to the reader.
        if self._speculation and sequence.drew and sequence.admission.speculates and not sequence.end:
            advice = self._speculation.advise(sequence, self._prices())
        sequence.queue = DECODE if advice == "send" and sequence.pending > 0 else None
        for queue, belongs in ((self._decode_queue, sequence.queue == DECODE), (self._draft_queue, advice == "draft")):
            queue.setdefault(sequence) if belongs else queue.pop(sequence, None)
        return None

    def _is_express(self, sequence: Sequence) -> bool:
        """Whether it is a short prompt that would otherwise wait for bulk work, a worse priority or a long prompt."""
        own = sequence.admission
        if own.bulk or not 0 < sequence.pending == len(sequence.tokens) - sequence.computed <= self._express_rows:
            return False
        return bool(self._policy.bulk_sequences) or any(
            other.admission.priority > own.priority
            or (other.admission.priority == own.priority and other.admission.known - other.written > SHORT_PROMPT)
            for other in self.sequences.values()
        )

    def _retire(self, sequence: Sequence) -> None:
        self._express_queue.pop(sequence, None)
        if sequence.queue == PREFILL:
            self._prefill_queue.remove(sequence)
        sequence.queue = None
        self._decoding.discard(sequence)
        self._decode_queue.pop(sequence, None)
        self._draft_queue.pop(sequence, None)
        if not sequence.in_flight:
            del self.sequences[sequence.handle]
            self._policy.bulk_sequences -= sequence.admission.bulk
            self._released.append(sequence)
            if self._speculation:
                self._speculation.forget(sequence)

    # The next stage.

    def gathering(self, now: float) -> float:
        """Seconds to wait before `next`, for more prompts to share the first step."""
        if not self._prefill_queue or self._express_queue or self._decoding or any(self.in_flight):
            return 0.0
        return self._policy.gathering(self._prefill_queue.pending, now)

    def next(self) -> EdgeStep | Drafting | None:
        """The stage that is most urgent.

        An express step goes first, but by turns with the decodes; so do its tail and those ahead of it.
        Decodes go before prefills, but for one round of them at most. Heads go before tails, to feed the link,
        unless a tail may show the head's guesses to be wrong. The draft model gets the time that is left.
        """
        decode_head, prefill_head = self._may_start(DECODE), self._may_start(PREFILL)
        if self._may_start_express() and not (self._express_was_last and decode_head):
            return self._start_express()
        decodes, prefills = self.in_flight
        decode_tail = bool(decodes and decodes[0].returned)
        if decode_tail and any(step.express for step in decodes):
            return decodes[0]
        decode = decode_head or decode_tail or bool(self._draft_queue)
        prefill = prefill_head or bool(prefills and prefills[0].returned)
        if decode and not (prefill and self._overtaken >= 2 * self._policy.chosen.decode_batches):
            self._overtaken += prefill
            if decode_tail and (not decode_head or any(sequence.live for sequence in self._decode_queue)):
                return decodes[0]
            return self._start_decode() if decode_head else self._start_drafting()
        if prefill:
            self._overtaken = 0
            return self._start_prefill() if prefill_head else prefills[0]
        return None

    def _may_start(self, channel: int) -> bool:
        if not self._overlap and any(self.in_flight):
            return False
        steps = self.in_flight[channel]
        if channel == PREFILL:
            return bool(self._prefill_queue) and len(steps) < self._policy.chosen.prefill_batches
        if all(sequence.live for sequence in self._decode_queue):
            return bool(self._decode_queue) and len(steps) < FOLLOWING_FRAMES
        leading = sum(step.leads and not step.voided for step in steps)
        return len(steps) < FRAMES_IN_FLIGHT and leading < self._decode_batches()

    def _may_start_express(self) -> bool:
        if not self._express_queue or (not self._overlap and any(self.in_flight)):
            return False
        return len(self.in_flight[DECODE]) < FRAMES_IN_FLIGHT

    @property
    def _prefilling(self) -> bool:
        return bool(self._prefill_queue or self.in_flight[PREFILL])

    def _decode_batches(self) -> int:
        return self._policy.decode_batches(len(self._decoding), self._prefilling)

    def _prices(self) -> Prices:
        return self._policy.prices(
            streams := len(self._decoding), len(self.sequences) - streams if self._prefilling else 0
        )

    def _start_drafting(self) -> Drafting:
        drafting, room = Drafting([], []), min(DRAFT_ROWS, self._step_tokens)
        for sequence in list(self._draft_queue):
            end = min(len(sequence.tokens), sequence.limit)
            start = min(sequence.drafted, end - 1)
            if rows := min(end - start, room):
                del self._draft_queue[sequence]
                drafting.sequences.append(sequence)
                drafting.batch.append(Chunk(start, rows, int(rows == end - start <= NEAR_TOKENS), sequence.blocks))
                room -= rows
        return drafting

    def _start_express(self) -> EdgeStep:
        step = self._open(DECODE)
        step.express = self._express_was_last = True
        for sequence in list(self._express_queue):
            if len(step.tokens) + sequence.pending > self._express_rows:
                break
            del self._express_queue[sequence]
            self._add(step, sequence, sequence.pending)
            self._decoding.add(sequence)
        return step

    def _start_decode(self) -> EdgeStep:
        step = self._open(DECODE)
        self._express_was_last = False
        share = self._policy.decode_rows(len(self._decoding), self._decode_batches())
        chosen = list(islice(self._decode_queue, share))
        step.leads = not all(sequence.live for sequence in chosen)
        # Each is sure of one row, and the first take what they can of the rest.
        for room, sequence in enumerate(chosen, self._step_tokens - len(chosen) + 1):
            del self._decode_queue[sequence]
            sequence.queue, pending = None, sequence.pending
            self._add(step, sequence, rows := 1 if pending == 1 else min(pending, room - len(step.tokens)))
            if sequence.guesses:
                self._add_branches(step, sequence, rows, room - len(step.tokens))
            if self._speculation or pending > rows:
                self._place(sequence)
        return step

    def _start_prefill(self) -> EdgeStep:
        queue, policy, streams = list(self._prefill_queue.sequences), self._policy, len(self._decoding)
        step = self._open(PREFILL)
        room = policy.chunk_tokens(queue[0].computed, self._prefill_queue.pending, streams)
        # Each bank has its own ranks, so a step with rows for all of them takes no longer than with one's share.
        banks = list(dict.fromkeys(sequence.blocks[0] % policy.banks for sequence in queue))
        rooms = dict(zip(banks, even(room, len(banks)), strict=True))
        for sequence in queue:
            if rows := min(sequence.pending, rooms[bank := sequence.blocks[0] % policy.banks]):
                self._add(step, sequence, rows)
                rooms[bank] -= rows
                self._prefill_queue.note_served(sequence)
            if not sequence.pending:
                sequence.queue = None
        load = Load.of(step.batch)
        step.announcement.slices = policy.cloud_slices(load, streams, lone=len(self.sequences) == 1)
        policy.choose_prefill_batches(load)
        return step

    def trial(self, rows: int) -> Announcement:
        """For rows that belong to no sequence. The caller takes the answer, so no prefill may be in flight."""
        return self._announce(PREFILL, [Extent(TRIAL, 0, rows, rows, [])])

    def _announce(self, channel: int, extents: list[Extent]) -> Announcement:
        announcement = Announcement(self._epoch, channel, self._numbers[channel], extents, serial=sum(self._numbers))
        self._numbers[channel] += 1
        return announcement

    def _open(self, channel: int) -> EdgeStep:
        step = EdgeStep(self._announce(channel, []))
        step.announcement.moves, self._moves = self._moves, []
        self.in_flight[channel].append(step)
        return step

    def _add(self, step: EdgeStep, sequence: Sequence, rows: int) -> None:
        start, end, blocks, admission = sequence.computed, sequence.computed + rows, sequence.blocks, sequence.admission
        sampled = rows
        if start + 1 < sequence.confirmed:
            sampled = max(0, min(rows, end + 1 - sequence.first_sampled))
        span = Chunk(start, rows, sampled, blocks)
        new_blocks = blocks[sequence.announced_blocks :].tolist() if sequence.announced_blocks < len(blocks) else []
        extent = Extent(sequence.handle, start, rows, sampled, new_blocks)
        self._enter(step, sequence, span, sequence.tokens[start:end], extent)
        if admission.traced and sequence.shows(span):
            step.traced.append(sequence.handle)
            step.announcement.timed = True
        sequence.computed, sequence.announced_blocks = end, len(blocks)
        sequence.live += 1

    def _add_branches(self, step: EdgeStep, sequence: Sequence, rows: int, room: int) -> None:
        admission = sequence.admission
        # These would need the branch's own tokens wherever the sequence's are used.
        if self._speculation and not (admission.grammar or admission.output_spec or admission.sampling.penalties):
            offers = self._speculation.alternatives(
                sequence, range(sequence.computed - rows, sequence.computed), self._prices()
            )
            for position, token in offers[: min(room, MAX_BRANCHES - step.branches)]:
                span = branch(sequence.blocks, position, self._kv_blocks + step.branches)
                self._enter(step, sequence, span, [token], Extent(sequence.handle, position, 1, 1, [], branch=True))
                step.branches += 1

    def _enter(self, step: EdgeStep, sequence: Sequence, span: Chunk, tokens: list[int], extent: Extent) -> None:
        step.sequences.append(sequence)
        step.generations.append(sequence.generation)
        step.batch.append(span)
        step.tokens += tokens
        step.announcement.extents.append(extent)
        sequence.in_flight += 1
