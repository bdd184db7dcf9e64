"""The pass that inserts collectives into a rank's sharded graphs. `distributed/collectives.py` carries them out.

A step with few rows has them all on every rank, and needs an all-reduce after each row-parallel product.
In a step with many, each rank holds a piece of the rows between those products (sequence parallelism), so that norms
and residuals are done once. The all-reduce then becomes a reduce-scatter, with an all-gather before the next product.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum

from midspan.kernels import primitives as ops
from midspan.kernels.graph import Buffer, Graph, GraphBuilder, Node, with_row_selection
from midspan.shared.split.parallel_layout import ParallelLayout
from midspan.shared.split.sharding import Sharded, beside_experts, shard


class Rows(IntEnum):
    """Which of its data-parallel cell's rows a buffer has."""

    TP_PIECE = 0
    CP_PIECE = 1
    ALL = 2


def with_collectives(graphs: Sequence[Graph], layout: ParallelLayout, rank: int, divided: bool) -> list[Graph]:
    """If `divided`, the stage takes a piece of the rows. It gives one too, unless it selects rows or gives logits."""
    result = []
    for graph in graphs:
        insertion = _Insertion(shard(with_row_selection(graph), layout, rank), layout, rank, divided)
        result.append(insertion.run())
        divided = insertion.divided
    return result


class _Insertion:
    def __init__(self, sharded: Sharded, layout: ParallelLayout, rank: int, divided: bool) -> None:
        self._counts_sinks = rank // layout.tp % layout.cp == 0
        """Of the ranks whose attention is merged, one does."""
        self.divided = divided
        self._sharded = sharded
        self._layout = layout
        self._beside_experts = beside_experts(sharded.graph, layout)
        self._builder = GraphBuilder(sharded.graph.input.width)
        self._forms: dict[Buffer, dict[Rows, Buffer]] = {}
        """For each of the old graph's buffers, the new ones that hold some of its rows."""
        self._unsummed: dict[Buffer, Buffer] = {}
        """And for those that still await their all-reduce, this rank's term."""

    def run(self) -> Graph:
        graph = self._sharded.graph
        first = self._builder.input
        if graph.gives_logits and self.divided:
            first = self._undivide(first)
        self._forms[graph.input] = {Rows.ALL if graph.takes_tokens else self._level(Rows.TP_PIECE): first}
        for node in graph.nodes:
            self._copy(node)
        output = self._at(graph.output, Rows.TP_PIECE)
        if widths := self._sharded.output_widths:
            output = self._exchange("gather_logits", output, sum(widths), widths)
        return self._builder.finish(output, graph.gives_logits, graph.sampled_only)

    def _level(self, rows: Rows) -> Rows:
        """The widest name for the same rows."""
        if not self.divided:
            return Rows.ALL
        if rows == Rows.TP_PIECE and self._layout.tp == 1:
            rows = Rows.CP_PIECE
        return Rows.ALL if rows == Rows.CP_PIECE and self._layout.cp == 1 else rows

    def _exchange(self, kind: str, x: Buffer, width: int = 0, sizes: tuple[int, ...] = ()) -> Buffer:
        return self._builder.apply(ops.Collective(kind, (width or x.width,), sizes), x)

    def _undivide(self, x: Buffer) -> Buffer:
        self.divided = False
        return self._exchange("undivide", x)

    def _summed(self, buffer: Buffer) -> dict[Rows, Buffer]:
        if buffer not in self._forms:
            kind = "reduce_scatter" if self.divided else "all_reduce"
            self._forms[buffer] = {self._level(Rows.TP_PIECE): self._exchange(kind, self._unsummed.pop(buffer))}
        return self._forms[buffer]

    def _at(self, buffer: Buffer, rows: Rows) -> Buffer:
        forms = self._summed(buffer)
        rows = self._level(rows)
        if rows not in forms:
            if rows < min(forms):
                is_tp = rows == Rows.TP_PIECE
                wider = self._at(buffer, Rows(rows + 1))
                forms[rows] = self._exchange("tp_piece" if is_tp else "cp_piece", wider)
            else:
                is_tp = rows == self._level(Rows.CP_PIECE) and self._layout.tp > 1
                narrower = self._at(buffer, Rows.TP_PIECE if is_tp else Rows.CP_PIECE)
                forms[rows] = self._exchange("tp_all_gather" if is_tp else "cp_all_gather", narrower)
        return forms[rows]

    def _copy(self, node: Node) -> None:
        op = node.op
        if isinstance(op, ops.Experts) and self._layout.ep > 1:
            return self._copy_spread_experts(op, node)
        if isinstance(op, ops.SelectRows):
            return self._copy_selection(node)
        if isinstance(op, ops.Attend) and self._layout.cp > 1:
            own = replace(op, partial=True, sinks=op.sinks if self._counts_sinks else None)
            heads = self._builder.apply(own, self._at(node.inputs[0], Rows.ALL))
            merged = self._exchange("merge_attention", heads, node.outputs[0].width, (op.heads,))
            self._forms[node.outputs[0]] = {self._level(Rows.CP_PIECE): merged}
            return None
        if terms := self._terms_of_a_sum(node):
            self._unsummed[node.outputs[0]] = self._builder.apply(op, *terms)
            return None

        if op.is_positional:
            rows = Rows.ALL
        elif op.matrices() and node.inputs[0] not in self._beside_experts:
            rows = self._level(Rows.CP_PIECE)
        else:
            rows = min(min(self._summed(buffer)) for buffer in node.inputs)
        outputs = self._builder.emit(op, *(self._at(buffer, rows) for buffer in node.inputs))
        for old, new in zip(node.outputs, outputs, strict=True):
            if old in self._sharded.summed:
                self._unsummed[old] = new
            else:
                self._forms[old] = {rows: new}
        return None

    def _terms_of_a_sum(self, node: Node) -> list[Buffer] | None:
        """Its inputs, if it can run before their all-reduce. An MoE layer with a shared expert then needs just one."""
        if not node.inputs or node.inputs[0] not in self._unsummed:
            return None
        first = self._unsummed[node.inputs[0]]
        if isinstance(node.op, ops.Add) and node.inputs[1] in self._unsummed:
            return [first, self._unsummed[node.inputs[1]]]
        if isinstance(node.op, ops.SigmoidGate):
            return [first, self._at(node.inputs[1], Rows.CP_PIECE)]
        return None

    def _copy_selection(self, node: Node) -> None:
        x = self._at(node.inputs[0], Rows.TP_PIECE)
        if self.divided:
            x = self._undivide(x)
        self._forms[node.outputs[0]] = {Rows.ALL: self._builder.apply(node.op, x)}
        self._builder.emit(ops.Collective("note_selection", ()))

    def _copy_spread_experts(self, op: ops.Experts, node: Node) -> None:
        """Each row is dispatched by one rank, even in a step where every rank has every row."""
        inputs = [self._at(buffer, Rows.TP_PIECE) for buffer in node.inputs]
        is_replicated = not self.divided and self._layout.cp * self._layout.tp > 1
        if is_replicated:
            inputs = [self._exchange("own_piece", buffer) for buffer in inputs]
        dispatch = ops.Collective("dispatch", tuple(buffer.width for buffer in inputs), (op.count,))
        results = self._exchange("combine", self._builder.apply(op, *self._builder.emit(dispatch, *inputs)))
        if is_replicated:
            results = self._exchange("join_pieces", results)
        self._forms[node.outputs[0]] = {self._level(Rows.TP_PIECE): results}
