import pytest
from hypothesis import given
from hypothesis import strategies as st

from midspan.bench.cases import Sample, parse_cases
from midspan.bench.report import percentiles
from midspan.bench.rounds import race


class Scripted:
    def __init__(self, name, turns, **rates):
        self.name, self.turns, self.rates = name, turns, rates

    def variants(self, case):
        return list(self.rates)

    def run(self, case, variant):
        self.turns.append(self.name)
        return Sample(self.rates[variant].pop(0))


def test_contenders_take_turns_each_in_its_fastest_variant_and_the_warm_up_is_not_counted():
    turns = []
    contenders = {
        "a": Scripted("a", turns, only=[1000, 3, 9, 4]),
        "b": Scripted("b", turns, slow=[1], fast=[2, 5, 7, 6]),
        "absent": Scripted("absent", turns),
    }
    results = race(parse_cases("decode", 8)[0], contenders, 3)
    assert {name: (series.variant, series.median) for name, series in results.items()} == {
        "a": ("only", 4),
        "b": ("fast", 6),
    }
    assert "".join(turns) == "abb" + "ab" + "ba" + "ab"


def test_a_sparse_contender_runs_in_every_fourth_round():
    contenders = {name: Scripted(name, [], only=[0, 1, 2, 3, 4, 5]) for name in "ab"}
    results = race(parse_cases("chat", 8)[0], contenders, 5, sparse=["b"])
    assert [[sample.value for sample in one.samples] for one in results.values()] == [[1, 2, 3, 4, 5], [1, 2]]


def test_the_log_keeps_each_finished_round_of_a_race_that_fails(caplog):
    contenders = {"a": Scripted("a", [], only=[0, 1.5, 2]), "b": Scripted("b", [], only=[0, 7])}
    with caplog.at_level("INFO", "midspan.bench"), pytest.raises(IndexError):
        race(parse_cases("decode", 8)[0], contenders, 2)
    assert caplog.messages[-1] == "decode, round 1 of 2: {'a': 1.5, 'b': 7}"


@pytest.mark.parametrize(
    ("name", "rate"),
    [("decode:100", 10 / 2), ("decode:4x3", 30 / 2), ("prefill:512x2", 1024 / 2.5), ("streams:4", 44 / 2.5)],
)
def test_a_rate_counts_only_the_tokens_of_its_own_time(name, rate):
    assert parse_cases(name, 11)[0].rate(0.5, 2.5) == rate


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=300))
def test_a_percentile_is_the_least_value_that_covers_its_share(values):
    for name, value in percentiles(values).items():
        share = int(name[1:]) * len(values)
        assert 100 * sum(other < value for other in values) < share <= 100 * sum(other <= value for other in values)
