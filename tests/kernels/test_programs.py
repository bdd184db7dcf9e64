"""Slices of a program and blocks of its cache, on both back ends."""

import time
from array import array
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_ops import attention, linear, mlp, norm, run

from midspan.kernels.batch import Chunk, branch
from midspan.kernels.native import library
from midspan.kernels.native.backend import NativeBackend
from midspan.kernels.ops import Embed, Logits, Taps
from midspan.kernels.reference import ReferenceBackend

WIDTH, LAYERS = 40, 4


@pytest.fixture(scope="module", params=["native", "reference"])
def backend(request):
    if request.param == "native":
        return NativeBackend(library.Engine(library.load(), 2), torch.bfloat16)
    return ReferenceBackend(torch.device("cpu"), torch.bfloat16)


def stage(backend, narrow=False):
    torch.manual_seed(0)
    layers = [(attention(WIDTH, 2, 2, 10, narrow=narrow and at == LAYERS - 1), mlp(WIDTH, 50)) for at in range(LAYERS)]
    program = backend.compile([op for layer in layers for op in layer])
    program.allocate(4)
    return program


@settings(max_examples=20)
@given(st.sets(st.integers(1, LAYERS - 1)), st.integers(1, 64), st.booleans())
def test_slicing_changes_no_bit(backend, cuts, rows, narrow):
    program, batch = stage(backend, narrow), [Chunk(0, rows, 1, array("i", [3, 1]))]
    hidden = torch.randn(rows, WIDTH).bfloat16()
    whole = run(backend, program, batch, hidden, WIDTH)
    carry, out = (torch.empty(rows, WIDTH, dtype=dtype) for dtype in (backend.carry_dtype, backend.dtype))
    for first, end in pairwise([0, *sorted(cuts), LAYERS]):
        count = program.run(batch, carry if first else hidden, out if end == LAYERS else carry, range(first, end))
    assert torch.equal(out[:count].float(), whole)


@pytest.mark.parametrize("sampled", [0, 3])
def test_taps_give_each_layers_own_time_and_the_states_behind_the_logits(backend, sampled):
    torch.manual_seed(0)
    layers = [(attention(WIDTH, 2, 2, 10, narrow=at == 2), mlp(WIDTH, 40_000 if at == 1 else 8)) for at in range(3)]
    table = linear(50, WIDTH)
    program = backend.compile([Embed(table), *(op for layer in layers for op in layer), Logits(norm(WIDTH), table)])
    program.allocate(2)
    batch, out, runs = [Chunk(0, 64, sampled, array("i", [0, 1]))], torch.empty(3, 50), []
    for _ in range(5):
        taps, began = Taps(torch.empty(3, WIDTH)), time.perf_counter_ns()
        assert program.run(batch, [7] * 64, out, taps=taps) == sampled
        assert len(taps.laps) == 5 and min(taps.laps) >= 0 and sum(taps.laps) <= time.perf_counter_ns() - began
        runs.append(taps.laps)
    assert torch.tensor(runs).amin(0).argmax() == 2, "the layer with 5,000 times the work"
    torch.testing.assert_close(taps.states[:sampled] @ table.weight.tensor.T, out[:sampled], atol=0.05, rtol=0.05)


@settings(max_examples=15)
@given(st.integers(1, 62), st.integers(1, 6))
def test_a_branch_gives_the_row_that_the_sequence_would_and_leaves_it_alone(backend, position, back):
    program, hidden, table = stage(backend), torch.randn(65, WIDTH).bfloat16(), array("i", [2, 0])
    start, other = max(0, position - back), torch.cat([hidden[:position], hidden[64:]])
    expected = run(backend, program, [Chunk(0, position + 1, 1, table)], other, WIDTH)[-1]
    whole = run(backend, program, [Chunk(0, 64, 1, table)], hidden[:64], WIDTH)
    batch = [Chunk(start, 63 - start, 1, table), branch(table, position, 3)]
    together = run(backend, program, batch, torch.cat([hidden[start:63], hidden[64:]]), WIDTH)
    after = run(backend, program, [Chunk(63, 1, 1, table)], hidden[63:64], WIDTH)
    exact = {"atol": 0, "rtol": 0} if isinstance(backend, NativeBackend) else {"atol": 0.15, "rtol": 0.05}
    torch.testing.assert_close(together[-1], expected, **exact)
    torch.testing.assert_close(torch.cat([together[:-1], after]), whole[start:], **exact)


def test_a_block_copied_to_another_place_holds_the_same_context(backend):
    program, hidden = stage(backend), torch.randn(33, WIDTH).bfloat16()
    run(backend, program, [Chunk(0, 32, 0, array("i", [2]))], hidden[:32], WIDTH)
    expected = run(backend, program, [Chunk(32, 1, 1, array("i", [2, 0]))], hidden[32:], WIDTH)
    assert sum(map(len, program.block(2))) == program.block_bytes
    for source, target in zip(program.block(2), program.block(3), strict=True):
        target.copy_(source)
        source.zero_()
    assert torch.equal(run(backend, program, [Chunk(32, 1, 1, array("i", [3, 0]))], hidden[32:], WIDTH), expected)
