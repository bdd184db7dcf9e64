"""What all the layers of a step need to know of its batch. It is worked out on the host, and sent over once."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import torch

from midspan.kernels.batch import BLOCK_TOKENS, ELSEWHERE, Batch, Chunk, blocks_for
from midspan.kernels.ops import Rotary

LATENT_PAGE = 16
"""Latent attention takes pages of 16 or 128 tokens, so a block is two. It takes as many rows of a sequence at most."""
FEW_ROWS = 8
"""Up to so many, each row reads the cache where it lies. More make it worth copying their context out."""
LONGEST_CONTEXT = 262144
MAX_PIECES = 65536

Key: TypeAlias = tuple[tuple[int, int, bytes, int | None], ...]


def key_of(batch: Batch) -> Key:
    """By value, since a sequence's block table is changed in place."""
    return tuple((chunk.start, chunk.rows, chunk.blocks.tobytes(), chunk.source) for chunk in batch)


class Write(NamedTuple):
    copies: list[tuple[int, int]]
    """Blocks to copy first: from, to."""
    rows: torch.Tensor | slice
    slots: torch.Tensor


class Paged(NamedTuple):
    """One call that reads the cache in place, for pieces that have the same number of rows."""

    rows: torch.Tensor | slice
    table: torch.Tensor
    lengths: list[int]
    hidden: torch.Tensor | None
    """The tokens before a window, in the page where it starts."""


class Gathered(NamedTuple):
    """One call for a span, on a copy of its context."""

    rows: slice
    slots: torch.Tensor
    hidden: torch.Tensor | None
    """[1, 1, rows, tokens], or None if it is plainly causal."""
    blind: torch.Tensor | None
    """The rows that see no token."""


class _Piece(NamedTuple):
    rows: range
    pages: list[int]
    length: int
    skipped: int


