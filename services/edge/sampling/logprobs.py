"""What requests ask to have reported from the logits: logprobs, whole rows, hidden states and a beam's candidates."""

import torch

from midspan.services.edge.core.sequence import Sequence
from midspan.services.edge.sampling.penalties import limit_thinking, penalise
from midspan.shared.protocol.messages import Candidate, Edit, Logprobs, OutputSpec

BAND_ROWS = 16
"""Rows are normalised this many at a time, since each needs a copy the size of the vocabulary."""


def token_logprobs(logits: torch.Tensor, tokens: list[int], top: int) -> list[Logprobs]:
    """Each token has a row of `logits` [rows, vocabulary]."""
    results = []
    for first in range(0, len(tokens), BAND_ROWS):
        band = tokens[first : first + BAND_ROWS]
        logprobs = logits[first : first + len(band)].log_softmax(1).nan_to_num_()
        best = logprobs.topk(min(top, logits.shape[1]))
        chosen = logprobs[range(len(band)), band].tolist()
        for own, top_tokens, top_logprobs in zip(chosen, best.indices.tolist(), best.values.tolist(), strict=True):
            results.append(Logprobs(own, list(zip(top_tokens, top_logprobs, strict=True))))
    return results


def answer_logprobs(
    sequence: Sequence, tokens: list[int], spec: OutputSpec, logits: torch.Tensor, states: torch.Tensor | None
) -> list[Logprobs]:
    """Each token has a row of `logits`, and of `states`."""
    results = token_logprobs(logits, tokens, spec.top)
    for row, result in enumerate(results):
        if spec.logits:
            result.logits = _packed(logits[row][spec.selected] if spec.selected else logits[row])
        if spec.probs:
            result.probs = _packed(logits[row].softmax(0))
        if states is not None:
            result.states = _packed(states[row])
        if spec.candidates:
            result.candidates = _candidates(logits[row], sequence, spec.candidates)
    return results


def deferred_logprobs(
    sequence: Sequence,
    edit: Edit,
    spec: OutputSpec,
    positions: range,
    logits: torch.Tensor,
    states: torch.Tensor | None,
) -> list[Logprobs]:
    """Of the edit's tokens. Each row is kept until its token is reported, since a grammar may yet retokenize it."""
    kept = sequence.output.kept_rows
    for row, position in enumerate(positions):
        if edit.keep <= position < sequence.output.predicted:
            own_states = None if states is None else states[row : row + 1].clone()
            kept[position] = logits[row : row + 1].clone(), own_states
    results = []
    for position, token in enumerate(edit.tokens, edit.keep):
        results += answer_logprobs(sequence, [token], spec, *kept.pop(position))
    return results


def _packed(numbers: torch.Tensor) -> bytes:
    # JSON has no infinity.
    return numbers.nan_to_num().cpu().numpy().tobytes()


def _candidates(logits: torch.Tensor, beam: Sequence, count: int) -> list[Candidate]:
    """In a beam search the penalties act on logprobs, since scores are compared across rows."""
    logprobs = logits.log_softmax(0)
    scores = logprobs.clone()
    penalise(scores, beam.admission, beam.tokens[: beam.admission.known])
    limit_thinking(scores, beam, beam.tokens, beam.admission.known)
    best, tokens = scores.topk(min(count, len(scores)))
    tokens = tokens[best.isfinite()]
    return list(map(Candidate, tokens.tolist(), logprobs[tokens].tolist(), best.tolist()))
