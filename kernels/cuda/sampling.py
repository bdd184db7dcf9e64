"""The reference's draws, for many rows at once and on the card. Only the tokens come back."""

from collections.abc import Sequence

import torch

from midspan.kernels.cuda.staging import Staging
from midspan.kernels.draw import BROKEN, Draw
from midspan.kernels.reference import waits

BAND_ROWS = 32
"""Each row needs several float64 copies of its logits."""


def sample(logits: torch.Tensor, draws: Sequence[Draw], staging: Staging) -> torch.Tensor:
    peaks, tokens = logits.max(1)
    warm = [row for row, draw in enumerate(draws) if draw.temperature]
    for first in range(0, len(warm), BAND_ROWS):
        band = warm[first : first + BAND_ROWS]
        rows = staging.upload(torch.tensor(band))
        tokens[rows] = _race(logits[rows], peaks[rows, None], [draws[row] for row in band], staging)
    return tokens.masked_fill_(~peaks.isfinite(), BROKEN)


def _race(logits: torch.Tensor, peaks: torch.Tensor, draws: Sequence[Draw], staging: Staging) -> torch.Tensor:
    size = logits.shape[1]
    terms = [
        (one.temperature, one.top_p, one.min_p, one.top_k if 0 < one.top_k < size else size, *divmod(one.key, 2**32))
        for one in draws
    ]
    temperature, top_p, floor, top_k, high, low = staging.upload(torch.tensor(terms, dtype=torch.float64)).split(1, 1)
    weights: torch.Tensor = ((logits.double() - peaks) / temperature).exp()
    if any(draw.top_p < 1 or 0 < draw.top_k < size for draw in draws):
        # The logits are in the weights' order, and have half as many bits to sort by.
        ordered = weights.gather(1, logits.argsort(dim=1, descending=True))
        floor = floor.maximum(last_of_k := ordered.gather(1, top_k.long() - 1))
        mass = ordered.masked_fill(ordered < last_of_k, 0).cumsum(1)
        last_of_p = ordered.gather(1, (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp_(max=size - 1))
        floor = floor.maximum(last_of_p.masked_fill_(top_p >= 1, 0))
    weights.masked_fill_(weights < floor, 0)
    return (weights / waits(torch.arange(size, device=logits.device), low.long(), high.long())).argmax(1)
