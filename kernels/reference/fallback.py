"""Runs in torch the primitives that another back end lacks, and says which those are."""

import torch

from midspan.kernels.graph import Node
from midspan.kernels.interpreter import Call
from midspan.kernels.reference.backend import BOOKKEEPING, ReferenceBackend


class Fallback(ReferenceBackend):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._names: set[str] = set()

    @property
    def notes(self) -> list[str]:
        """For the back end's name."""
        return [f"{', '.join(sorted(self._names))} in torch"] if self._names else []

    def call(self, node: Node) -> Call:
        if isinstance(node.op, BOOKKEEPING):
            return super().call(node)
        self._names.add(node.op.name)
        return super().call(node)._replace(is_fallback=True)
