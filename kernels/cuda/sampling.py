"""The reference's sampling, for many rows at once and on the card. Only the tokens come back."""
# mypy: allow-untyped-decorators

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from midspan.kernels.cuda.host_memory import upload
from midspan.kernels.sampling import BROKEN, SamplingParams

BAND_ROWS = 32
"""Are sorted at once. Each needs several float64 copies of its logits."""
RACE_TOKENS = 1024


def sample(logits: torch.Tensor, batch: Sequence[SamplingParams]) -> torch.Tensor:
    rows, size = logits.shape
    peaks = logits.amax(1)
    terms = cutoffs = None
    if any(params.temperature for params in batch):
        table = [(params.temperature, params.min_p, *divmod(params.key, 2**32)) for params in batch]
        terms = upload(torch.tensor(table, dtype=torch.float64), logits.device)
        cutoffs = torch.full_like(peaks, -torch.inf)
        cut = [
            row
            for row, params in enumerate(batch)
            if params.temperature and (params.top_p < 1 or 0 < params.top_k < size)
        ]
        for first in range(0, len(cut), BAND_ROWS):
            band = cut[first : first + BAND_ROWS]
            numbers = upload(torch.tensor(band), logits.device)
            cutoffs[numbers] = _cutoffs(logits[numbers], [batch[row] for row in band])

    races = triton.cdiv(size, RACE_TOKENS)
    scores = logits.new_empty(rows, races, dtype=torch.float64)
    winners = logits.new_empty(rows, races, dtype=torch.int32)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    _race[rows, races](logits, peaks, terms, cutoffs, scores, winners, size, RACE_TOKENS)
    _pick_winner[(rows,)](scores, winners, peaks, tokens, races, BROKEN, triton.next_power_of_2(races))
    return tokens


def _cutoffs(logits: torch.Tensor, batch: Sequence[SamplingParams]) -> torch.Tensor:
    """For each row, the least logit that top-k and top-p keep."""
    size = logits.shape[1]
    table = [(params.temperature, params.top_p, params.top_k if 0 < params.top_k < size else size) for params in batch]
    temperature, top_p, top_k = upload(torch.tensor(table, dtype=torch.float64), logits.device).split(1, 1)
    ordered = logits.sort(1, descending=True).values
    last_of_k = ordered.gather(1, top_k.long() - 1)
    weights = ordered.double().sub_(ordered[:, :1]).div_(temperature).exp_()
    mass = weights.masked_fill_(ordered < last_of_k, 0).cumsum(1)
    last_of_p = ordered.gather(1, torch.searchsorted(mass, top_p * mass[:, -1:]).clamp_(max=size - 1))
    return torch.where(top_p < 1, last_of_p, last_of_k)[:, 0]


@triton.jit
def _race(
    logits: tl.tensor, peaks: tl.tensor, terms: tl.tensor, cutoffs: tl.tensor, scores: tl.tensor, winners: tl.tensor,
    size: tl.tensor, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """The winner among some of a row's tokens. A score is the logit if greedy, and else the weight over the wait."""
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    own = tl.load(logits + row * size + tokens, tokens < size, -float("inf"))
    score = own.to(tl.float64)
    if terms is not None:
        temperature = tl.load(terms + 4 * row)
        min_p = tl.load(terms + 4 * row + 1)
        if temperature > 0:
            high = tl.load(terms + 4 * row + 2).to(tl.uint32)
            low = tl.load(terms + 4 * row + 3).to(tl.uint32)
            noise = _scramble(_scramble(tokens.to(tl.uint32) + low) ^ high)
            waits = -tl.log(1 - (noise.to(tl.float64) + 0.5) * 2.0**-32)
            weights = tl.exp((score - tl.load(peaks + row).to(tl.float64)) / temperature)
            score = tl.where((own >= tl.load(cutoffs + row)) & (weights >= min_p), weights / waits, 0.0)
    best = tl.max(score, 0)
    place = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + place, best)
    tl.store(winners + place, tl.min(tl.where(score == best, tokens, size), 0))


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _pick_winner(
    scores: tl.tensor, winners: tl.tensor, peaks: tl.tensor, tokens: tl.tensor, races: tl.tensor,
    BROKEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    numbers = tl.arange(0, BLOCK)
    own = tl.load(scores + row * races + numbers, numbers < races, -float("inf"))
    first = tl.min(tl.where(own == tl.max(own, 0), numbers, races - 1), 0)
    is_finite = tl.abs(tl.load(peaks + row)) < float("inf")
    tl.store(tokens + row, tl.where(is_finite, tl.load(winners + row * races + first), BROKEN))
