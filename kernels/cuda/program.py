"""A stage on the card: brings a step's tables and rows there, and walks the ops or replays a graph of that walk."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from midspan.kernels.batch import ELSEWHERE, Batch
from midspan.kernels.cuda.graphs import Graphs
from midspan.kernels.cuda.layers import (
    LoadedAttention,
    LoadedEmbed,
    LoadedExperts,
    LoadedLatent,
    LoadedLogits,
    LoadedMlp,
    load,
)
from midspan.kernels.cuda.step import CudaInputs, Packed, bucket_for
from midspan.kernels.eager import PagedProgram, check_spans
from midspan.kernels.kv_cache import write_slots
from midspan.kernels.ops import Attending, Embed, Logits, Op, Part, Taps, multiplied, ops_of, part_widths, width_of
from midspan.kernels.stopwatch import Stopwatch

if TYPE_CHECKING:
    from midspan.kernels.cuda.backend import CudaBackend


class CudaProgram(PagedProgram):
    def __init__(self, backend: "CudaBackend", ops: Sequence[Op]) -> None:
        self._ops, self._staging, self._kernels = ops, backend.staging, backend.kernels
        self._loaded = [load(backend, op) for op in ops]
        self._narrowing = {index for index, op in enumerate(ops) if isinstance(op, Attending | Logits) and op.narrow}
        self._width = width_of(ops[0]) if ops else 0
        self.step_bytes = sum(map(backend.size, multiplied(ops)))
        self.graphs = Graphs(backend.recorders, self._width, backend.dtype, backend.device)
        super().__init__(ops, backend.dtype, backend.device, backend.int8_kv)

    def allocate(self, blocks: int) -> None:
        self.graphs.drop()  # They hold the old cache's addresses.
        self._last_part: tuple[object, CudaInputs] | None = None
        super().allocate(blocks)

    def fill_cache(self, random: torch.Generator) -> None:
        """With made-up keys and values."""
        for index, op in self._layers.items():
            cache = self._caches[index]
            heads = torch.randn(*cache.shape[:2], op.kv_heads, op.head_dim, generator=random, device=self._device)
            write_slots(op, cache, torch.arange(cache.shape[1], device=self._device), heads.to(self._dtype))

    def run(
        self,
        batch: Batch,
        inputs: Sequence[int] | torch.Tensor,
        out: torch.Tensor,
        layers: range | None = None,
        taps: Taps | None = None,
    ) -> int:
        chosen = ops_of(self._ops, layers)
        narrows = any(index in chosen for index in self._narrowing)
        if self.layers:
            self._check(batch, len(inputs))
        elif narrows:
            check_spans(batch, len(inputs))
        else:
            batch = ()
        tokens, rows = self._take(inputs, chosen)
        count = sum(chunk.sampled for chunk in batch) if narrows else len(inputs)
        # A kernel's reads are not bounded by torch, so nothing is launched for a batch that does not fit.
        if count > len(out):
            raise ValueError(f"{count} rows do not fit in an output of {len(out)}")
        if not len(inputs):
            return 0

        # Slices and timed steps are padded too, so that they give what the graph would.
        bucket = bucket_for(batch) if self.layers else 0
        packed = Packed(batch, tokens, narrows, bucket)
        if bucket:
            self.graphs.fill(packed.words, rows)
            words, rows = self.graphs.words, self.graphs.rows[:bucket]
        else:
            words = self._staging.upload(packed.words) if batch or tokens else packed.words
            rows = None if rows is None else self._rows(rows, self._width, self._dtype)
        if bucket and self._kernels.use_graphs and not taps and len(chosen) == len(self._ops):
            result = self.graphs.run(packed.shape, lambda: self._walk(packed.at(words), rows, chosen, None))
        else:
            result = self._walk(packed.at(words), rows, chosen, taps)
        if count:
            self._staging.deliver(result[:count], out)
        return count

    def _take(self, inputs: Sequence[int] | torch.Tensor, chosen: range) -> tuple[Sequence[int], torch.Tensor | None]:
        """The token ids, or else the rows."""
        if chosen and isinstance(first := self._ops[chosen.start], Embed):
            tokens = inputs.tolist() if isinstance(inputs, torch.Tensor) else inputs
            if tokens and not 0 <= min(tokens) <= max(tokens) < first.table.weight.shape[0]:
                raise ValueError("a token id is outside the vocabulary")
            return tokens, None
        assert isinstance(inputs, torch.Tensor)
        _check_width(inputs, self._width)
        return (), inputs

    def _rows(self, rows: torch.Tensor, width: int, dtype: torch.dtype) -> torch.Tensor:
        _check_width(rows, width)
        return self._staging.upload(rows).to(dtype).contiguous()

    def _walk(self, step: CudaInputs, hidden: torch.Tensor | None, chosen: range, taps: Taps | None) -> torch.Tensor:
        """Leaves its inputs alone. What an op adds waits for the next op's norm, whose kernel adds it."""
        stopwatch, added = taps and Stopwatch(self._device), None
        for index in chosen:
            layer, narrow = self._loaded[index], index in self._narrowing and step.narrowed
            if isinstance(layer, LoadedEmbed):
                hidden = layer(step.tokens)
            elif isinstance(layer, LoadedMlp) and layer.fuses_row and hidden is not None and len(hidden) == 1:
                hidden, added = layer.add_to_row(_sum(hidden, added)), None
            elif isinstance(layer, LoadedAttention) and layer.fuses_row and hidden is not None and len(hidden) == 1:
                hidden, added = layer.add_to_row(self._caches[index], step, _sum(hidden, added)), None
                if narrow:
                    hidden, step = hidden[: len(step.kept)], narrow
            elif hidden is not None and len(hidden):
                hidden, normed = layer.norm.of_sum(hidden, added)
                added = None
                if isinstance(layer, LoadedAttention | LoadedLatent):
                    queries = layer.write(cache := self._caches[index], step, layer.open(normed))
                    if narrow:
                        hidden, queries = hidden.index_select(0, step.kept), queries.index_select(0, step.kept)
                        step = narrow
                    added = layer.close(layer.attend(cache, step, queries)) if len(hidden) else None
                elif isinstance(layer, LoadedLogits):
                    if taps and taps.states is not None:
                        self._staging.deliver(normed[: step.rows or None], taps.states)
                    normed = normed.index_select(0, step.kept) if narrow else normed
                    hidden = layer(normed) if len(normed) else normed
                else:
                    added = layer(normed)
            if stopwatch:
                stopwatch.mark()
        assert hidden is not None
        if taps and stopwatch and chosen:
            taps.note_ends(self._ops[chosen.start : chosen.stop], stopwatch.read())
        return _sum(hidden, added)

    def part(
        self, index: int, part: Part, rows: torch.Tensor, batch: Batch = (), picks: torch.Tensor | None = None
    ) -> torch.Tensor:
        op, layer = self._ops[index], self._loaded[index]
        assert not isinstance(layer, LoadedEmbed)
        taken, given = part_widths(op, part)
        rows = self._rows(rows, taken, self._dtype)
        if not len(rows):
            return rows.new_empty(0, given, dtype=torch.float32 if part in (Part.ATTEND, Part.ROUTE) else self._dtype)
        if part in (Part.NORM, Part.WHOLE):
            rows = layer.norm(rows)
        if part == Part.NORM:
            return rows
        if isinstance(layer, LoadedAttention | LoadedLatent):
            return self._attention_part(layer, self._caches[index], part, rows, batch)
        if part in (Part.WHOLE, Part.NORMED):
            return layer(rows)
        assert isinstance(layer, LoadedExperts)
        if part == Part.ROUTED:
            assert picks is not None and len(picks) == len(rows)
            return layer.routed(rows, self._rows(picks, part_widths(op, Part.ROUTE)[1], torch.float32))
        return layer.route(rows) if part == Part.ROUTE else layer.shared(rows)

    def _attention_part(
        self, layer: LoadedAttention | LoadedLatent, cache: torch.Tensor, part: Part, rows: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        if part == Part.OPEN:
            return layer.open(rows)
        if part == Part.CLOSE:
            return layer.close(rows.unflatten(1, (layer.op.heads, -1)))
        step = self._step_of_parts(batch, len(rows), ELSEWHERE if part == Part.ATTEND else 0)
        if part == Part.ATTEND:
            return layer.attend_partly(cache, step, layer.write(cache, step, rows))
        return layer.close(layer.attend(cache, step, layer.write(cache, step, layer.open(rows))))

    def _step_of_parts(self, batch: Batch, rows: int, least: int) -> CudaInputs:
        """Every layer of a step comes with the same batch. Block tables change in place, so their bytes count."""
        key = rows, least, [(chunk.start, chunk.rows, chunk.source, chunk.blocks.tobytes()) for chunk in batch]
        if not self._last_part or self._last_part[0] != key:
            self._check(batch, rows, least)
            packed = Packed(batch)
            self._last_part = key, packed.at(self._staging.upload(packed.words))
        return self._last_part[1]


def _sum(hidden: torch.Tensor, added: torch.Tensor | None) -> torch.Tensor:
    return hidden if added is None else hidden + added


def _check_width(rows: torch.Tensor, width: int) -> None:
    if rows.shape[1:] != (width,):
        raise ValueError(f"rows of width {width} were expected, and the input is {list(rows.shape)}")
