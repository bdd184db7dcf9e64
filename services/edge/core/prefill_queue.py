"""The order in which prompts are prefilled: self-clocked fair queueing, with rows for time. No I/O and no tensors.

A prompt is due when it would be done if it started on arrival. So short prompts overtake long ones, equal ones keep
their order, and none waits for ever. Bulk prompts start only after each other, and so have one share between them.
"""

from bisect import insort

from midspan.services.edge.core.sequence import Sequence


class PrefillQueue:
    def __init__(self) -> None:
        self.sequences: list[Sequence] = []
        """The most urgent is first."""
        self._ends: dict[Sequence, int] = {}
        self._ranks: dict[Sequence, float] = {}
        self._clock = 0

    def __bool__(self) -> bool:
        return bool(self.sequences)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._ends

    @property
    def pending(self) -> int:
        return sum(sequence.pending for sequence in self.sequences)

    def add(self, sequence: Sequence, rows_per_priority: float) -> None:
        start = self._clock
        if sequence.admission.bulk:
            bulk_ends = [end for other, end in self._ends.items() if other.admission.bulk]
            start = max([start, *bulk_ends])
        self._ends[sequence] = start + sequence.pending
        self._ranks[sequence] = self._ends[sequence] + sequence.admission.priority * rows_per_priority
        insort(self.sequences, sequence, key=self._ranks.__getitem__)

    def remove(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)
        del self._ends[sequence]
        del self._ranks[sequence]

    def note_served(self, sequence: Sequence) -> None:
        self._clock = max(self._clock, self._ends[sequence] - sequence.pending)
        if not sequence.pending:
            self.remove(sequence)