class AscendInputs:
    def __init__(self, key: Key, device: torch.device, dtype: torch.dtype) -> None:
        chunks = [Chunk(start, rows, 0, array("i", blocks), source) for start, rows, blocks, source in key]
        self._spans = list(zip(accumulate((chunk.rows for chunk in chunks), initial=0), chunks, strict=False))
        """Each after its first row."""
        self._device, self._dtype = device, dtype
        self._turns: dict[Rotary, tuple[torch.Tensor, ...]] = {}
        self._calls: dict[tuple[int, int, bool], list[Paged | Gathered] | None] = {}

    def turns(self, rotary: Rotary) -> tuple[torch.Tensor, ...]:
        """Cosines and sines, [1, rows, 1, dimensions], without the scale: the op wants them within [-1, 1]."""
        if rotary not in self._turns:
            positions = [at for _, chunk in self._spans for at in range(chunk.start, chunk.start + chunk.rows)]
            angles = torch.tensor(positions).float()[None, :, None, None] * torch.tensor(2 * rotary.frequencies)
            self._turns[rotary] = torch.stack([angles.cos(), angles.sin()]).to(self._device, self._dtype).unbind()
        return self._turns[rotary]

    @cached_property
    def writes(self) -> list[Write]:
        """The branches come second, since they copy what the others have written."""
        writes = []
        for branching in (False, True):
            copies, rows, slots = [], [], []
            for first, chunk in (one for one in self._spans if (one[1].source is not None) == branching):
                for row, position in enumerate(range(chunk.start, chunk.start + chunk.rows), first):
                    if (block := chunk.blocks[position // BLOCK_TOKENS]) != ELSEWHERE:
                        copies += [(chunk.source, block)] if chunk.source is not None and row == first else []
                        rows.append(row)
                        slots.append([block * BLOCK_TOKENS + position % BLOCK_TOKENS])
            if rows:
                writes.append(Write(copies, self._index(rows), torch.tensor(slots, device=self._device)))
        return writes

    @cached_property
    def renumbered(self) -> tuple[torch.Tensor, Batch]:
        """The blocks that it reads, and the batch as it would read a copy of just those."""
        tables = [chunk.blocks[: blocks_for(chunk.start + chunk.rows)] for _, chunk in self._spans]
        blocks = sorted({block for table in tables for block in table} - {ELSEWHERE})
        numbers = {block: number for number, block in enumerate(blocks)} | {ELSEWHERE: ELSEWHERE}
        batch = [
            Chunk(chunk.start, chunk.rows, 0, array("i", [numbers[block] for block in table]))
            for (_, chunk), table in zip(self._spans, tables, strict=True)
        ]
        return torch.tensor(blocks or [0], device=self._device), batch

    def calls(self, window: int, pages: int, latent: bool) -> list[Paged | Gathered] | None:
        """Those that attend for every row that sees a token, if a call may be given so many pages. None if none can."""
        if (key := (window, pages, latent)) not in self._calls:
            self._calls[key] = self._plan(*key)
        return self._calls[key]

    def _plan(self, window: int, pages: int, latent: bool) -> list[Paged | Gathered] | None:
        calls: list[Paged | Gathered] = []
        by_size: defaultdict[int, list[_Piece]] = defaultdict(list)
        for first, chunk in self._spans:
            if min(chunk.start + chunk.rows, window or LONGEST_CONTEXT + 1) > LONGEST_CONTEXT - BLOCK_TOKENS:
                return None
            paged = latent or chunk.rows <= FEW_ROWS
            pieces = [piece for piece in _pieces(first, chunk, window, latent) if piece.pages] if paged else []
            if paged and all(max(len(piece.pages) - 1, *piece.pages) < pages for piece in pieces):
                for piece in pieces:
                    by_size[len(piece.rows)].append(piece)
            elif latent:
                return None
            else:
                calls += self._gathered(first, chunk, window)
        return calls + [self._paged(run) for pieces in by_size.values() for run in _runs(pieces, pages)]

    def _paged(self, pieces: Sequence[_Piece]) -> Paged:
        width, hidden = max(len(piece.pages) for piece in pieces), None
        table = torch.tensor([piece.pages + [0] * (width - len(piece.pages)) for piece in pieces], dtype=torch.int32)
        if any(skipped := [piece.skipped for piece in pieces]):
            hidden = (torch.arange(width * BLOCK_TOKENS) < torch.tensor(skipped).view(-1, 1, 1, 1)).to(self._device)
        rows = self._index([row for piece in pieces for row in piece.rows])
        return Paged(rows, table.to(self._device), [piece.length for piece in pieces], hidden)

    def _gathered(self, first: int, chunk: Chunk, window: int) -> list[Gathered]:
        end, hidden, blind = chunk.start + chunk.rows, None, None
        positions = torch.arange(max(0, chunk.start + 1 - window) if window else 0, end)
        blocks = torch.tensor(chunk.blocks.tolist())[positions // BLOCK_TOKENS]
        if not (here := blocks != ELSEWHERE).any():
            return []
        if chunk.rows > 1 and (0 < window < end or not here.all()):
            back = torch.arange(chunk.start, end)[:, None] - positions[here]
            hidden = (back < 0) | (back >= (window or end))
            blind = unseeing.to(self._device) if (unseeing := hidden.all(1)).any() else None
            hidden = hidden[None, None].to(self._device)
        slots = (blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS)[here].to(self._device)
        return [Gathered(slice(first, first + chunk.rows), slots, hidden, blind)]

    def _index(self, rows: list[int]) -> torch.Tensor | slice:
        """Of rising rows. A slice costs the device nothing."""
        if rows[-1] - rows[0] == len(rows) - 1:
            return slice(rows[0], rows[-1] + 1)
        return torch.tensor(rows, device=self._device)


def _pieces(first: int, chunk: Chunk, window: int, latent: bool) -> Iterator[_Piece]:
    """Rows with the pages that they see, closed up where another rank has a block."""
    start, end, page = chunk.start, chunk.start + chunk.rows, LATENT_PAGE if latent else BLOCK_TOKENS
    while start < end:
        # Several rows are masked as the last tokens of their context, which they are only if their block is here.
        here = chunk.blocks[start // BLOCK_TOKENS] != ELSEWHERE
        stop = min(end, (start // page + 1) * page) if latent and here else start + 1
        oldest = max(0, stop - window) if window else 0
        blocks = chunk.blocks[oldest // BLOCK_TOKENS : blocks_for(stop)]
        pages = [block for block in blocks if block != ELSEWHERE]
        length = len(pages) * BLOCK_TOKENS - (-stop % BLOCK_TOKENS if here else 0)
        if latent:
            pages = [2 * block + half for block in pages for half in (0, 1)][: -(-length // page)]
        rows = range(first + start - chunk.start, first + stop - chunk.start)
        yield _Piece(rows, pages, length, oldest % BLOCK_TOKENS if blocks[0] != ELSEWHERE else 0)
        start = stop


def _runs(pieces: Sequence[_Piece], pages: int) -> Iterator[list[_Piece]]:
    """A call may not name more pages than the cache has, even if its pieces share them."""
    run: list[_Piece] = []
    named = 0
    for piece in pieces:
        if named + len(piece.pages) > pages or len(run) == MAX_PIECES:
            yield run
            run, named = [], 0
        run.append(piece)
        named += len(piece.pages)
    yield run
