"""Small runs that between them use every op, every part and every way to call a program."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import torch

from midspan.doctor import specimens
from midspan.doctor.specimens import AnyOp, on_a_grid, with_weights
from midspan.kernels.batch import ELSEWHERE, Batch, Chunk, branch, sampled_rows
from midspan.kernels.ops import (
    Attending,
    Attention,
    Backend,
    Embed,
    Experts,
    GatedMlp,
    LocalProgram,
    Logits,
    Op,
    Part,
    Taps,
    part_widths,
)
from midspan.kernels.reference import ReferenceBackend

Results: TypeAlias = Iterator[tuple[str, torch.Tensor]]
"""Named rows, in float32 on the host."""
Trial: TypeAlias = Callable[[Backend], Results]
"""It draws its inputs from torch's generator, the same for every back end."""

WIDTH, VOCABULARY, BLOCKS = 256, 515, 12
TABLES = array("i", [7, 2, 5, 0]), array("i", [3, 8]), array("i", [6])
SPARE = 9


def every_trial(stored: torch.dtype, like: Attention | None = None) -> Iterator[tuple[str, Trial]]:
    """Heads have real models' sizes, since those decide which kernel runs. `like` adds the served model's own."""
    torch.manual_seed(0)
    table = specimens.linear(VOCABULARY, WIDTH, stored)
    yield "embed", partial(_embed, _gridded(Embed(table)))
    yield "logits", partial(_logits, _gridded(Logits(specimens.norm(WIDTH), table)))
    yield "mlp", partial(_mlp, _gridded(specimens.mlp(WIDTH, 352, stored)))
    yield "mlp, odd and biased", partial(_mlp, _gridded(specimens.mlp(WIDTH, 75, stored, bias=True)))
    windowed = replace(specimens.attention(WIDTH, 3, 1, 64, stored), window=40)
    attentions: dict[str, Attending] = {
        "attention": specimens.attention(WIDTH, 2, 2, 128, stored),
        "attention, windowed": replace(windowed, query_norm=specimens.norm(64), key_norm=specimens.norm(64)),
        "attention, odd and biased": specimens.attention(WIDTH, 1, 3, 40, stored, bias=True),
        "latent attention": specimens.latent(WIDTH, 4, 512, 128, 64, 128, dtype=stored),
        "latent attention, low rank": specimens.latent(WIDTH, 3, 96, 32, 16, 32, 64, stored, bias=True),
    }
    if like:
        sizes = like.kv_heads, like.heads // like.kv_heads, like.head_dim
        attentions["attention, the model's heads"] = specimens.attention(WIDTH, *sizes, stored)
    for name, op in attentions.items():
        yield name, partial(_attention, _gridded(op))
    for number, routing in enumerate(specimens.ROUTINGS):
        mixture = specimens.experts(WIDTH, 64, 16, 3, routing, 96 * (number % 2), number == 1, stored)
        yield f"experts, {routing}", partial(_experts, _gridded(mixture))
    layers = [(specimens.attention(WIDTH, 1, 2, 64, stored), specimens.mlp(WIDTH, 64, stored)) for _ in range(3)]
    stage: list[Op] = [op for one, other in layers for op in (_gridded(one), _gridded(other))]
    yield "slices", partial(_slices, stage)
    yield "block copies", partial(_blocks, [stage[0], _gridded(attentions["latent attention"])])


def _gridded(op: AnyOp) -> AnyOp:
    return with_weights(op, on_a_grid)


def _rows(count: int, width: int = WIDTH, size: float = 0.125) -> torch.Tensor:
    """Every dtype holds them. They are small, so that rounding the residual hides nothing of what is added to it."""
    return (size * torch.randn(count, width)).bfloat16().half().float()


def _compiled(backend: Backend, *ops: Op) -> LocalProgram:
    program = backend.compile(ops)
    program.allocate(BLOCKS)
    return program


def _run(
    backend: Backend, program: LocalProgram, batch: Batch, rows: torch.Tensor, logits: bool = False
) -> torch.Tensor:
    width, dtype = (VOCABULARY, torch.float32) if logits else (WIDTH, backend.dtype)
    out = torch.zeros(len(rows), width, dtype=dtype, device=backend.device)
    return out[: program.run(batch, rows.to(backend.device, backend.dtype), out)].float().cpu()


