"""Carries out the collectives that `split/collectives.py` has inserted, for one step. Each kind is a method."""

from collections.abc import Sequence

import torch

from midspan.kernels.primitives import Collective
from midspan.shared.distributed.mesh import Mesh
from midspan.shared.distributed.rank_batch import RankBatch
from midspan.shared.split.parallel_layout import ranges


class Collectives:
    def __init__(self, mesh: Mesh, batch: RankBatch, dtype: torch.dtype) -> None:
        self._mesh = mesh
        self._batch = batch
        self._dtype = dtype

    def __call__(self, op: Collective, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        results = getattr(self, op.kind)(*inputs, *op.sizes)
        return (results,) if isinstance(results, torch.Tensor) else results or ()

    # Tensor parallelism.

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        return self._mesh.tp.all_reduce(x.contiguous())

    def reduce_scatter(self, x: torch.Tensor) -> torch.Tensor:
        return self._mesh.tp.reduce_scatter(x, self._batch.tp_counts)

    def tp_all_gather(self, x: torch.Tensor) -> torch.Tensor:
        return self._mesh.tp.all_gather(x, self._batch.tp_counts)

    def tp_piece(self, x: torch.Tensor) -> torch.Tensor:
        return torch.split(x, self._batch.tp_counts)[self._mesh.tp.index]

    def gather_logits(self, logits: torch.Tensor, *widths: int) -> torch.Tensor:
        """The first rank gets them all. What the others return is not read."""
        sizes = [len(logits) * width for width in widths]
        gathered = self._mesh.tp.gather(logits.float().flatten(), sizes)
        if self._mesh.tp.index:
            return logits
        return torch.cat([own.view(-1, width) for own, width in zip(gathered.split(sizes), widths, strict=True)], 1)

    # Context parallelism.

    def cp_all_gather(self, x: torch.Tensor) -> torch.Tensor:
        return self._mesh.cp.all_gather(x, self._batch.cp_counts)

    def cp_piece(self, x: torch.Tensor) -> torch.Tensor:
        return torch.split(x, self._batch.cp_counts)[self._mesh.cp.index]

    def merge_attention(self, own: torch.Tensor, heads: int) -> torch.Tensor:
        """Every rank has attended to the blocks that it has. Their outputs are weighed by their log-sum-exps."""
        group = self._mesh.cp
        parts = group.scatter_pieces(own, self._batch.cp_counts) if self._batch.divided else group.stack(own)
        parts = torch.unflatten(parts, 2, (heads, -1))
        if parts.is_cpu:
            # torch's last bit depends on where a number lies in the batch. In float64 that is rounded away.
            parts = parts.double()
        return (parts[..., :-1] * parts[..., -1:].softmax(0)).sum(0).flatten(1).to(self._dtype)

    # Expert parallelism.

    def own_piece(self, x: torch.Tensor) -> torch.Tensor:
        return self._batch.piece(x)

    def join_pieces(self, x: torch.Tensor) -> torch.Tensor:
        return self._batch.joined(x)

    def dispatch(self, x: torch.Tensor, picks: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A row goes once to each rank that has any of its experts. A rank with no rows still serves the others'."""
        group = self._mesh.ep
        ends = torch.tensor([held.stop for held in ranges(experts, group.size)][:-1], device=picks.device)
        holders = torch.bucketize(picks[:, : picks.shape[1] // 2].long(), ends, right=True)
        wanted = torch.zeros(group.size, len(x), dtype=torch.bool, device=x.device).scatter_(0, holders.T, True)
        counts = wanted.sum(1)
        self._row_count = len(x)
        self._rows = wanted.nonzero()[:, 1]
        self._sent = counts.tolist()
        self._due = group.all_to_all_rows(counts, [1] * group.size, [1] * group.size).tolist()
        # The picks are float32, and travel as bits beside their row.
        parcels = torch.cat([x, picks.contiguous().view(x.dtype)], 1)[self._rows]
        parcels = group.all_to_all_rows(parcels, self._sent, self._due)
        width = x.shape[1]
        return parcels[:, :width].contiguous(), parcels[:, width:].contiguous().view(torch.float32)

    def combine(self, results: torch.Tensor) -> torch.Tensor:
        results = self._mesh.ep.all_to_all_rows(results, self._due, self._sent)
        return results.new_zeros(self._row_count, results.shape[1]).index_add_(0, self._rows, results)

    # Changes in which rows a rank has.

    def undivide(self, x: torch.Tensor) -> torch.Tensor:
        return self._batch.undivide(x)

    def note_selection(self) -> None:
        self._batch.keep_sampled_rows()
