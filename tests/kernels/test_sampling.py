import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from midspan.kernels.native.backend import NativeBackend
from midspan.kernels.reference.backend import ReferenceBackend
from midspan.kernels.sampling import BROKEN, SamplingParams, sampling_key

REFERENCE = ReferenceBackend(torch.device("cpu"), torch.float32)
draws = st.builds(
    SamplingParams,
    st.integers(0, 2**64 - 1),
    st.sampled_from([0.0, 1e-5, 0.3, 1.0, 5.0]),
    st.sampled_from([1e-9, 0.31, 0.9, 1.0]),
    st.sampled_from([0, 1, 2, 40, 5000]),
    st.sampled_from([0.0, 0.05, 1.0]),
)


@given(st.integers(1, 70) | st.just(4099), st.lists(draws, min_size=1, max_size=5), st.integers(0, 100))
def test_native_draws_equal_the_reference(engine, vocabulary, batch, seed):
    logits = 3 * torch.randn(len(batch), vocabulary, generator=torch.Generator().manual_seed(seed))
    assert NativeBackend(engine, torch.float32).sample(logits, batch) == REFERENCE.sample(logits, batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "min_p"),
    [(1.0, 1.0, 0, 0), (0.6, 1.0, 5, 0), (1.5, 0.8, 0, 0), (2.0, 0.7, 9, 0), (0.8, 1.0, 0, 0.2), (1.3, 0.9, 15, 0.4)],
)
def test_draws_follow_the_distribution_that_transformers_defines(engine, temperature, top_p, top_k, min_p):
    logits, trials = torch.randn(1, 20, generator=torch.Generator().manual_seed(1)), 20000
    warped = logits
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 20), TopPLogitsWarper(top_p)):
        warped = warper(None, warped)
    expected = MinPLogitsWarper(min_p)(None, warped).softmax(-1)[0] * trials
    batch = [
        SamplingParams(sampling_key(7, 0, position), temperature, top_p, top_k, min_p) for position in range(trials)
    ]
    tokens = NativeBackend(engine, torch.float32).sample(logits.repeat(trials, 1), batch)
    counts, possible = torch.bincount(torch.tensor(tokens), minlength=20), expected > 0
    assert not counts[~possible].any()
    # Chi-squared with 19 degrees of freedom passes 50 once in 8,000 tries.
    assert ((counts - expected)[possible] ** 2 / expected[possible]).sum() < 50


def test_greedy_takes_the_first_of_equal_logits_and_broken_rows_are_marked(engine):
    logits = torch.zeros(5, 50)
    logits[0, [40, 17, 34]] = 1
    logits[1, 49] = torch.nan
    logits[2] = -torch.inf
    logits[3, 3] = torch.inf
    logits[4, :49] = -torch.inf
    for backend in (NativeBackend(engine, torch.float32), REFERENCE):
        assert backend.sample(logits, [SamplingParams()] * 4 + [SamplingParams(1, 1.0)]) == [
            17,
            BROKEN,
            BROKEN,
            BROKEN,
            49,
        ]


def test_keys_differ_by_seed_choice_and_position():
    keys = {
        sampling_key(seed, choice, position) for seed in range(-5, 5) for choice in range(10) for position in range(10)
    }
    assert len(keys) == 1000 and all(0 <= key < 2**64 for key in keys)
