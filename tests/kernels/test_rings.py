from concurrent.futures import ThreadPoolExecutor

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from midspan.kernels.native import library
from midspan.kernels.native.rings import Rings


@settings(max_examples=15)
@given(st.integers(2, 4), st.lists(st.sampled_from([0, 1, 1000, 65_536, 65_537, 200_000]), min_size=5, max_size=5))
def test_parcels_of_any_size_arrive_whole_and_sums_are_the_same_on_every_rank(tmp_path_factory, ranks, sizes):
    torch.manual_seed(0)
    path, everyone = tmp_path_factory.mktemp("rings") / "memory", range(ranks)
    rounds = [[[torch.randn(sizes[(at + 2 * a + b) % 5]) for b in everyone] for a in everyone] for at in range(3)]
    terms = torch.randn(ranks, sizes[0])

    def play(rank):
        rings = Rings(library.load(), path, ranks, rank)
        for parcels in rounds:
            expected = [row[rank] for row in parcels]
            rings.all_to_all(parcels[rank], incoming := [torch.empty_like(one) for one in expected])
            assert all(map(torch.equal, incoming, expected))
        rings.all_reduce(total := torch.ones(sizes[0]), terms[rank])
        return total

    with ThreadPoolExecutor(ranks) as threads:
        assert all(torch.equal(total, sum(terms, 1)) for total in threads.map(play, everyone))
