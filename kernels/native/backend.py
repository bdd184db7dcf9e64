"""Runs a whole stage in one native call.

Weights keep their stored precision unless they are quantised, and sums are float32. The dtype sets the
hidden states at a program's two ends, and whether the KV cache has 32 bits or 16.
"""

import ctypes
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from midspan.kernels.batch import Batch
from midspan.kernels.native import library
from midspan.kernels.native.description import describe
from midspan.kernels.native.library import Engine, Format, checked
from midspan.kernels.native.packing import FORMATS, PackedWeights
from midspan.kernels.native.pages import HUGE_PAGE, Pages
from midspan.kernels.ops import Attending, Embed, Logits, Op, Part, Taps, multiplied, ops_of, part_widths, width_of
from midspan.kernels.sampling import SamplingParams


class NativeBackend:
    def __init__(
        self,
        engine: Engine,
        dtype: torch.dtype,
        quantize: Format | None = None,
        int8_kv: bool = False,
        cache: Path | None = None,
    ) -> None:
        self.name = f"native ({engine.instruction_set})"
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.carry_dtype = torch.float32
        self.engine = engine
        self.weights = PackedWeights(engine, quantize, cache)
        self.kv_format = Format.INT8 if int8_kv else Format.FLOAT32 if dtype == torch.float32 else Format.FLOAT16

    @property
    def weight_bytes(self) -> int:
        return self.weights.bytes

    def compile(self, ops: Sequence[Op]) -> "NativeProgram":
        self.weights.load(ops)
        return NativeProgram(self, ops)

    def wait(self) -> None:
        """A run is over when it returns."""

    def sample(self, logits: torch.Tensor, draws: Sequence[SamplingParams]) -> list[int]:
        rows, vocabulary = len(draws), logits.shape[1]
        _require(logits, torch.float32, rows, vocabulary)
        tokens = array("i", bytes(4 * rows))
        packed = (library.Draw * rows)(*(library.Draw(*draw) for draw in draws))
        call = self.engine.library.midspan_sample
        checked(call(self.engine.handle, logits.data_ptr(), vocabulary, packed, rows, tokens.buffer_info()[0]))
        return tokens.tolist()


class _Slice(NamedTuple):
    """Consecutive ops, and what they take and give."""

    program: library.Program
    sources: Sequence[Op]
    narrows: bool
    input_dtype: torch.dtype | None
    """None for token ids."""
    output_dtype: torch.dtype
    output_width: int


