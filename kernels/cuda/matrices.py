"""Matrices as the card holds them: fused, stacked and perhaps quantised, a piece at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from midspan.kernels.primitives import Linear

GROUP = 32
PIECE_WEIGHTS = 1 << 23
FP4 = -4
"""For `load`, in place of a number of bits: MXFP4."""


class Matrices(NamedTuple):
    """A stack of one or more."""

    values: torch.Tensor
    """[stack, outputs, inputs]. Quantised, the inputs are padded to whole groups, and are int8, or are nibbles that
    count from -8 with the even input in the low one."""
    scales: torch.Tensor | None
    """float16 [stack, outputs, groups]."""
    bias: torch.Tensor | None
    """Each matrix's, one after another."""
    inputs: int
    bits: int
    """0 if they are not quantised."""
    is_fp4: bool = False
    """The nibbles are E2M1's codes, and the scales are bfloat16."""

    @property
    def outputs(self) -> int:
        return self.values.shape[1]

    @property
    def row_bytes(self) -> int:
        return sum(part[0, 0].nbytes for part in (self.values, self.scales) if part is not None)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.values, self.scales, self.bias) if part is not None)

    def rows(self, numbers: torch.Tensor) -> torch.Tensor:
        """Of a token table, which has 8 bits at least."""
        values = self.values[0].index_select(0, numbers)
        if self.scales is None:
            return values
        scales = self.scales[0].index_select(0, numbers).float()
        return (torch.unflatten(values, 1, (-1, GROUP)) * scales[..., None]).flatten(1)[:, : self.inputs]


def load(stack: Sequence[Sequence[Linear]], bits: int, dtype: torch.dtype, device: torch.device) -> Matrices:
    """The matrices of one entry of `stack` take the same inputs, and their outputs are put side by side."""
    outputs = sum(linear.weight.shape[0] for linear in stack[0])
    inputs = stack[0][0].weight.shape[1]
    groups = -(-inputs // GROUP)
    is_fp4 = bits == FP4
    bits = abs(bits)
    scales = None
    bias = None
    if bits:
        codes = torch.int8 if bits == 8 else torch.uint8
        values = torch.empty(len(stack), outputs, groups * GROUP * bits // 8, dtype=codes, device=device)
        scales = torch.empty(
            len(stack), outputs, groups, dtype=torch.bfloat16 if is_fp4 else torch.float16, device=device
        )
    else:
        values = torch.empty(len(stack), outputs, inputs, dtype=dtype, device=device)
    if any(linear.bias for fused in stack for linear in fused):
        biases = [one.bias.read() if one.bias else torch.zeros(one.weight.shape[0]) for fused in stack for one in fused]
        bias = torch.cat([one.to(device, dtype) for one in biases])
    at_once = max(1, PIECE_WEIGHTS // inputs)
    for index, fused in enumerate(stack):
        done = 0
        for weight in (linear.weight for linear in fused):
            for first in range(0, weight.shape[0], at_once):
                piece = weight.read(first, min(first + at_once, weight.shape[0])).to(device)
                place = index, slice(done, done + len(piece))
                done += len(piece)
                if scales is None:
                    values[place] = piece
                elif is_fp4:
                    values[place], scales[place] = encode_fp4(piece)
                else:
                    values[place], scales[place] = quantise(piece, bits)
    return Matrices(values, scales, bias, inputs, bits, is_fp4)


def encode_fp4(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A group's largest weight becomes 4 or 6, so weights that came as MXFP4 get their very values back."""
    weights = functional.pad(rows.float(), (0, -rows.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    peaks = weights.abs().amax(2, keepdim=True)
    scales = ((peaks / 4).view(torch.int32) & 0x7F800000).view(torch.float32)
    sizes = weights.abs() / scales.where(scales > 0, 1)
    codes = torch.minimum(2 * sizes, torch.minimum(sizes + 2, sizes / 2 + 4)).round_().clamp_(max=7)
    codes = (codes + 8 * (weights < 0)).flatten(1)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), scales[..., 0].bfloat16()


def quantise(rows: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and the scales, by the native kernels' rule for int8.

    A group's largest weight goes to the negative end, which has one more level. Nine scales near that one are
    refitted by least squares, in which large weights count for more, and the one with the least error is kept.
    """
    zero = 1 << bits - 1
    most = torch.finfo(torch.float16).max
    weights = functional.pad(rows.float(), (0, -rows.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    extreme = weights.gather(2, weights.abs().argmax(2, keepdim=True))
    relative = weights * torch.where(extreme.abs() > 1e-30, 1 / extreme, 0)
    stakes = relative.square()
    stakes += stakes.mean(2, keepdim=True)
    best = torch.zeros_like(extreme)
    least = torch.full_like(extreme, torch.inf)
    for trial in range(-4, 5):
        levels = (relative * -(zero + (trial - 4 if bits == 8 else trial / 4))).round_().clamp_(-zero, zero - 1)
        staked = stakes * levels
        scale = (staked * weights).sum(2, keepdim=True) / (staked * levels).sum(2, keepdim=True).clamp_(min=1)
        scale = scale.clamp_(-most, most).half().float()
        error = (stakes * (weights - levels * scale).square_()).sum(2, keepdim=True)
        best = torch.where(error < least, scale, best)
        least = torch.minimum(error, least)
    codes = (weights * torch.where(best != 0, 1 / best, 0)).round_().clamp_(-zero, zero - 1).flatten(1)
    if bits == 4:
        codes = (codes[:, ::2] + zero) + 16 * (codes[:, 1::2] + zero)
    return codes.to(torch.int8 if bits == 8 else torch.uint8), best[..., 0].half()
