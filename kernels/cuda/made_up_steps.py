"""Runs a stage on random inputs, for the self-check and the warm-up."""

from collections.abc import Sequence

import torch

from midspan.kernels.backend import Inputs, Program
from midspan.kernels.batch import Batch
from midspan.kernels.graph import Graph, ops_of
from midspan.kernels.primitives import Embed


def run_made_up(
    graphs: Sequence[Graph], stage: Program, batch: Batch, device: torch.device, dtype: torch.dtype, seed: int = 0
) -> torch.Tensor:
    rows = sum(chunk.rows for chunk in batch)
    random = torch.Generator().manual_seed(seed)
    inputs: Inputs
    if embed := next(ops_of(graphs[:1], Embed), None):
        inputs = torch.randint(embed.vocab_size, (rows,), generator=random).tolist()
    else:
        inputs = torch.randn(rows, graphs[0].input.width, generator=random).to(device, dtype)
    if any(graph.sampled_only for graph in graphs):
        rows = sum(chunk.sampled for chunk in batch)
    last = graphs[-1]
    out = torch.empty(rows, last.output.width, dtype=torch.float32 if last.gives_logits else dtype, device=device)
    return out[: stage.run(batch, inputs, out)]
