"""Bias, penalties, `min_tokens`, a grammar's mask and the thinking budget.

They follow from the tokens, so nothing needs rolling back.
"""

import math

import numpy
import torch

from midspan.services.edge.core.sequence import Sequence
from midspan.shared.protocol.messages import Admission


def is_constrained(sequence: Sequence) -> bool:
    return bool(sequence.admission.sampling.penalties or sequence.guide or sequence.thinking)


def constrain(row: torch.Tensor, sequence: Sequence, tokens: list[int], position: int) -> None:
    """Changes the scores of the token that follows the first `position` of `tokens`, in place."""
    if sequence.admission.sampling.penalties:
        penalise(row, sequence.admission, tokens[:position])
    if sequence.guide:
        bits = numpy.frombuffer(sequence.guide.mask(tokens, position), numpy.uint8)
        allowed = numpy.unpackbits(bits, count=len(row), bitorder="little")
        barred = torch.from_numpy(allowed == 0).to(row.device)
        # Where the grammar is complete, its end outranks `min_tokens`.
        row.clamp_(min=-1e30).masked_fill_(barred, -math.inf)
    limit_thinking(row, sequence, tokens, position)


def limit_thinking(row: torch.Tensor, sequence: Sequence, tokens: list[int], position: int) -> None:
    """Leaves only the token that closes the reasoning, once that has spent its budget."""
    if not sequence.thinking:
        return
    forced, barred = sequence.thinking.rule(tokens, position, sequence.output.settled)
    if barred is not None:
        row[barred] = -math.inf
    # A grammar bars the closing within a character, so the model first finishes that.
    if forced is not None and row[forced] != -math.inf:
        row[:forced] = -math.inf
        row[forced + 1 :] = -math.inf


def penalise(row: torch.Tensor, admission: Admission, tokens: list[int]) -> None:
    """Changes the scores of the token that follows `tokens`, in place."""
    penalties = admission.sampling.penalties
    if not penalties:
        return
    device = row.device
    answer = tokens[admission.prompt :]
    if penalties.bias:
        row[list(penalties.bias)] += torch.tensor(list(penalties.bias.values()), device=device)
    if penalties.repetition != 1:
        # A token that is named twice gets the same value twice.
        seen = torch.from_numpy(numpy.fromiter(tokens, numpy.int64, len(tokens))).to(device)
        scores = row[seen]
        row[seen] = torch.where(scores < 0, scores * penalties.repetition, scores / penalties.repetition)
    if answer and (penalties.presence or penalties.frequency):
        used, counts = numpy.unique(answer, return_counts=True)
        penalty = torch.from_numpy(counts).to(device) * penalties.frequency + penalties.presence
        row[torch.from_numpy(used).to(device)] -= penalty
    if len(answer) < penalties.min_tokens:
        row[admission.stop_token_ids] = -math.inf
