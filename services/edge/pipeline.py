"""Which stage the edge runs next, and on which rows. A state machine with no I/O and no tensors."""

from array import array
from bisect import insort
from collections import deque
from dataclasses import dataclass, field

from midspan.kernels.batch import Span
from midspan.kernels.draw import BROKEN, GREEDY, Draw, draw_key
from midspan.services.edge.pace import Pace
from midspan.shared.costs import Load
from midspan.shared.messages import CHANNELS, DECODE, PREFILL, Admission, Announcement, Edit, Extent, Move, Plan
from midspan.shared.settings import Settings


@dataclass(eq=False, slots=True)
class Sequence:
    handle: int
    admission: Admission
    computed: int
    """Tokens that the head stage has seen. A step lets it catch up with `tokens`."""
    tokens: list[int] = field(default_factory=list)
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    limit: int = 0
    announced_blocks: int = 0
    in_flight: int = 0
    queue: int | None = None
    """The channel for which it waits."""
    ended: bool = False

    @property
    def pending(self) -> int:
        return min(len(self.tokens), self.limit) - self.computed if len(self.tokens) >= self.admission.known else 0

    def shows(self, span: Span) -> bool:
        """Whether this step goes in its trace: those at 0, 1, 8, 64 and so on chunks or tokens from the start."""
        admission, end = self.admission, span.start + span.rows
        if end >= admission.prompt:
            return end == admission.prompt or _holds_mark(span.start + 1 - admission.prompt, span.rows)
        return span.start == admission.cached or _holds_mark((span.start - admission.cached) // span.rows, 1)


def _holds_mark(first: int, count: int) -> bool:
    mark = 1
    while mark < first:
        mark *= 8
    return mark < first + count


@dataclass(slots=True)
class Step:
    announcement: Announcement
    sequences: list[Sequence] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    batch: list[Span] = field(default_factory=list)
    returned: bool = False
    """The cloud has answered, so the tail stage is what is left."""
    traced: list[int] = field(default_factory=list)

    @property
    def channel(self) -> int:
        return self.announcement.channel

    def draws(self) -> list[Draw]:
        """One for each row of logits. A row that only scores the prompt is drawn from to see that it is finite."""
        draws = []
        for sequence, span in zip(self.sequences, self.batch, strict=True):
            how, end = sequence.admission.sampling, span.start + span.rows
            for position in range(end + 1 - span.sampled, end + 1):
                if how.temperature and position >= sequence.admission.known:
                    key = draw_key(how.seed, how.choice, position)
                    draws.append(Draw(key, how.temperature, how.top_p, how.top_k, how.min_p))
                else:
                    draws.append(GREEDY)
        return draws


class Pipeline:
    def __init__(self, epoch: int, settings: Settings, pace: Pace) -> None:
        self._epoch = epoch
        self._step_tokens, self._overlap = settings.step_tokens, settings.overlap
        self._pace = pace
        self.sequences: dict[int, Sequence] = {}
        self.in_flight: list[deque[Step]] = [deque() for _ in CHANNELS]
        self._decoding: set[Sequence] = set()
        self._decode_queue: deque[Sequence] = deque()
        self._prefill_queue: list[Sequence] = []
        self._overtaken = 0
        """Decode stages that have run while a prefill stage was ready."""
        self._numbers = [0 for _ in CHANNELS]
        self._moves: list[Move] = []
        self._released: list[int] = []

    # Events.

    def plan(self, plan: Plan, now: float) -> None:
        self._moves += plan.moves
        if admission := plan.admission:
            self.sequences[plan.handle] = Sequence(plan.handle, admission, admission.cached)
            if admission.known - admission.cached > 1:
                self._pace.note_arrival(admission.known - admission.cached, now)
        # A plan may cross with the news that its sequence has ended.
        if sequence := self.sequences.get(plan.handle):
            sequence.tokens += plan.tokens
            sequence.blocks.extend(plan.blocks)
            sequence.limit = plan.limit
            self._place(sequence)

    def clean(self, handle: int) -> None:
        if sequence := self.sequences.get(handle):
            if sequence.queue is not None:
                (self._decode_queue if sequence.queue == DECODE else self._prefill_queue).remove(sequence)
            sequence.ended, sequence.queue = True, None
            self._place(sequence)

    def arrive(self, channel: int) -> None:
        next(step for step in self.in_flight[channel] if not step.returned).returned = True

    def finish(self, channel: int, sampled: list[int]) -> list[Edit]:
        """Ends the channel's oldest step, given a token for each of its draws."""
        step, row, edits = self.in_flight[channel].popleft(), 0, []
        for sequence, span in zip(step.sequences, step.batch, strict=True):
            sequence.in_flight -= 1
            if not sequence.ended:
                edits.append(self._append(sequence, span.start + span.rows, sampled[row : row + span.sampled]))
            row += span.sampled
            self._place(sequence)
        return edits

    def take_released(self) -> list[int]:
        """Sequences that have ended and have nothing in flight, so that no site will write their blocks again."""
        released, self._released = self._released, []
        return released

    def _place(self, sequence: Sequence) -> None:
        if sequence.ended:
            self._decoding.discard(sequence)
            if not sequence.in_flight:
                del self.sequences[sequence.handle]
                self._released.append(sequence.handle)
        elif sequence.queue is None and sequence.pending > 0:
            # Channels can overtake each other, so a sequence changes over only with nothing in flight.
            if sequence.in_flight or sequence.computed + 1 < sequence.admission.known:
                sequence.queue = PREFILL
                insort(self._prefill_queue, sequence, key=lambda waiting: waiting.admission.rank)
            else:
                sequence.queue = DECODE
                self._decode_queue.append(sequence)
                self._decoding.add(sequence)

    def _append(self, sequence: Sequence, written: int, drawn: list[int]) -> Edit:
        edit = Edit(sequence.handle, written, max(len(sequence.tokens), sequence.admission.known), [])
        if BROKEN in drawn:
            edit.end = "broken"
        elif written >= sequence.admission.known:
            edit.tokens.append(token := drawn[-1])
            sequence.tokens.append(token)
            if token in sequence.admission.stop_token_ids:
                edit.end = "stop"
            elif len(sequence.tokens) >= sequence.admission.max_length:
                edit.end = "length"
        sequence.ended = edit.end is not None
        return edit

    # The next stage.

    def next(self) -> Step | None:
        """The step whose head or tail is most urgent.

        Decodes go before prefills, but for one round of them at most. Heads go before tails, to feed the link.
        """
        decode_head, prefill_head = self._may_start(DECODE), self._may_start(PREFILL)
        decodes, prefills = self.in_flight
        decode = decode_head or bool(decodes and decodes[0].returned)
        prefill = prefill_head or bool(prefills and prefills[0].returned)
        if decode and not (prefill and self._overtaken >= 2 * self._pace.chosen.decode_batches):
            self._overtaken += prefill
            return self._start_decode() if decode_head else decodes[0]
        if prefill:
            self._overtaken = 0
            return self._start_prefill() if prefill_head else prefills[0]
        return None

    def _may_start(self, channel: int) -> bool:
        if not self._overlap and any(self.in_flight):
            return False
        if channel == PREFILL:
            return bool(self._prefill_queue) and len(self.in_flight[PREFILL]) < self._pace.chosen.prefill_batches
        return bool(self._decode_queue) and len(self.in_flight[DECODE]) < self._decode_batches()

    def _decode_batches(self) -> int:
        return self._pace.decode_batches(len(self._decoding), bool(self._prefill_queue or self.in_flight[PREFILL]))

    def _start_decode(self) -> Step:
        share = min(-(-len(self._decoding) // self._decode_batches()), self._step_tokens, len(self._decode_queue))
        step = self._open(DECODE)
        for _ in range(share):
            self._add(step, sequence := self._decode_queue.popleft(), 1)
            sequence.queue = None
        return step

    def _start_prefill(self) -> Step:
        queue, pace, streams = self._prefill_queue, self._pace, len(self._decoding)
        step, pending = self._open(PREFILL), sum(sequence.pending for sequence in queue)
        room = pace.chunk_tokens(queue[0].computed, pending, streams)
        while queue and room:
            self._add(step, sequence := queue[0], rows := min(sequence.pending, room))
            room -= rows
            if not sequence.pending:
                queue.pop(0).queue = None
        load = Load.of(step.batch)
        step.announcement.slices = pace.cloud_slices(load, streams, lone=len(self.sequences) == 1)
        pace.choose_prefill_batches(load)
        return step

    def _open(self, channel: int) -> Step:
        step = Step(Announcement(self._epoch, channel, self._numbers[channel], [], moves=self._moves))
        self._numbers[channel] += 1
        self._moves = []
        self.in_flight[channel].append(step)
        return step

    def _add(self, step: Step, sequence: Sequence, rows: int) -> None:
        start, end, blocks = sequence.computed, sequence.computed + rows, sequence.blocks
        admission = sequence.admission
        sampled = max(0, min(rows, end + 1 + admission.unscored - admission.known))
        step.sequences.append(sequence)
        step.tokens += sequence.tokens[start:end]
        step.batch.append(span := Span(start, rows, sampled, blocks))
        if admission.traced and sequence.shows(span):
            step.traced.append(sequence.handle)
            step.announcement.timed = True
        new_blocks = blocks[sequence.announced_blocks :].tolist() if sequence.announced_blocks < len(blocks) else []
        step.announcement.extents.append(Extent(sequence.handle, start, rows, sampled, new_blocks))
        sequence.computed, sequence.announced_blocks = end, len(blocks)
        sequence.in_flight += 1
