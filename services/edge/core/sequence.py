"""A sequence as the edge has it: tokens that are sure, then guesses, and one counter of how many have been computed."""

from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from midspan.kernels.batch import Chunk
from midspan.kernels.sampling import BROKEN
from midspan.shared.protocol.messages import Admission, Edit, Ending, HeldTokens

SEAM_TOKENS = 2
"""Where a grammar forces text, this many tokens are held back from the reader, since they may yet be respelt."""


class Jump(NamedTuple):
    """What a drawn token leads to: the tokens from `first` on become `tokens`."""

    first: int
    tokens: list[int]
    seam: bool = False
    """The grammar forced text, so the next token may belong together with its end."""


class Guide(Protocol):
    """A grammar. Each method is told the tokens, so it follows rollbacks by itself."""

    @property
    def problem(self) -> str | None: ...

    def mask(self, tokens: list[int], end: int) -> bytes:
        """A bit for each token that may follow the first `end`."""

    def jump(self, tokens: list[int], end: int, drawn: list[int], settled: int, seam: bool) -> Jump:
        """`drawn` follows the first `end`. Adds what is forced, and may respell all but the first `settled`."""


class DraftToken(NamedTuple):
    position: int
    chance: float
    """That it is right, if all before it are."""
    kind: int
    """Guesses of a kind are right about as often."""
    alternative: int | None = None