def _part(
    backend: Backend,
    program: LocalProgram,
    part: Part,
    rows: torch.Tensor,
    batch: Batch = (),
    picks: torch.Tensor | None = None,
) -> torch.Tensor:
    picks = None if picks is None else picks.to(backend.device)
    return program.part(0, part, rows.to(backend.device, backend.carry_dtype), batch, picks).float().cpu().clone()


def _plain_parts(backend: Backend, program: LocalProgram, rows: torch.Tensor, batch: Batch = ()) -> Results:
    yield "NORM", _part(backend, program, Part.NORM, rows)
    yield "WHOLE", _part(backend, program, Part.WHOLE, rows, batch)
    yield "NORMED", _part(backend, program, Part.NORMED, 8 * rows, batch)


def _embed(op: Embed, backend: Backend) -> Results:
    tokens = [0, VOCABULARY - 1, *torch.randint(VOCABULARY, (40,)).tolist()]
    out = torch.zeros(len(tokens), WIDTH, dtype=backend.dtype, device=backend.device)
    backend.compile([op]).run([], tokens, out)
    yield "rows", out.float().cpu()


def _logits(op: Logits, backend: Backend) -> Results:
    program, rows = _compiled(backend, op), _rows(35)
    yield "prefill", _run(backend, program, [], rows, logits=True)
    yield "decode", _run(backend, program, [], rows[:1], logits=True)
    yield from _plain_parts(backend, program, rows)
    out, states = (torch.zeros(len(rows), width, device=backend.device) for width in (VOCABULARY, WIDTH))
    batch, narrow = (
        [Chunk(0, 30, 2, TABLES[0]), Chunk(0, 5, 1, TABLES[1])],
        _compiled(backend, replace(op, narrow=True)),
    )
    count = narrow.run(batch, rows.to(backend.device, backend.dtype), out, taps=Taps(states))
    yield "sampled rows", out[:count].cpu()
    yield "states", states.cpu()


def _mlp(op: GatedMlp, backend: Backend) -> Results:
    program, rows = _compiled(backend, op), _rows(70)
    for name, count in ("prefill", 70), ("decode", 1), ("several decodes", 5):
        yield name, _run(backend, program, [], rows[:count]) - rows[:count]
    yield from _plain_parts(backend, program, rows)


def _attention(op: Attending, backend: Backend) -> Results:
    program, done = _compiled(backend, op), [0, 0, 0]
    steps = {"prefill": (70, 31, 0), "decode": (1, 1, 1), "mixed": (27, 1, 4), "lone decode": (1, 0, 0)}
    # A back end that recorded the first decode replays it here, for other lengths and other blocks.
    steps["a later decode"] = 1, 1, 1
    for name, counts in steps.items():
        batch = [Chunk(start, rows, 1, table) for start, rows, table in zip(done, counts, TABLES, strict=True) if rows]
        done = [start + rows for start, rows in zip(done, counts, strict=True)]
        yield name, _run(backend, program, batch, rows := _rows(sum(counts))) - rows
    batch, rows = [Chunk(0, 40, 2, TABLES[0]), Chunk(0, 3, 0, TABLES[2]), Chunk(0, 9, 1, TABLES[1])], _rows(52)
    narrow = _compiled(backend, replace(op, narrow=True))
    yield "sampled rows", _run(backend, narrow, batch, rows) - rows[sampled_rows(batch)]
    yield from _plain_parts(backend, program, rows, batch)
    for part in (Part.OPEN, Part.CLOSE):
        yield part.name, _part(backend, program, part, _rows(20, part_widths(op, part)[0], 1))
    # As one of two ranks that hold a sequence's blocks by turns. Its first rows see nothing.
    table, width = array("i", [ELSEWHERE, 4, ELSEWHERE, 1]), part_widths(op, Part.ATTEND)[0]
    cuts = pairwise([0, 1, 50, 51, 70, 71, 100, 101])
    opened = [(Chunk(start, end - start, 1, table), _rows(end - start, width, 1)) for start, end in cuts]
    heads = torch.cat([_part(backend, program, Part.ATTEND, rows, [chunk]) for chunk, rows in opened])
    heads = heads.unflatten(1, (op.heads, -1))
    yield "ATTEND", heads[..., :-1].flatten(1)
    yield "ATTEND's log-sum-exp", heads[..., -1]


