"""From a step's logits to its tokens, and to whatever else its sequences asked to have read from them."""

from collections.abc import Iterator

import torch

from midspan.kernels.ops import Backend, Taps
from midspan.services.edge.core.sequence import Sequence
from midspan.services.edge.core.step import EdgeStep
from midspan.services.edge.sampling.penalties import constrain, penalise
from midspan.shared.protocol.messages import Candidate, Edit, Logprobs, OutputSpec
from midspan.shared.split.deployment import Deployment

BAND_ROWS = 16
"""Rows are read this many at a time, since each needs a copy the size of the vocabulary."""


class Sampler:
    def __init__(self, backend: Backend, deployment: Deployment) -> None:
        self._backend = backend
        self._config, settings = deployment.config, deployment.settings
        self._logits = self._empty(min(settings.step_tokens, settings.max_running), self._config.vocab_size)
        self._live: list[tuple[Sequence, range, range]] = []
        self._originals: dict[int, torch.Tensor] = {}
        """Rows as they were before their penalties, where they will be read."""

    def _empty(self, rows: int, width: int) -> torch.Tensor:
        return torch.empty(rows, width, dtype=torch.float32, device=self._backend.device)

    def buffers(self, step: EdgeStep) -> tuple[torch.Tensor, Taps | None]:
        """For the tail stage. One that scores a prompt needs more rows than are worth keeping."""
        rows = sum(span.sampled for span in step.batch)
        logits = self._logits if rows <= len(self._logits) else self._empty(rows, self._config.vocab_size)
        if any((output_spec := sequence.admission.output_spec) and output_spec.states for sequence in step.sequences):
            return logits, Taps(self._empty(rows, self._config.hidden_size))
        return logits, Taps() if step.traced else None

    def prepare(self, step: EdgeStep) -> None:
        """Computes the step's masks, while it is away."""
        if any(sequence.guide for sequence in step.sequences):
            for sequence, _, positions in _rows(step):
                for position in positions:
                    if sequence.guide and position >= sequence.confirmed:
                        sequence.guide.mask(sequence.tokens, position)

    def sample(self, step: EdgeStep, logits: torch.Tensor) -> list[int]:
        self._originals, self._live = {}, list(_rows(step))
        for sequence, rows, positions in self._live:
            admission = sequence.admission
            if admission.sampling.penalties or sequence.guide:
                for row, position in zip(rows, positions, strict=True):
                    if position >= sequence.confirmed:
                        if admission.output_spec:
                            self._originals[row] = logits[row].clone()
                        constrain(logits[row], sequence, position)
        return self._backend.sample(logits, step.draws())

    def read(self, step: EdgeStep, logits: torch.Tensor, taps: Taps | None, edits: list[Edit]) -> None:
        """Adds the readings to the step's edits."""
        if not any(sequence.admission.output_spec or sequence.admission.unscored for sequence in step.sequences):
            return
        for row, original in self._originals.items():
            logits[row] = original
        by_handle = {edit.handle: edit for edit in edits if edit.end not in ("broken", "refused")}
        for sequence, rows, positions in self._live:
            if not (edit := by_handle.get(sequence.handle)):
                continue
            admission = sequence.admission
            if scored := sequence.tokens[positions.start : min(positions.stop, admission.prompt)]:
                edit.prompt_logprobs = _read(logits[rows.start :], scored, admission.prompt_top)
            if output_spec := admission.output_spec:
                own = slice(rows.start + len(scored), rows.stop)
                states = taps.states[own] if output_spec.states and taps and taps.states is not None else None
                if sequence.reads_late:
                    _read_late(sequence, edit, output_spec, positions[len(scored) :], logits[own], states)
                elif edit.tokens:
                    edit.logprobs = _read_answer(sequence, edit.tokens, output_spec, logits[own], states)


def _rows(step: EdgeStep) -> Iterator[tuple[Sequence, range, range]]:
    """Each live sequence's rows of logits, and the positions of the tokens that they predict."""
    first = 0
    for index, (sequence, span) in enumerate(zip(step.sequences, step.batch, strict=True)):
        end = span.start + span.rows + 1
        if step.live(index) and not span.is_branch:
            yield sequence, range(first, first + span.sampled), range(end - span.sampled, end)
        first += span.sampled


def _read_answer(
    sequence: Sequence, tokens: list[int], output_spec: OutputSpec, logits: torch.Tensor, states: torch.Tensor | None
) -> list[Logprobs]:
    """Each token has a row of `logits`, and of `states`."""
    readings = _read(logits, tokens, output_spec.top)
    for row, reading in enumerate(readings):
        _read_vectors(reading, output_spec, logits[row], None if states is None else states[row])
        if output_spec.candidates:
            reading.candidates = _candidates(logits[row], sequence, output_spec.candidates)
    return readings


def _read_late(
    sequence: Sequence,
    edit: Edit,
    output_spec: OutputSpec,
    positions: range,
    logits: torch.Tensor,
    states: torch.Tensor | None,
) -> None:
    """Keeps each row until its token is reported, since a grammar may respell that token meanwhile."""
    kept = sequence.unread_rows
    for row, position in enumerate(positions):
        if edit.keep <= position < sequence.predicted:
            kept[position] = logits[row : row + 1].clone(), None if states is None else states[row : row + 1].clone()
    edit.logprobs = []
    for position, token in enumerate(edit.tokens, edit.keep):
        edit.logprobs += _read_answer(sequence, [token], output_spec, *kept.pop(position))


def _read(logits: torch.Tensor, tokens: list[int], top: int) -> list[Logprobs]:
    readings = []
    for first in range(0, len(tokens), BAND_ROWS):
        band = tokens[first : first + BAND_ROWS]
        logprobs = logits[first : first + len(band)].log_softmax(1).nan_to_num_()
        values, indices = (part.tolist() for part in logprobs.topk(min(top, logits.shape[1])))
        for own, *best in zip(logprobs[range(len(band)), band].tolist(), indices, values, strict=True):
            readings.append(Logprobs(own, list(zip(*best, strict=True))))
    return readings


def _read_vectors(reading: Logprobs, output_spec: OutputSpec, logits: torch.Tensor, state: torch.Tensor | None) -> None:
    def packed(numbers: torch.Tensor) -> bytes:
        return numbers.nan_to_num().cpu().numpy().tobytes()  # JSON has no infinity.

    if output_spec.logits:
        reading.logits = packed(logits[output_spec.selected] if output_spec.selected else logits)
    if output_spec.probs:
        reading.probs = packed(logits.softmax(0))
    if state is not None:
        reading.states = packed(state)


def _candidates(logits: torch.Tensor, beam: Sequence, count: int) -> list[Candidate]:
    """In a beam search the penalties act on logprobs, since scores are compared across rows."""
    logprobs = logits.log_softmax(0)
    penalise(scores := logprobs.clone(), beam.admission, beam.tokens[: beam.admission.known])
    best, tokens = scores.topk(min(count, len(scores)))
    tokens = tokens[best.isfinite()]
    return list(map(Candidate, tokens.tolist(), logprobs[tokens].tolist(), best.tolist()))
