"""What a back end lacks runs in torch, by name. Nothing is dropped."""

import sys
from array import array
from dataclasses import dataclass, replace

import pytest
import torch
from cards import cuda_backend, kernels_running
from random_graphs import attention, chain, linear, mlp, norm, run_graph, run_steps
from torch_npu_stand_in import stand_in

from midspan.kernels.ascend.backend import AscendBackend
from midspan.kernels.batch import Chunk
from midspan.kernels.fusion import understands
from midspan.kernels.native import library
from midspan.kernels.native.backend import NativeBackend
from midspan.kernels.primitives import Attend, CacheSpec, RmsNorm, SoftCap
from midspan.kernels.reference.backend import ReferenceBackend

WIDTH = 32
CPU = torch.device("cpu")
CLOSE = {"atol": 2e-4, "rtol": 2e-4}


def native():
    return NativeBackend(library.Engine(library.load(), 1), torch.float32)


@pytest.fixture(params=["native", "cuda", "ascend"])
def backend(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setitem(sys.modules, "torch_npu", stand_in())
    if request.param != "cuda":
        yield native() if request.param == "native" else AscendBackend(CPU, torch.float32, "none")
        return
    with kernels_running():
        yield cuda_backend()


@dataclass(frozen=True)
class NegatedNorm(RmsNorm):
    """As if a later family had needed one more option."""

    negated: bool = False


def test_a_primitive_without_a_kernel_runs_in_torch_between_the_others(backend):
    graphs = [attention(WIDTH, 1, 2, 16), chain(WIDTH, SoftCap(0.5)), attention(WIDTH, 1, 2, 16, sampled_only=True)]
    sequences, steps = [torch.randn(6, WIDTH)], [[5], [1]]
    expected = run_steps(ReferenceBackend(CPU, torch.float32), graphs, sequences, steps)
    assert "torch" not in backend.name
    torch.testing.assert_close(run_steps(backend, graphs, sequences, steps), expected, **CLOSE)
    assert "soft_cap in torch" in backend.name


def test_an_option_that_a_back_end_does_not_know_is_obeyed_by_torch(backend, monkeypatch):
    plain = ReferenceBackend.rms_norm
    monkeypatch.setattr(ReferenceBackend, "rms_norm", lambda self, op, *rest: -plain(self, op, *rest))
    own, matrix, hidden = norm(WIDTH), linear(WIDTH, WIDTH), torch.randn(1, WIDTH)
    actual = run_graph(backend, chain(WIDTH, NegatedNorm(**vars(own), negated=True), matrix), hidden)
    torch.testing.assert_close(actual, -run_graph(native(), chain(WIDTH, own, matrix), hidden), **CLOSE)
    assert "rms_norm in torch" in backend.name


def test_an_option_counts_only_where_it_is_used_and_also_within_a_cache_spec():
    options = {Attend: "cache heads scale", CacheSpec: "name kv_heads head_dim"}
    op = Attend(CacheSpec("kv", 1, 8), 2, 1.0)
    assert understands(op, options)
    assert not understands(replace(op, partial=True), options)
    assert not understands(replace(op, cache=replace(op.cache, window=4)), options)


def test_heads_too_wide_for_the_native_kernels_keep_their_kv_in_torch():
    torch.manual_seed(0)
    backend, graphs = native(), [attention(WIDTH, 1, 2, 8), attention(WIDTH, 1, 1, 640), mlp(WIDTH, 9)]
    sequences, steps = [torch.randn(40, WIDTH)], [[39], [1]]
    expected = run_steps(ReferenceBackend(CPU, torch.float32), graphs, sequences, steps)
    torch.testing.assert_close(run_steps(backend, graphs, sequences, steps), expected, **CLOSE)
    assert "attend, rope, write_kv in torch" in backend.name
    program = backend.compile(graphs)
    program.allocate(1)
    assert sum(map(len, program.block(0))) == program.block_bytes == 2 * 32 * 4 * (32 + 640)
    with pytest.raises(ValueError, match="outside the KV cache"):
        program.forward([Chunk(0, 1, 1, array("i", [1]))], sequences[0][:1])


def test_a_stage_of_known_primitives_is_one_native_call():
    graphs = [attention(WIDTH, 1, 2, 8, qk_norm=True, sampled_only=True), mlp(WIDTH, 9, post_norm=True)]
    assert len(native().compile(graphs).whole.calls) == 1
