"""One rank's part of a stage: its shard of each op, and the collectives between their parts."""

from collections.abc import Sequence

import torch

from midspan.kernels.ops import Attending, Backend, Embed, Experts, Logits, Op, Part, Taps, ops_of, width_of
from midspan.kernels.stopwatch import Stopwatch
from midspan.shared.distributed.mesh import Mesh
from midspan.shared.distributed.process_group import add_in_order
from midspan.shared.distributed.rank_batch import RankBatch
from midspan.shared.distributed.sharding import aligned, shard
from midspan.shared.split.parallel_layout import ranges


class RankProgram:
    def __init__(self, mesh: Mesh, backend: Backend, ops: Sequence[Op], first_layer: int = 0) -> None:
        self._mesh, self._backend, self._first_layer = mesh, backend, first_layer
        self.width, self.embeds = width_of(ops[0]), isinstance(ops[0], Embed)
        self._tables = [aligned(op.table.weight.shape[0], mesh.tp.size) for op in ops if isinstance(op, Embed | Logits)]
        """Each rank's rows of the embedding and of the logits' table, of those that the stage has."""
        own = [shard(op, mesh.layout, mesh.rank) for op in ops]
        self._table = backend.compile(own[:1]) if self.embeds else None
        self._ops = own[self.embeds :]
        self.local = backend.compile(self._ops or own)
        self.narrows = any(getattr(op, "narrow", False) for op in ops)

    def run(self, rank_batch: RankBatch, hidden: torch.Tensor, layers: range | None, taps: Taps | None) -> torch.Tensor:
        """From this rank's rows to this rank's rows, in the carry dtype. `layers` count over the whole stage."""
        layout = self._mesh.layout
        if layers is not None:
            layers = range(self.local.layers)[
                max(0, layers.start - self._first_layer) : max(0, layers.stop - self._first_layer)
            ]
            if not layers:
                return hidden
        chosen = ops_of(self._ops, layers)
        if layout.tp == layout.cp == layout.ep == 1:
            return self._run_alone(rank_batch, hidden, layers, chosen, taps)
        stopwatch, hidden = taps and Stopwatch(self._backend.device), hidden.clone()
        for index in chosen:
            if isinstance(op := self._ops[index], Logits):
                hidden = self._logits(index, op, rank_batch, rank_batch.undivide(hidden), taps)
            else:
                hidden = self._add(index, op, rank_batch, hidden)
                hidden = rank_batch.narrow(hidden) if isinstance(op, Attending) and op.narrow else hidden
            if stopwatch:
                stopwatch.mark()
        if taps and stopwatch:
            taps.note_ends(self._ops[chosen.start : chosen.stop], stopwatch.read() if chosen else [])
        return hidden

    def _run_alone(
        self, rank_batch: RankBatch, hidden: torch.Tensor, layers: range | None, chosen: range, taps: Taps | None
    ) -> torch.Tensor:
        backend = self._backend
        out = torch.empty_like(hidden, dtype=backend.carry_dtype if chosen.stop < len(self._ops) else backend.dtype)
        if len(hidden):
            inputs = hidden if chosen.start else hidden.to(backend.dtype)
            out = out[: self.local.run(rank_batch.batch, inputs, out, layers, taps)]
        if self.narrows and chosen.stop == len(self._ops):
            rank_batch.note_narrowed()
        return out.to(backend.carry_dtype)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        assert self._table
        backend, group, ids = self._backend, self._mesh.tp, tokens.tolist()
        held = self._tables[0][group.index]
        rows = torch.empty(len(ids), self.width, dtype=backend.dtype, device=backend.device)
        self._table.run((), [one - held.start if one in held else 0 for one in ids], rows)
        rows[[row for row, one in enumerate(ids) if one not in held]] = 0
        return group.all_reduce(torch.zeros_like(rows := rows.to(backend.carry_dtype)), rows)

    def _logits(
        self, index: int, op: Logits, rank_batch: RankBatch, hidden: torch.Tensor, taps: Taps | None
    ) -> torch.Tensor:
        group = self._mesh.tp
        if taps and taps.states is not None:
            taps.states[: len(hidden)] = self.local.part(index, Part.NORM, hidden)
        hidden = rank_batch.narrow(hidden) if op.narrow else hidden
        widths = [len(one) for one in self._tables[-1]]
        sizes = [len(hidden) * width for width in widths]
        scores = group.gather(self.local.part(index, Part.WHOLE, hidden).float().flatten(), sizes)
        if group.index:
            return hidden
        return torch.cat([one.view(-1, width) for one, width in zip(scores.split(sizes), widths, strict=True)], 1)

    def _add(self, index: int, op: Op, rank_batch: RankBatch, hidden: torch.Tensor) -> torch.Tensor:
        """To `hidden`, in place."""
        mesh, part = self._mesh, self.local.part
        if isinstance(op, Experts) and mesh.ep.size > 1:
            added = self._experts(
                index, op, part(index, Part.NORM, hidden if rank_batch.divided else rank_batch.piece(hidden))
            )
            return hidden.add_(added if rank_batch.divided else rank_batch.joined(added))
        over_contexts = isinstance(op, Attending) and mesh.cp.size > 1
        if not rank_batch.divided and not over_contexts:
            return mesh.tp.all_reduce(hidden, part(index, Part.WHOLE, hidden, rank_batch.batch))
        normed = part(index, Part.NORM, hidden)
        normed = mesh.tp.all_gather(normed, rank_batch.tp_counts) if rank_batch.divided else normed
        if over_contexts:
            added = part(index, Part.CLOSE, self._attend(index, rank_batch, part(index, Part.OPEN, normed)))
        else:
            added = part(index, Part.NORMED, normed, rank_batch.batch)
        if rank_batch.divided:
            return add_in_order(hidden, mesh.tp.scatter_pieces(added, rank_batch.tp_counts))
        return mesh.tp.all_reduce(hidden, added)

    def _attend(self, index: int, rank_batch: RankBatch, opened: torch.Tensor) -> torch.Tensor:
        """Every rank attends to the blocks that it has. Their results are weighed by their sums of weights."""
        op, group = self._ops[index], self._mesh.cp
        assert isinstance(op, Attending)
        opened = group.all_gather(opened, rank_batch.cp_counts) if rank_batch.divided else opened
        own = self.local.part(index, Part.ATTEND, opened, rank_batch.batch)
        heads = group.scatter_pieces(own, rank_batch.cp_counts) if rank_batch.divided else group.stack(own)
        heads = torch.unflatten(heads, 2, (op.heads, -1))
        if heads.is_cpu:
            # torch's last bit depends on where a number lies in the batch. In float64 that is rounded away.
            heads = heads.double()
        return (heads[..., :-1] * heads[..., -1:].softmax(0)).sum(0).flatten(1).to(opened.dtype)

    def _experts(self, index: int, op: Experts, normed: torch.Tensor) -> torch.Tensor:
        """A row goes once to each rank that has any of its experts. A rank with no rows still serves the others'."""
        group, part = self._mesh.ep, self.local.part
        picks = part(index, Part.ROUTE, normed)
        ends = torch.tensor(
            [one.stop for one in ranges(op.router.weight.shape[0], group.size)][:-1], device=picks.device
        )
        holders = torch.bucketize(picks[:, : op.routing.chosen].long(), ends, right=True)
        wanted = torch.zeros(group.size, len(picks), dtype=torch.bool, device=picks.device).scatter_(0, holders.T, True)
        rows, counts = wanted.nonzero()[:, 1], wanted.sum(1)
        sent, due = counts.tolist(), group.all_to_all_rows(counts, [1] * group.size, [1] * group.size).tolist()
        parcels = group.all_to_all_rows(torch.cat([normed, picks.view(normed.dtype)], 1)[rows], sent, due)
        theirs, their_picks = parcels[:, : self.width].contiguous(), parcels[:, self.width :].contiguous()
        results = group.all_to_all_rows(
            part(index, Part.ROUTED, theirs, picks=their_picks.view(torch.float32)), due, sent
        )
        added = part(index, Part.SHARED, normed) if op.shared else torch.zeros_like(normed)
        return added.index_add_(0, rows, results)
