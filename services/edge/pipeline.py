"""Which stage the edge runs next, and on which rows. A state machine with no I/O and no tensors."""

from array import array
from collections import deque
from dataclasses import dataclass, field

from midspan.kernels.batch import Span
from midspan.kernels.draw import BROKEN, Draw, draw_key
from midspan.shared.messages import CHANNELS, DECODE, FRAMES_IN_FLIGHT, PREFILL, Admission, Edit, Extent, Plan
from midspan.shared.telemetry import Headers

# A second decode step in flight would split the batch, and both halves would read all the weights.
MOST_IN_FLIGHT = {DECODE: 1, PREFILL: FRAMES_IN_FLIGHT}


@dataclass(slots=True)
class Sequence:
    handle: int
    admission: Admission
    trace: Headers | None
    tokens: list[int] = field(default_factory=list)
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    limit: int = 0
    computed: int = 0
    """Tokens that the head stage has seen. A step lets it catch up with `tokens`."""
    announced_blocks: int = 0
    in_flight: int = 0
    ended: bool = False

    @property
    def pending(self) -> int:
        return 0 if self.ended else min(len(self.tokens), self.limit) - self.computed

    @property
    def channel(self) -> int:
        # Channels can overtake each other, so a sequence changes over only with nothing in flight.
        return DECODE if not self.in_flight and self.computed + 1 >= self.admission.known else PREFILL


@dataclass(slots=True)
class Step:
    channel: int
    sequences: list[Sequence] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    batch: list[Span] = field(default_factory=list)
    extents: list[Extent] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)


class Pipeline:
    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._sequences: dict[int, Sequence] = {}
        self._in_flight: list[deque[Step]] = [deque() for _ in CHANNELS]
        self._last_channel = PREFILL
        self._released: list[int] = []

    def plan(self, plan: Plan, trace: Headers | None = None) -> None:
        if plan.admission:
            self._sequences[plan.handle] = Sequence(plan.handle, plan.admission, trace)
        # A plan may cross with the news that its sequence has ended.
        if sequence := self._sequences.get(plan.handle):
            sequence.tokens += plan.tokens
            sequence.blocks.extend(plan.blocks)
            sequence.limit = plan.limit

    def clean(self, handle: int) -> None:
        if sequence := self._sequences.get(handle):
            sequence.ended = True
            self._release_if_idle(sequence)

    def take_released(self) -> list[int]:
        """Sequences that have ended and have nothing in flight, so that no site will write their blocks again."""
        released, self._released = self._released, []
        return released

    def start(self) -> Step | None:
        """The next head stage. The channels take turns, so that neither starves the other."""
        for channel in (DECODE, PREFILL) if self._last_channel == PREFILL else (PREFILL, DECODE):
            if len(self._in_flight[channel]) < MOST_IN_FLIGHT[channel] and (step := self._gather(channel)):
                self._in_flight[channel].append(step)
                self._last_channel = channel
                return step
        return None

    def oldest(self, channel: int) -> Step:
        return self._in_flight[channel][0]

    def finish(self, channel: int, sampled: list[int]) -> list[Edit]:
        """Ends the channel's oldest step, given a token for each of its draws."""
        step, tokens, edits = self._in_flight[channel].popleft(), iter(sampled), []
        for sequence, span in zip(step.sequences, step.batch, strict=True):
            sequence.in_flight -= 1
            token = next(tokens) if span.sampled else None
            if not sequence.ended:
                edits.append(self._append(sequence, token))
            self._release_if_idle(sequence)
        return edits

    def _gather(self, channel: int) -> Step | None:
        step = Step(channel)
        for sequence in self._sequences.values():
            rows = min(sequence.pending, self._step_tokens - len(step.tokens))
            if rows <= 0 or sequence.channel != channel:
                continue
            start, end = sequence.computed, sequence.computed + rows
            sampled = int(end >= sequence.admission.known)
            step.sequences.append(sequence)
            step.tokens += sequence.tokens[start:end]
            step.batch.append(Span(start, rows, sampled, sequence.blocks))
            new_blocks = sequence.blocks[sequence.announced_blocks :].tolist()
            step.extents.append(Extent(sequence.handle, start, rows, sampled, new_blocks))
            if sampled:
                how = sequence.admission.sampling
                step.draws.append(Draw(draw_key(how.seed, 0, end), how.temperature, how.top_p, how.top_k))
            sequence.computed, sequence.announced_blocks = end, len(sequence.blocks)
            sequence.in_flight += 1
        return step if step.sequences else None

    def _append(self, sequence: Sequence, token: int | None) -> Edit:
        edit = Edit(sequence.handle, max(len(sequence.tokens), sequence.admission.known), [])
        if token == BROKEN:
            edit.end = "broken"
        elif token is not None:
            edit.tokens.append(token)
            sequence.tokens.append(token)
            if token in sequence.admission.stop_token_ids:
                edit.end = "stop"
            elif len(sequence.tokens) >= sequence.admission.max_length:
                edit.end = "length"
        sequence.ended = edit.end is not None
        return edit

    def _release_if_idle(self, sequence: Sequence) -> None:
        if sequence.ended and not sequence.in_flight:
            del self._sequences[sequence.handle]
            self._released.append(sequence.handle)