@dataclass(eq=False, slots=True)
class Sequence:
    handle: int
    admission: Admission
    computed: int
    """Tokens that the head stage has seen. A step lets it catch up with `tokens`, and a rollback lowers it."""
    tokens: list[int] = field(default_factory=list)
    confirmed: int = 0
    """The tokens from here on are guesses, or follow from guesses."""
    settled: int = 0
    """These will never be respelt, so the scheduler may have them."""
    reported: int = 0
    predicted: int = 0
    """The tail stage has given the logits of the tokens before this position."""
    unread_rows: dict[int, Any] = field(default_factory=dict)
    """By position, what the sampler keeps of those logits until their token is reported."""
    written: int = 0
    """The tokens whose KV is right in every layer."""
    drafted: int = 0
    """The tokens whose KV the draft model has."""
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    limit: int = 0
    announced_blocks: int = 0
    in_flight: int = 0
    live: int = 0
    """Its steps in flight that no rollback has voided: those of this generation."""
    generation: int = 0
    queue: int | None = None
    """The channel for which it waits."""
    guide: Guide | None = None
    seam: bool = False
    guesses: deque[DraftToken] = field(default_factory=deque)
    verdicts: list[tuple[DraftToken, bool]] = field(default_factory=list)
    stumped: bool = False
    """Nothing more can be guessed until the guesses so far are decided."""
    forced: int = 0
    ready: bool = False
    drew: bool = False
    end: Ending | None = None
    ended: bool = False

    def __post_init__(self) -> None:
        admission = self.admission
        self.confirmed, self.written, self.seam = admission.known, self.computed, admission.held.after_forced
        self.predicted = self.reported = admission.known - len(admission.held.tokens)
        self.settled = self.reported + admission.held.final

    @property
    def pending(self) -> int:
        end = len(self.tokens)
        # This runs a few times for each token, and `min` would be most of its cost.
        if end > self.limit or end >= self.admission.max_length:
            end = min(end, self.limit, self.admission.max_length - 1)
        if self.end:  # Only readings are left, and the last token's row predicts none.
            end = min(end, self.confirmed - 1)
        return end - self.computed if self.ready else 0

    @property
    def jumps(self) -> bool:
        return self.admission.grammar is not None and self.admission.grammar.jumps

    @property
    def reads_late(self) -> bool:
        """A forced token has no logits until the row before it has run, so it is reported a step later."""
        return self.admission.output_spec is not None and self.jumps

    @property
    def first_sampled(self) -> int:
        """The first position whose logits are needed."""
        admission = self.admission
        if admission.unscored and self.computed + 1 < admission.prompt:
            return admission.prompt - admission.unscored
        return self.reported if self.reads_late else self.confirmed

    def shows(self, span: Chunk) -> bool:
        """Whether this step goes in its trace: those at 0, 1, 8, 64 and so on chunks or tokens from the start."""
        admission, end = self.admission, span.start + span.rows
        if end >= admission.prompt:
            return end == admission.prompt or _holds_mark(span.start + 1 - admission.prompt, span.rows)
        return span.start == admission.cached or _holds_mark((span.start - admission.cached) // span.rows, 1)

    def begin(self) -> None:
        """Makes it ready, if its tokens and its grammar have come."""
        admission = self.admission
        if self.ready or len(self.tokens) < admission.known or (admission.grammar and not self.guide):
            return
        self.ready = True
        # A grammar may force the answer's beginning. One token is always left to draw, so that a step ends it.
        if self.guide and self.jumps and admission.known == admission.prompt:
            jump = self.guide.jump(self.tokens, self.confirmed, [], self.settled, False)
            forced = [token for token in jump.tokens if token not in self.admission.stop_token_ids]
            self.tokens += forced[: self.admission.max_length - 1 - self.confirmed]
            self.forced, self.confirmed, self.seam = len(self.tokens) - self.confirmed, len(self.tokens), jump.seam
            self.settled = max(self.settled, self.confirmed - SEAM_TOKENS)
        if admission.held.final:
            self._notice_end()

    def verify(self, span: Chunk, drawn: list[int]) -> None:
        """Takes the draws of a live span in order, for as long as their rows stood on the right tokens."""
        generation, end = self.generation, span.start + span.rows
        self.written = end
        self.predicted = end + 1
        self.live -= 1
        for position, token in enumerate(drawn, end + 1 - len(drawn)):
            if token == BROKEN and position <= self.confirmed:
                self.end = "broken"
            elif position == self.confirmed and not self.end:
                self.confirm(token)
            if self.end == "broken" or self.generation != generation:
                break

    def verify_branch(self, position: int, token: int, drawn: int) -> None:
        """Counts if the guess there has just proved wrong, and this right. It left no KV, so its row comes again."""
        if self.computed == position and self.tokens[position:] == [token] and not self.end and drawn != BROKEN:
            self.confirm(drawn)

    def confirm(self, token: int) -> None:
        self.drew = True
        if self.guide or len(self.tokens) > self.confirmed:
            self._reconcile(token)
        else:
            self.tokens.append(token)
            self.confirmed += 1
        self.stumped &= bool(self.guesses)
        self._notice_end()
        if (settled := self.confirmed - (SEAM_TOKENS if self.jumps and not self.end else 0)) > self.settled:
            self.settled = settled

    def _notice_end(self) -> None:
        if self.tokens[self.confirmed - 1] in self.admission.stop_token_ids:
            self.end = "stop"
        elif self.confirmed >= self.admission.max_length:
            self.end = "length"

    def _reconcile(self, token: int) -> None:
        """Adds what a grammar then forces, and keeps the guesses that still hold."""
        admission, at = self.admission, self.confirmed
        if self.guesses:
            self.verdicts.append((self.guesses.popleft(), self.tokens[at] == token))
        first, new = at, [token]
        if self.guide and self.jumps and token not in admission.stop_token_ids:
            first, new, self.seam = self.guide.jump(self.tokens, at, new, self.settled, self.seam)
            new = new[: admission.max_length - first]
            new = new[: next((n for n, one in enumerate(new, 1) if one in admission.stop_token_ids), len(new))]
            self.forced += max(0, first + len(new) - at - 1)
        self.confirmed = first + len(new)
        same = first + shared_length(self.tokens[first : self.confirmed], new)
        if same < self.confirmed or (self.guesses and self.guesses[0].position != self.confirmed):
            self._roll_back(same, new[same - first :])
        elif not self.guesses and len(self.tokens) > self.confirmed:
            self._roll_back(same, [])

    def _roll_back(self, keep: int, tokens: list[int]) -> None:
        self.tokens[keep:] = tokens
        self.guesses.clear()
        self.drafted = min(self.drafted, keep)
        self.predicted = min(self.predicted, keep + 1)
        # The last sure token must be in a live step or still to come, since the next draw is from its row.
        if (sure := min(keep, self.confirmed - 1)) < self.computed:
            # The cloud may skip a voided step, so even what was right in one is computed again.
            self.computed = self.written = min(sure, self.written)
            self.generation, self.live = self.generation + 1, 0

    def guess(self, token: int, chance: float, kind: int, alternative: int | None = None) -> None:
        at, stops = len(self.tokens), self.admission.stop_token_ids
        if token == BROKEN or token in stops:
            self.stumped = True
            return
        new = [token]
        if self.guide and self.jumps:
            jump = self.guide.jump(self.tokens, at, new, max(self.settled, at - SEAM_TOKENS), False)
            # Rows that are already on their way cannot be respelt, and nothing follows the end.
            self.stumped = jump.first < at or jump.tokens[0] != token or jump.tokens[-1] in stops
            new = new if self.stumped else jump.tokens
        self.tokens += new
        self.guesses.append(DraftToken(at, chance, kind, alternative))

    def report(self) -> Edit:
        final, written, end = self.settled, min(self.written, self.settled), self.end
        if self.reads_late and end != "broken":
            final = max(self.reported, min(final, self.predicted))
            # After a fault it starts from `written`, and needs the logits of its first unreported token again.
            written = min(written, final - 1)
            if final < self.confirmed:
                end = None
        edit = Edit(self.handle, written, self.reported, self.tokens[self.reported : final], end)
        if self.guide and self.guide.problem:
            edit.end, edit.problem = "refused", self.guide.problem
        if self.jumps:
            edit.held = HeldTokens(self.tokens[final : self.confirmed], self.settled - final, self.seam)
        if self.forced or self.verdicts:
            edit.forced, edit.drafted = self.forced, len(self.verdicts)
            edit.accepted = sum(right for _, right in self.verdicts)
            self.forced, self.verdicts = 0, []
        self.reported = final
        self.ended = edit.end is not None
        return edit


def shared_length(one: list[int], other: list[int]) -> int:
    size = min(len(one), len(other))
    return size if one[:size] == other[:size] else next(at for at in range(size) if one[at] != other[at])


def _holds_mark(first: int, count: int) -> bool:
    mark = 1
    while mark < first:
        mark *= 8
    return mark < first + count