class NativeProgram:
    def __init__(self, backend: NativeBackend, ops: Sequence[Op]) -> None:
        self._backend = backend
        self._sources = ops
        self._ops = (library.Op * len(ops))(*(describe(op, backend.weights) for op in ops))
        self._width = width_of(ops[0])
        self._blocks = 0
        self._slices: dict[range | None, _Slice] = {}
        self._parts: dict[tuple[int, Part], tuple[library.Program, int, int]] = {}
        head_bytes = backend.engine.library.midspan_cache_head_bytes
        self._layer_bytes = [op.kv_heads * head_bytes(backend.kv_format, op) for op in self._ops]
        self.layers = sum(isinstance(op, Attending) for op in ops)
        self.block_bytes: int = sum(self._layer_bytes)
        self.step_bytes = sum(backend.weights.size(backend.weights.matrix(linear)) for linear in multiplied(ops))

    def allocate(self, blocks: int) -> None:
        # A block's layers lie together, so that only the blocks in use take memory.
        self._cache = Pages(blocks * self.block_bytes, huge=self.block_bytes >= HUGE_PAGE // 8)
        address = self._cache.address
        for op, size in zip(self._ops, self._layer_bytes, strict=True):
            op.cache = address
            address += size
        self._blocks = blocks
        self._slices.clear()
        self._parts.clear()

    def block(self, number: int) -> list[torch.Tensor]:
        size = self.block_bytes
        return [torch.frombuffer(self._cache.view, dtype=torch.uint8, offset=number * size, count=size)] if size else []

    def _program(self, ops: range, taken: torch.dtype, given: torch.dtype) -> library.Program:
        backend = self._backend
        return library.Program(
            *(ctypes.pointer(self._ops[ops.start]), len(ops), self._width, self._blocks),
            *(backend.dtype == torch.float32, self.block_bytes, backend.kv_format, FORMATS[taken], FORMATS[given]),
        )

    def _slice(self, layers: range | None) -> _Slice:
        backend, chosen = self._backend, ops_of(self._sources, layers)
        first, last = self._sources[chosen[0]], self._sources[chosen[-1]]
        taken = backend.carry_dtype if chosen.start else backend.dtype
        given = backend.carry_dtype if chosen.stop < len(self._ops) or isinstance(last, Logits) else backend.dtype
        program = self._program(chosen, taken, given)
        narrows = any(self._ops[index].narrow for index in chosen)
        width = last.table.weight.shape[0] if isinstance(last, Logits) else self._width
        sources = self._sources[chosen.start : chosen.stop]
        return _Slice(program, sources, narrows, None if isinstance(first, Embed) else taken, given, width)

    def run(
        self,
        batch: Batch,
        inputs: Sequence[int] | torch.Tensor,
        out: torch.Tensor,
        layers: range | None = None,
        taps: Taps | None = None,
    ) -> int:
        part = self._slices.get(layers) or self._slices.setdefault(layers, self._slice(layers))
        words = _words(batch)
        if part.input_dtype is None:
            tokens = array("i", inputs)
            source, rows = tokens.buffer_info()
        else:
            assert isinstance(inputs, torch.Tensor)
            source, rows = inputs.data_ptr(), inputs.shape[0]
            _require(inputs, part.input_dtype, rows, self._width)
        kept = min(sum(chunk.sampled for chunk in batch), rows) if part.narrows else rows
        _require(out, part.output_dtype, kept, part.output_width)
        engine = self._backend.engine
        arguments = engine.handle, part.program, words.buffer_info()[0], len(batch), rows, source, out.data_ptr()
        if not taps:
            return checked(engine.library.midspan_run(*arguments, None, None))
        ends, states = (ctypes.c_int64 * len(part.sources))(), None
        if taps.states is not None:
            last = part.sources[-1]
            _require(
                taps.states, torch.float32, rows if isinstance(last, Logits) and last.narrow else kept, self._width
            )
            states = taps.states.data_ptr()
        written = checked(engine.library.midspan_run(*arguments, ends, states))
        taps.note_ends(part.sources, list(ends))
        return written

    def part(
        self, index: int, part: Part, rows: torch.Tensor, batch: Batch = (), picks: torch.Tensor | None = None
    ) -> torch.Tensor:
        if (index, part) not in self._parts:
            program = self._program(range(index, index + 1), torch.float32, torch.float32)
            self._parts[index, part] = program, *part_widths(self._sources[index], part)
        (program, taken, given), count, words = self._parts[index, part], rows.shape[0], _words(batch)
        _require(rows, torch.float32, count, taken)
        if part == Part.ROUTED:
            assert picks is not None
            _require(picks, torch.float32, count, 2 * self._ops[index].routing.chosen)
        out, engine = torch.empty(count, given, dtype=torch.float32), self._backend.engine
        tensors = rows.data_ptr(), None if picks is None else picks.data_ptr(), out.data_ptr()
        if count:
            call = engine.library.midspan_part
            checked(call(engine.handle, program, part, words.buffer_info()[0], len(batch), count, *tensors))
        return out


def _words(batch: Batch) -> "array[int]":
    words = array("i")
    for chunk in batch:
        words.extend(
            (chunk.start, chunk.rows, chunk.sampled, -1 if chunk.source is None else chunk.source, len(chunk.blocks))
        )
        words.extend(chunk.blocks)
    return words


def _require(tensor: torch.Tensor, dtype: torch.dtype, rows: int, width: int) -> None:
    """The library takes bare addresses, so a wrong tensor must stop here."""
    shape = tensor.shape
    if tensor.dtype != dtype or len(shape) != 2 or shape[0] < rows or shape[1] != width or not tensor.is_contiguous():
        raise ValueError(f"expected a contiguous [{rows}, {width}] of {dtype}, not {list(shape)} of {tensor.dtype}")
