"""The edge's units of work: a step through both sites, and a stage of the draft model."""

from dataclasses import dataclass, field
from typing import NamedTuple

from midspan.kernels.batch import Chunk
from midspan.kernels.sampling import GREEDY, SamplingParams, draw_key
from midspan.services.edge.core.sequence import Sequence
from midspan.shared.protocol.messages import Announcement


def draw_for(sequence: Sequence, position: int) -> SamplingParams:
    """A row that only scores the prompt is drawn from too, to see that it is finite."""
    how = sequence.admission.sampling
    if not how.temperature or position < sequence.admission.prompt:
        return GREEDY
    return SamplingParams(draw_key(how.seed, how.choice, position), how.temperature, how.top_p, how.top_k, how.min_p)


@dataclass(slots=True)
class EdgeStep:
    """Its lists have an entry for each span. A sequence's branches follow its own span."""

    announcement: Announcement
    sequences: list[Sequence] = field(default_factory=list)
    generations: list[int] = field(default_factory=list)
    batch: list[Chunk] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    leads: bool = False
    """One of its sequences waits for nothing earlier."""
    express: bool = False
    """It holds short prompts that go ahead of heavy work."""
    branches: int = 0
    voided: bool = False
    """Nothing in it counts any more, so no site need compute it."""
    returned: bool = False
    """The cloud has answered, so the tail stage is what is left."""
    traced: list[int] = field(default_factory=list)

    @property
    def channel(self) -> int:
        return self.announcement.channel

    def live(self, index: int) -> bool:
        sequence = self.sequences[index]
        return sequence.generation == self.generations[index] and not sequence.ended

    def draws(self) -> list[SamplingParams]:
        """One for each row of logits."""
        return [
            draw_for(sequence, span.start + span.rows - back)
            for sequence, span in zip(self.sequences, self.batch, strict=True)
            for back in range(span.sampled - 1, -1, -1)
        ]


class Drafting(NamedTuple):
    """A stage of the draft model. A span that is not sampled only catches up."""

    sequences: list[Sequence]
    batch: list[Chunk]
