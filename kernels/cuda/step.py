"""A batch as the kernels read it: tables of int32, made once a step and sent to the card in one copy."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch

from midspan.kernels.batch import BLOCK_TOKENS, ELSEWHERE, Batch, narrowed, sampled_rows

SHORT_SPAN = 16
"""Where no span is longer, each row attends by itself, so that launches depend on the number of rows alone."""
TILE_ROWS = 128
BUCKETS = 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128
"""The sizes to which such a batch is padded."""


@dataclass
class CudaInputs:
    """A padding row has no slot and sees no token."""

    batch: Batch
    rows: int
    """Without the padding."""
    tile_rows: int
    context: int
    """The longest."""
    places: torch.Tensor
    """For each row: its position, and its slot or a negative number."""
    tiles: torch.Tensor
    """For each run of a span's rows: the first, their count, the first's position, and the start of its `blocks`."""
    copies: torch.Tensor
    """For each branch: the source block, its own, and how many tokens it inherits."""
    kept: torch.Tensor
    """The sampled rows."""
    blocks: torch.Tensor
    tokens: torch.Tensor
    narrowed: "CudaInputs | None"
    """Of the sampled rows alone, if an op narrows."""


class _Tables(NamedTuple):
    batch: Batch
    rows: int
    tile_rows: int
    context: int
    sections: tuple[list[int], ...]
    """Those of a Step, from `places` to `kept`."""


class Packed:
    """A step on the host."""

    def __init__(self, batch: Batch, tokens: Sequence[int] = (), narrows: bool = False, bucket: int = 0) -> None:
        starts = list(accumulate((len(chunk.blocks) for chunk in batch), initial=0))
        self._tables = [_tables(batch, starts, bucket)]
        if narrows:
            starts = [start for start, chunk in zip(starts, batch, strict=False) if chunk.sampled]
            self._tables.append(_tables(narrowed(batch), starts, bucket if starts else 0))
        sections = [_padded(list(tokens), [0], bucket), *(part for one in self._tables for part in one.sections)]
        self.shape = tuple(map(len, sections))
        """Padded steps of one shape make the same launches."""
        words = array("i")
        for section in sections:
            # Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
            words.extend(section + [0] * (-len(section) % 4))
        for chunk in batch:
            words.extend(chunk.blocks)
        words.append(0)  # torch takes no empty buffer.
        self.words = torch.frombuffer(words, dtype=torch.int32)

    def at(self, words: torch.Tensor) -> CudaInputs:
        """The step, in a copy of its words."""
        tokens, *sections, blocks = self._split(words)
        step = None
        for index, (batch, rows, tile_rows, context, _) in reversed(list(enumerate(self._tables))):
            places, tiles, copies, kept = sections[4 * index : 4 * index + 4]
            shaped = places.view(-1, 2), tiles.view(-1, 4), copies.view(-1, 3)
            step = CudaInputs(batch, rows, tile_rows, context, *shaped, kept, blocks, tokens, step)
        assert step
        return step

    def _split(self, words: torch.Tensor) -> Iterator[torch.Tensor]:
        start = 0
        for size in self.shape:
            yield words[start : start + size]
            start += size + -size % 4
        yield words[start:]


def bucket_for(batch: Batch) -> int:
    """0 unless it is like a decode step."""
    rows = sum(chunk.rows for chunk in batch)
    return next((size for size in BUCKETS if size >= rows), 0) if batch and _tile_rows(batch) == 1 else 0


def _tile_rows(batch: Batch) -> int:
    return 1 if all(chunk.rows <= SHORT_SPAN for chunk in batch) else TILE_ROWS


def _tables(batch: Batch, starts: Sequence[int], bucket: int) -> _Tables:
    places: list[int] = []
    tiles: list[int] = []
    copies: list[int] = []
    rows, tile_rows = 0, _tile_rows(batch)
    for chunk, start in zip(batch, starts, strict=False):
        for position in range(chunk.start, chunk.start + chunk.rows):
            places += position, chunk.blocks[position // BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS
        for first in range(0, chunk.rows, tile_rows):
            tiles += rows + first, min(tile_rows, chunk.rows - first), chunk.start + first, start
        if chunk.source is not None and (own := chunk.blocks[chunk.start // BLOCK_TOKENS]) != ELSEWHERE:
            copies += chunk.source, own, chunk.start % BLOCK_TOKENS
        rows += chunk.rows
    for row in range(rows, bucket):
        places += 0, ELSEWHERE
        tiles += row, 1, -1, 0
    sections = places, tiles, _padded(copies, [0, 0, 0], bucket), _padded(sampled_rows(batch), [0], bucket)
    return _Tables(batch, rows, tile_rows, max((chunk.start + chunk.rows for chunk in batch), default=0), sections)


def _padded(entries: list[int], blank: list[int], bucket: int) -> list[int]:
    """A table that is empty stays so, and its kernel is not launched."""
    return entries and entries + blank * (bucket - len(entries) // len(blank))
