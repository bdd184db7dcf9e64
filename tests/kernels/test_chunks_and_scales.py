"""What Llama 4 and Gemma 4 need of each back end: chunked attention, and scales on queries, experts and rows."""

import pytest
import torch
from cards import cuda_backend, kernels_running
from random_graphs import Held, attention, changed, experts, run_steps

from midspan.kernels.graph import GraphBuilder
from midspan.kernels.native.backend import NativeBackend
from midspan.kernels.primitives import Attend, QueryScale, Route, Scale, SigmoidGate
from midspan.kernels.reference.backend import ReferenceBackend

WIDTH = 32


def layer(chunk_size, window):
    torch.manual_seed(0)
    options = {"chunk_size": chunk_size, "query_scale": QueryScale(0.4, 9, offset=1)}
    rows = GraphBuilder(WIDTH)
    gated = rows.apply(SigmoidGate(by_largest=True), rows.input, rows.input)
    return [
        changed(attention(WIDTH, 1, 2, 8, window=window), Attend, **options),
        changed(experts(WIDTH, 32, 3, 2), Route, expert_scales=Held(torch.tensor([0.5, -1.0, 2.0]))),
        rows.finish(rows.apply(Scale(2.0, Held(torch.tensor([0.3]))), gated)),
    ]


def assert_agrees(backend, graphs, steps):
    sequences = [torch.randn(sum(rows), WIDTH) for rows in zip(*steps, strict=True)]
    expected = run_steps(ReferenceBackend(torch.device("cpu"), torch.float32), graphs, sequences, steps)
    torch.testing.assert_close(run_steps(backend, graphs, sequences, steps), expected, atol=2e-4, rtol=2e-4)
    assert "in torch" not in backend.name


@pytest.mark.parametrize(("chunk_size", "window"), [(256, 256), (135, 0), (50, 20)])
def test_the_native_kernels_agree_across_the_borders_of_chunks_and_partitions(engine, chunk_size, window):
    assert_agrees(NativeBackend(engine, torch.float32), layer(chunk_size, window), [[250, 3], [20, 1], [1, 1]])


@pytest.mark.slow
def test_the_cuda_kernels_agree():
    with kernels_running():
        assert_agrees(cuda_backend(processors=2), layer(chunk_size=13, window=0), [[26], [1]])
