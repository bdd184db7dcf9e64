"""The sharding pass and its collectives: ranks together give what one gives alone."""

from array import array
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_graphs import ROUTINGS, attention, changed, embed, experts, latent, linear, logits_graph, mlp, norm
from thread_ranks import run_on_ranks

from midspan.kernels.batch import Chunk, branch
from midspan.kernels.graph import ops_of
from midspan.kernels.native import library
from midspan.kernels.native.backend import NativeBackend
from midspan.kernels.primitives import Collective, RmsNorm
from midspan.kernels.reference.backend import ReferenceBackend
from midspan.shared.split.collectives import with_collectives
from midspan.shared.split.parallel_layout import ParallelLayout
from midspan.shared.split.sharding import shard

WIDTH = 40
BLOCKS = 60
GRAPHS = {
    "grouped": lambda: attention(WIDTH, 2, 3, 34, bias=True),
    "windowed": lambda: attention(WIDTH, 3, 2, 8, window=40, qk_norm=True, rotates=False),
    "latent": lambda: latent(WIDTH, 6, 36, 9, 6, 7, 12, bias=True),
    "mlp": lambda: mlp(WIDTH, 170, bias=True),
    "mlp between norms": lambda: mlp(WIDTH, 70, activation="gelu_tanh", offset=1, post_norm=True),
    "experts": lambda: experts(WIDTH, 70, shared=9, gated=True),
}
BACKENDS = {
    "reference": lambda: ReferenceBackend(torch.device("cpu"), torch.float32),
    "native": lambda: NativeBackend(library.Engine(library.load(), 1), torch.float32),
}
few = settings(max_examples=6)


def steps_of(rows, dp=1):
    """Two sequences, in different banks if there are any: their prompts, and a decode with a draft tree."""
    one, other = (
        array("i", [bank % dp + dp * block for block in own]) for bank, own in enumerate([(3, 0, 1, 2), (5, 4)])
    )
    first = branch(one, rows, 48 * 32)
    prefill = [Chunk(0, rows, 1, one), Chunk(0, 33, 0, other)]
    decode = [Chunk(rows, 2, 2, one), first, branch(one, rows + 1, *first.path, 48 * 32 + 1), Chunk(33, 1, 1, other)]
    return [(prefill, torch.randn(rows + 33, WIDTH)), (decode, torch.randn(5, WIDTH))]


def assert_ranks_agree(backend, layout, graphs, steps):
    alone = BACKENDS["reference"]().compile(graphs)
    alone.allocate(BLOCKS)
    expected = [alone.forward(*step) for step in steps]
    actual = run_on_ranks(BACKENDS[backend], layout, graphs, steps, BLOCKS)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("backend", ["native", pytest.param("reference", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", GRAPHS)
@few
@given(st.integers(2, 6), st.integers(1, 100))
def test_tensor_parallel_ranks_give_the_graphs_rows(backend, kind, ranks, rows):
    torch.manual_seed(0)
    assert_ranks_agree(backend, ParallelLayout(tp=ranks), [GRAPHS[kind]()], steps_of(rows))


@pytest.mark.parametrize("backend", ["native", pytest.param("reference", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "sizes",
    [{"cp": 3}, {"cp": 2, "tp": 2}, {"dp": 3, "ep": 3}, {"tp": 2, "ep": 2}, {"dp": 2, "cp": 2, "tp": 2, "ep": 4}],
    ids=str,
)
@few
@given(st.sampled_from([1, 31, 32, 100]), st.sampled_from(list(ROUTINGS)), st.booleans())
def test_any_layout_gives_a_whole_stages_rows(backend, sizes, rows, routing, sampled_only):
    torch.manual_seed(0)
    last = replace(GRAPHS["latent"](), sampled_only=sampled_only)
    mixture = experts(WIDTH, 50, routing=routing, shared=20, gated=routing == "plain")
    graphs = [
        GRAPHS["grouped"](),
        GRAPHS["experts"](),
        GRAPHS["windowed"](),
        GRAPHS["mlp between norms"](),
        last,
        mixture,
    ]
    layout = ParallelLayout(**sizes)
    assert_ranks_agree(backend, layout, graphs, steps_of(rows, layout.dp))


@pytest.mark.parametrize("backend", ["native", pytest.param("reference", marks=pytest.mark.slow)])
@pytest.mark.parametrize("sampled_only", [False, True])
@pytest.mark.parametrize("rows", [3, 100])
def test_ranks_divide_the_token_tables(backend, sampled_only, rows):
    torch.manual_seed(0)
    table = linear(101, WIDTH)
    graphs = [embed(table), GRAPHS["grouped"](), logits_graph(norm(WIDTH), table, sampled_only)]
    steps = [(batch, torch.randint(101, (len(hidden),)).tolist()) for batch, hidden in steps_of(rows)]
    assert_ranks_agree(backend, ParallelLayout(tp=3), graphs, steps)


@pytest.mark.parametrize("kind", GRAPHS)
def test_a_sublayer_takes_one_all_reduce_or_its_two_halves(kind):
    def kinds(divided):
        return [
            op.kind for op in ops_of(with_collectives([GRAPHS[kind]()], ParallelLayout(tp=2), 0, divided), Collective)
        ]

    assert kinds(divided=False) == ["all_reduce"]
    assert kinds(divided=True) == ["tp_all_gather", "reduce_scatter"]


def test_attention_with_a_norm_over_all_the_heads_stays_whole_on_every_rank():
    graph = changed(GRAPHS["windowed"](), RmsNorm, head_dim=0)
    sharded = shard(graph, ParallelLayout(tp=2), 1)
    assert [node.op for node in sharded.graph.nodes] == [node.op for node in graph.nodes]
    assert not sharded.summed


def test_a_shared_expert_adds_no_collective_to_expert_parallelism():
    graphs = with_collectives([GRAPHS["experts"]()], ParallelLayout(tp=2, ep=2), 0, divided=True)
    assert [op.kind for op in ops_of(graphs, Collective)] == ["dispatch", "combine"]