def _experts(op: Experts, backend: Backend) -> Results:
    program, rows = _compiled(backend, op), _clear_of_ties(op, _rows(160))[:40]
    yield "prefill", _run(backend, program, [], rows) - rows
    yield "decode", _run(backend, program, [], rows[:1]) - rows[:1]
    yield from _plain_parts(backend, program, rows)
    yield "ROUTE", _by_expert(op, _part(backend, program, Part.ROUTE, 8 * rows))
    count = op.routing.chosen
    picks = torch.cat([torch.rand(len(rows), len(op.gates)).argsort(1)[:, :count], torch.rand(len(rows), count)], 1)
    yield "ROUTED", _part(backend, program, Part.ROUTED, 8 * rows, picks=picks)
    # As a rank with some of the experts, which are weights of its own.
    some = replace(op, gates=op.gates[4:12], ups=op.ups[4:12], downs=op.downs[4:12], first=4)
    held = _compiled(backend, with_weights(some, lambda matrix: matrix.weight.read()))
    yield "ROUTED on a rank", _part(backend, held, Part.ROUTED, 8 * rows, picks=picks)
    if op.shared:
        yield "SHARED", _part(backend, program, Part.SHARED, 8 * rows)


def _by_expert(op: Experts, picks: torch.Tensor) -> torch.Tensor:
    """Their order means nothing."""
    numbers, weights = picks.chunk(2, 1)
    return torch.zeros(len(picks), op.router.weight.shape[0]).scatter_add(1, numbers.long(), weights)


def _clear_of_ties(op: Experts, rows: torch.Tensor) -> torch.Tensor:
    """The rows whose picks survive far more noise than rounding makes, since a near tie may fall either way."""
    program = ReferenceBackend(torch.device("cpu"), torch.float32).compile([op])
    clear = torch.ones(len(rows), dtype=torch.bool)
    for normed in (program.part(0, Part.NORM, rows), 8 * rows):
        noisy = normed * (1 + 0.02 * torch.randn(16, *normed.shape))
        picked = _by_expert(op, program.part(0, Part.ROUTE, noisy.flatten(0, 1))).unflatten(0, (16, -1)) > 0
        clear &= (picked == picked[0]).all(2).all(0)
    return rows[clear]


def _slices(stage: Sequence[Op], backend: Backend) -> Results:
    program, batch, rows = _compiled(backend, *stage), [Chunk(0, 40, 1, TABLES[0])], _rows(40)
    yield "whole", _run(backend, program, batch, rows)
    # As from a link whose frames are on the host.
    rows = _rows(40).to(backend.dtype)
    program.run(batch, rows, out := torch.zeros_like(rows))
    yield "from and to the host", out.float()
    rows = _rows(40).to(backend.device, backend.dtype)
    carry, out = torch.zeros_like(rows, dtype=backend.carry_dtype), torch.zeros_like(rows)
    for layer, (source, target) in enumerate(pairwise([rows, carry, carry, out])):
        program.run(batch, source, target, range(layer, layer + 1))
    yield "a layer at a time", out.float().cpu()


def _blocks(stage: Sequence[Op], backend: Backend) -> Results:
    program = _compiled(backend, *stage)
    _run(backend, program, [Chunk(0, 40, 0, array("i", [2, 4]))], _rows(40))
    for source, target in zip(program.block(2), program.block(5), strict=True):
        target.copy_(source.cpu())  # By way of the host, as to the second tier and back.
        source.zero_()
    table = array("i", [5, 4])
    yield "a moved block", _run(backend, program, [Chunk(40, 1, 1, table)], _rows(1))
    yield "a branch", _run(backend, program, [Chunk(41, 3, 3, table), branch(table, 42, SPARE)], _rows(4))
    yield "after a branch", _run(backend, program, [Chunk(44, 1, 1, table)], _rows(1))
