"""From a proposer's logits to its proposals."""

import torch

from midspan.kernels.backend import Backend
from midspan.kernels.sampling import BROKEN
from midspan.services.edge.core.proposer import Proposal
from midspan.services.edge.core.sequence import Sequence
from midspan.services.edge.core.step import sampling_params
from midspan.services.edge.sampling.penalties import constrain
from midspan.services.edge.spec_decode.model_proposer import confidence_of


def sample_proposals(
    backend: Backend, sequences: list[Sequence], logits: torch.Tensor, alternatives: bool
) -> list[Proposal | None]:
    """Each is sampled with the noise that the served model will use. Overwrites `logits` [sequences, vocabulary]."""
    if not sequences:
        return []
    for row, sequence in zip(logits, sequences, strict=True):
        constrain(row, sequence, len(sequence.tokens))
    params = [sampling_params(sequence, len(sequence.tokens)) for sequence in sequences]
    tokens = backend.sample(logits, params)
    probabilities = []
    for row, token, own in zip(logits, tokens, params, strict=True):
        scaled = row / own.temperature if own.temperature else row
        probabilities.append(float(scaled.softmax(0)[token].nan_to_num()))
        row[token] = -torch.inf
    seconds = backend.sample(logits, params) if alternatives else [BROKEN] * len(sequences)
    proposals: list[Proposal | None] = []
    for token, probability, second in zip(tokens, probabilities, seconds, strict=True):
        alternative = None if second == BROKEN else second
        proposals.append(None if token == BROKEN else Proposal(token, confidence_of(probability), alternative))
    return proposals
