"""Guesses from the model's own multi-token-prediction layer.

Its row for a token takes the state from which that token was drawn, and has that state's place in the KV cache.
The tail stage gives the states of sure tokens, and the layer itself those of its guesses.
"""

import torch

from midspan.kernels.batch import Chunk
from midspan.kernels.ops import Backend, Program, Taps
from midspan.services.edge.core.sequence import Sequence
from midspan.services.edge.core.speculation import Drafted
from midspan.services.edge.core.step import EdgeStep
from midspan.services.edge.spec_decode.draft_model import choose
from midspan.shared.models.config import ModelConfig
from midspan.shared.protocol.messages import Plan


class MtpProposer:
    def __init__(self, backend: Backend, stages: list[Program], config: ModelConfig) -> None:
        self._backend, self._config = backend, config
        self._layer, self._from_tokens, self._from_states = stages
        self._states: dict[Sequence, dict[int, torch.Tensor]] = {}
        """By position, from the last that the tail stage has given."""

    def plan(self, plan: Plan, sequence: Sequence | None) -> None:
        if sequence and plan.admission:
            sequence.drafted = plan.admission.cached

    def release(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)

    def expect(self, step: EdgeStep) -> list[int]:
        """Before its tokens are verified. Returns the spans that count, for `absorb`."""
        live = [index for index, span in enumerate(step.batch) if step.live(index) and not span.is_branch]
        for sequence, span in ((step.sequences[index], step.batch[index]) for index in live):
            sequence.drafted = max(sequence.drafted, span.start + span.rows)
        return live

    def absorb(self, step: EdgeStep, live: list[int], states: torch.Tensor) -> None:
        """Writes the KV of the rows that proved right. That is all the layer does for rows that are not sampled."""
        by_span, batch, tokens, kept = states.split([span.rows for span in step.batch]), [], [], []
        for sequence, span, own in ((step.sequences[index], step.batch[index], by_span[index]) for index in live):
            if (rows := min(sequence.written, len(sequence.tokens) - 1) - span.start) > 0:
                end, known = span.start + rows, self._states.get(sequence, {})
                self._states[sequence] = {at: known[at] for at in known if at >= end} | {end - 1: own[rows - 1].clone()}
                batch.append(Chunk(span.start, rows, 0, span.blocks))
                tokens += sequence.tokens[span.start + 1 : end + 1]
                kept.append(own[:rows])
        if batch:
            self._layer.run(batch, self._inputs(tokens, torch.cat(kept)), self._empty(0, self._config.vocab_size))

    def run(self, sequences: list[Sequence], batch: list[Chunk]) -> list[Drafted]:
        """A guess for each sampled span. Where a grammar has forced tokens, the last state stands for theirs."""
        tokens, states, blank = [], [], self._empty(1, self._config.hidden_size)[0].zero_()
        for sequence, span in zip(sequences, batch, strict=True):
            known = self._states.setdefault(sequence, {})
            tokens += sequence.tokens[span.start : span.start + span.rows]
            states += [known.get(max((at for at in known if at < span.start), default=-1), blank)] * span.rows
        guessing = [(sequence, span) for sequence, span in zip(sequences, batch, strict=True) if span.sampled]
        logits, own = (self._empty(len(guessing), width) for width in (self._config.vocab_size, len(blank)))
        batch = [Chunk(max(0, span.start - 1), span.rows, span.sampled, span.blocks) for span in batch]
        self._layer.run(batch, self._inputs(tokens, torch.stack(states)), logits, taps=Taps(own))
        for (sequence, span), state in zip(guessing, own, strict=True):
            self._states[sequence][span.start + span.rows - 1] = state
        # A second choice that proved right would leave a token with no state.
        return choose(self._backend, [sequence for sequence, _ in guessing], logits, alternatives=False)

    def _inputs(self, tokens: list[int], states: torch.Tensor) -> torch.Tensor:
        halves, dtype = self._empty(2 * len(tokens), self._config.hidden_size).chunk(2), self._backend.dtype
        self._from_tokens.run((), tokens, halves[0])
        self._from_states.run((), states.to(dtype), halves[1])
        return (halves[0] + halves[1]).to(dtype)

    def _empty(self, rows: int, width: int) -> torch.Tensor:
        return torch.empty(rows, width, dtype=torch.float32, device=self._backend.device)
