"""Matrices as the card holds them: fused, stacked and perhaps quantised, a piece at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from midspan.kernels.cuda.rounding import GROUP, encode_fp4, encode_int4, quantise
from midspan.kernels.primitives import Grid, Linear

PIECE_WEIGHTS = 1 << 23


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
    zeros: torch.Tensor | None = None
    """uint8, one for each scale: the nibble that stands for 0, where that is not 8."""

    @property
    def outputs(self) -> int:
        return self.values.shape[1]

    @property
    def row_bytes(self) -> int:
        return sum(part[0, 0].nbytes for part in (self.values, self.scales, self.zeros) if part is not None)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.values, self.scales, self.zeros, self.bias) if part is not None)

    def rows(self, numbers: torch.Tensor) -> torch.Tensor:
        """Of a token table, which has 8 bits at least."""
        values = self.values[0].index_select(0, numbers)
        if self.scales is None:
            return values
        scales = self.scales[0].index_select(0, numbers).float()
        return (torch.unflatten(values, 1, (-1, GROUP)) * scales[..., None]).flatten(1)[:, : self.inputs]


def load(stack: Sequence[Sequence[Linear]], form: int | Grid, dtype: torch.dtype, device: torch.device) -> Matrices:
    """The matrices of one entry of `stack` take the same inputs, and their outputs are put side by side.

    `form` is the bits to round them to, 0 for none, or the grid that they lie on.
    """
    outputs = sum(linear.weight.shape[0] for linear in stack[0])
    inputs = stack[0][0].weight.shape[1]
    groups = -(-inputs // GROUP)
    is_fp4 = form == "mxfp4"
    bits = form if isinstance(form, int) else 4
    zeros = torch.empty(len(stack), outputs, groups, dtype=torch.uint8, device=device) if form == "int4" else None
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
                elif zeros is not None:
                    values[place], scales[place], zeros[place] = encode_int4(piece)
                elif is_fp4:
                    values[place], scales[place] = encode_fp4(piece)
                else:
                    values[place], scales[place] = quantise(piece, bits)
    return Matrices(values, scales, bias, inputs, bits, is_fp4, zeros)
