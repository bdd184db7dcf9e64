"""Runs a stage on random inputs, for the self-check and the warm-up."""

from collections.abc import Sequence

import torch

from midspan.kernels.batch import Batch
from midspan.kernels.ops import Backend, Embed, Logits, Op, Program, width_of


def run_made_up(backend: Backend, ops: Sequence[Op], stage: Program, batch: Batch, seed: int = 0) -> torch.Tensor:
    first, last = ops[0], ops[-1]
    rows, width = sum(chunk.rows for chunk in batch), width_of(first)
    random = torch.Generator().manual_seed(seed)
    inputs: list[int] | torch.Tensor
    if isinstance(first, Embed):
        inputs = torch.randint(first.table.weight.shape[0], (rows,), generator=random).tolist()
    else:
        inputs = torch.randn(rows, width, generator=random).to(backend.device, backend.dtype)
    if isinstance(last, Logits):
        narrows = any(getattr(op, "narrow", False) for op in ops)
        count = sum(chunk.sampled for chunk in batch) if narrows else rows
        out = torch.empty(count, last.table.weight.shape[0], device=backend.device)
    else:
        out = torch.empty(rows, width, dtype=backend.dtype, device=backend.device)
    return out[: stage.run(batch, inputs, out)]
