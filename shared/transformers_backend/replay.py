"""Spares a layer's second pass the matrix products of its first.

A layer runs once up to its attention, and once more from its start, since a Python function cannot be resumed.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D


class Replay:
    def __init__(self, layers: nn.Module) -> None:
        self._is_recording = False
        self._products: dict[nn.Module, tuple[torch.Tensor, torch.Tensor]] = {}
        """Each matrix's input and output."""
        for module in layers.modules():
            if type(module) in (nn.Linear, Conv1D):
                module.forward = partial(self._multiply, module, module.forward)

    def record(self) -> None:
        self._products.clear()
        self._is_recording = True

    def play(self) -> None:
        self._is_recording = False

    def _multiply(self, module: nn.Module, forward: Callable[..., torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
        if self._is_recording:
            output = forward(rows)
            self._products[module] = rows.clone(), output.clone()  # The layer may change either in place.
            return output
        known = self._products.pop(module, None)
        return known[1] if known and torch.equal(known[0], rows) else forward(rows)
