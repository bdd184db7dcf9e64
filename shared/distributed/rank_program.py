"""One rank's part of a stage: its shard of each graph, with the collectives between."""

from collections.abc import Sequence

import torch

from midspan.kernels.backend import Backend, Taps
from midspan.kernels.batch import CacheGroups
from midspan.kernels.graph import Graph
from midspan.kernels.native.backend import NativeBackend, with_ring_all_reduce
from midspan.shared.distributed.collectives import Collectives
from midspan.shared.distributed.mesh import Mesh
from midspan.shared.distributed.rank_batch import RankBatch
from midspan.shared.split.collectives import with_collectives
from midspan.shared.split.sharding import rank_graphs


class RankProgram:
    def __init__(
        self, mesh: Mesh, backend: Backend, graphs: Sequence[Graph], groups: CacheGroups, first_layer: int = 0
    ) -> None:
        layout = mesh.layout
        self._mesh = mesh
        self._dtype = backend.carry_dtype
        self._first_layer = first_layer
        self.takes_tokens = graphs[0].takes_tokens
        self.width = graphs[0].output.width if self.takes_tokens else graphs[0].input.width
        self.selects_rows = any(graph.sampled_only for graph in graphs)
        self.local = backend.compile(rank_graphs(graphs, layout, mesh.rank), groups)
        self._variants = {}
        """By whether a step's rows are divided among the ranks. Empty if the stage needs no collectives."""
        if layout.tp * layout.cp * layout.ep > 1:
            for divided in False, True:
                own = with_collectives(graphs, layout, mesh.rank, divided)
                if isinstance(backend, NativeBackend) and mesh.tp.rings:
                    own = with_ring_all_reduce(own, mesh.tp.rings)
                self._variants[divided] = self.local.variant(own)

    def run(self, batch: RankBatch, inputs: torch.Tensor, layers: range | None, taps: Taps | None) -> torch.Tensor:
        """From this rank's rows to this rank's rows, in the carry dtype. `layers` count over all pipeline stages."""
        count = self.local.layers
        if layers is not None:
            layers = range(count)[max(0, layers.start - self._first_layer) : max(0, layers.stop - self._first_layer)]
            if not layers:
                return inputs
        if self._variants:
            collectives = Collectives(self._mesh, batch, self._dtype)
            return self._variants[batch.divided].forward(batch.chunks, inputs, layers, taps, collectives)
        outputs = self.local.forward(batch.chunks, inputs, layers, taps)
        if self.selects_rows and (layers is None or layers.stop == count):
            batch.keep_sampled_rows()
        return outputs
