"""The pieces of an op that ranks run add up to the op."""

from array import array
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_ops import ROUTINGS, attention, experts, latent, linear, mlp, norm, run, run_op, run_steps

from midspan.kernels.batch import ELSEWHERE, Chunk
from midspan.kernels.native import library
from midspan.kernels.native.backend import NativeBackend
from midspan.kernels.ops import Logits, Part, Taps
from midspan.kernels.reference import ReferenceBackend
from midspan.shared.distributed.sharding import shard
from midspan.shared.split.parallel_layout import ParallelLayout

WIDTH = 40
REFERENCE = ReferenceBackend(torch.device("cpu"), torch.float32)
ATTENTIONS = {
    "grouped": lambda: attention(WIDTH, 2, 3, 34, bias=True),
    "windowed": lambda: replace(attention(WIDTH, 3, 2, 8), window=40, query_norm=norm(8), key_norm=norm(8)),
    "latent": lambda: latent(WIDTH, 6, 36, 9, 6, 7, 12, bias=True),
}
OPS = ATTENTIONS | {
    "mlp": lambda: mlp(WIDTH, 170, bias=True),
    "experts": lambda: experts(WIDTH, 70, shared=9, gated=True),
}
few = settings(max_examples=8)


@pytest.fixture(scope="module", params=["reference", *library.instruction_sets(library.load())])
def backend(request):
    if request.param == "reference":
        return ReferenceBackend(torch.device("cpu"), torch.float32)
    return NativeBackend(library.Engine(library.load(), 2, request.param), torch.float32)


def compiled(backend, op):
    program = backend.compile([op])
    program.allocate(4)
    return program


def assert_adds(added, op, hidden):
    (whole,) = run_steps(REFERENCE, [op], [hidden], [[len(hidden)]])
    torch.testing.assert_close(hidden + added, whole, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", OPS)
@few
@given(st.integers(1, 6), st.integers(1, 70))
def test_tensor_parallel_shards_sum_to_the_op(backend, kind, ranks, rows):
    torch.manual_seed(0)
    op, hidden, batch = OPS[kind](), torch.randn(rows, WIDTH), [Chunk(0, rows, 1, array("i", [2, 0, 1]))]
    programs = [compiled(backend, shard(op, ParallelLayout(tp=ranks), rank)) for rank in range(ranks)]
    assert_adds(sum(one.part(0, Part.WHOLE, hidden, batch) for one in programs), op, hidden)
    normed = programs[0].part(0, Part.NORM, hidden)
    assert_adds(sum(one.part(0, Part.NORMED, normed, batch) for one in programs), op, hidden)


@pytest.mark.parametrize("kind", ATTENTIONS)
@few
@given(st.lists(st.integers(0, 2), min_size=4, max_size=4), st.lists(st.integers(1, 42), min_size=1, max_size=3))
def test_attention_over_scattered_blocks_merges_to_the_op(backend, kind, holders, steps):
    torch.manual_seed(0)
    op, hidden, start, added = ATTENTIONS[kind](), torch.randn(sum(steps), WIDTH), 0, []
    programs = [compiled(backend, op) for _ in range(3)]
    tables = [array("i", [3 - at if one == rank else ELSEWHERE for at, one in enumerate(holders)]) for rank in range(3)]
    for rows in hidden.split(steps):
        opened = programs[0].part(0, Part.OPEN, programs[0].part(0, Part.NORM, rows))
        heads = torch.stack(
            [
                program.part(0, Part.ATTEND, opened, [Chunk(start, len(rows), 1, table)])
                for program, table in zip(programs, tables, strict=True)
            ]
        ).unflatten(2, (op.heads, -1))
        added.append(programs[0].part(0, Part.CLOSE, (heads[..., :-1] * heads[..., -1:].softmax(0)).sum(0).flatten(1)))
        start += len(rows)
    assert_adds(torch.cat(added), op, hidden)


@few
@given(st.integers(2, 8), st.integers(1, 40), st.sampled_from(list(ROUTINGS)))
def test_experts_spread_over_ranks_sum_to_the_op(backend, ranks, rows, routing):
    torch.manual_seed(0)
    op, hidden = experts(WIDTH, 50, routing=routing, shared=20, gated=True), torch.randn(rows, WIDTH)
    programs = [compiled(backend, shard(op, ParallelLayout(dp=ranks, ep=ranks), rank)) for rank in range(ranks)]
    picks = programs[0].part(0, Part.ROUTE, normed := programs[0].part(0, Part.NORM, hidden))
    routed = sum(one.part(0, Part.ROUTED, normed, picks=picks) for one in programs)
    assert_adds(routed + programs[-1].part(0, Part.SHARED, normed), op, hidden)
    assert programs[0].part(0, Part.ROUTE, normed[:0]).shape == (0, 6)


def test_narrow_logits_score_the_sampled_rows_and_give_every_state(backend):
    torch.manual_seed(0)
    op, hidden, states = Logits(norm(WIDTH), linear(50, WIDTH)), torch.randn(9, WIDTH), torch.empty(9, WIDTH)
    batch = [Chunk(0, rows, sampled, array("i", [at])) for at, (rows, sampled) in enumerate([(4, 2), (2, 0), (3, 1)])]
    program, expected = compiled(backend, replace(op, narrow=True)), run_op(REFERENCE, op, hidden)
    torch.testing.assert_close(run(backend, program, batch, hidden, 50), expected[[2, 3, 8]], atol=1e-4, rtol=1e-4)
    program.run(batch, hidden, torch.empty(3, 50), taps=Taps(states))
    torch.testing.assert_close(states @ op.table.weight.tensor.T, expected, atol=1e-4, rtol=1e-4)
