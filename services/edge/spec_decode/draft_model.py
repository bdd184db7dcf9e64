"""A small model that guesses the next token. Its KV lies in the same blocks as the served model's."""

import torch
from torch.nn import functional

from midspan.kernels.batch import BLOCK_TOKENS, Chunk
from midspan.kernels.ops import Backend, Program
from midspan.kernels.sampling import BROKEN
from midspan.services.edge.core.sequence import Sequence
from midspan.services.edge.core.speculation import Drafted
from midspan.services.edge.core.step import draw_for
from midspan.services.edge.sampling.penalties import constrain
from midspan.shared.protocol.messages import Plan


class DraftModel:
    def __init__(self, backend: Backend, stage: Program, vocabulary: int, own_vocabulary: int | None = None) -> None:
        """The sizes of the served model's token table and of its own, which may be padded differently."""
        self._backend = backend
        self._stage = stage
        self._vocabulary = vocabulary
        self._own_vocabulary = own_vocabulary or vocabulary
        self._filled: set[int] = set()
        """Blocks whose draft KV is whole, so that a prefix hit need not compute it again."""

    def plan(self, plan: Plan, sequence: Sequence | None) -> None:
        reused = plan.admission.cached // BLOCK_TOKENS if plan.admission else 0
        self._filled.difference_update(plan.blocks[reused:], (m.target for m in plan.moves if m.way != "spill"))
        if sequence and plan.admission:
            filled = next((at for at in range(reused) if plan.blocks[at] not in self._filled), reused)
            sequence.drafted = filled * BLOCK_TOKENS

    def release(self, sequence: Sequence) -> None:
        self._filled.update(
            sequence.blocks[: min(sequence.drafted, sequence.written, sequence.settled) // BLOCK_TOKENS]
        )

    def run(self, sequences: list[Sequence], batch: list[Chunk]) -> list[Drafted]:
        """A guess for each span that is sampled."""
        tokens = [
            token
            for one, span in zip(sequences, batch, strict=True)
            for token in one.tokens[span.start : span.start + span.rows]
        ]
        if self._own_vocabulary < self._vocabulary:
            # Any token may stand in for one that it lacks, since every guess is checked.
            tokens = [token if token < self._own_vocabulary else 0 for token in tokens]
        guessing = [sequence for sequence, span in zip(sequences, batch, strict=True) if span.sampled]
        logits = torch.empty(len(guessing), self._own_vocabulary, dtype=torch.float32, device=self._backend.device)
        self._stage.run(batch, tokens, logits)
        if self._own_vocabulary != self._vocabulary:
            # Cut or padded to the served model's width, which its masks, biases and noise have.
            logits = functional.pad(logits, (0, self._vocabulary - self._own_vocabulary), value=-torch.inf)
        return choose(self._backend, guessing, logits)


def choose(
    backend: Backend, sequences: list[Sequence], logits: torch.Tensor, alternatives: bool = True
) -> list[Drafted]:
    """Each is drawn with the noise that the served model will use."""
    if not sequences:
        return []
    for row, sequence in zip(logits, sequences, strict=True):
        constrain(row, sequence, len(sequence.tokens))
    draws = [draw_for(sequence, len(sequence.tokens)) for sequence in sequences]
    firsts, probabilities = backend.sample(logits, draws), []
    for row, token, draw in zip(logits, firsts, draws, strict=True):
        scaled = row / draw.temperature if draw.temperature else row
        probabilities.append(0.0 if token == BROKEN else float(scaled.softmax(0)[token].nan_to_num()))
        row[token] = -torch.inf
    seconds = backend.sample(logits, draws) if alternatives else [BROKEN] * len(draws)
    return [
        Drafted(first, probability, None if second == BROKEN else second)
        for first, probability, second in zip(firsts, probabilities, seconds, strict=True)
    ]
