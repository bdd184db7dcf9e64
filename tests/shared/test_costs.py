import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from midspan.shared.cost_model.cost_cache import CostFile, turn
from midspan.shared.cost_model.costs import Processors, StageCosts, along, doublings

STAGES = [StageCosts(2, [(1, 0.5), (2, 0.75)], [(1, 0.25)], 1e-6, 1e-7, 4096)]
FORMAT_1 = """{"version": 1, "digest": "d0ecd44f9c539895a54a5cc36b5f2248", "stages": [{"layers": 2,
"rows": [[1, 0.5], [2, 0.75]], "sampled": [[1, 0.25]], "read": 1e-6, "pair": 1e-7, "working_bytes": 4096}]}"""


def test_a_curve_is_straight_between_its_points_and_proportional_past_them():
    assert [along([(1, 3), (2, 4), (6, 12)], count) for count in (0, 1, 2, 3, 6, 12)] == [0, 3, 4, 6, 12, 24]


@given(st.integers(1, 8192))
def test_doublings_rise_from_one_to_the_most(most):
    counts = doublings(most)
    assert (counts[0], counts[-1]) == (1, most) and counts == sorted(set(counts))


@pytest.mark.parametrize(
    ("machine", "cores", "threads", "contends"),
    [("a", {0, 1}, 2, True), ("a", {0, 1}, 1, False), ("a", {2, 3}, 2, False), ("b", {0, 1}, 2, False)],
)
def test_workers_contend_only_for_the_same_cores(machine, cores, threads, contends):
    assert Processors("a", frozenset({0, 1}), 1).contend(Processors(machine, frozenset(cores), threads)) == contends


def test_format_1_opens_and_is_what_is_written(tmp_path):
    (file := CostFile(tmp_path / "new", "conditions")).write(STAGES)
    assert json.loads(file.path.read_text()) == json.loads(FORMAT_1)
    file.path.write_text(FORMAT_1)
    assert file.read() == STAGES and CostFile(tmp_path / "new", "others").read() is None


@given(st.integers(0, len(FORMAT_1) - 1), st.binary(max_size=2), st.booleans())
def test_a_damaged_file_is_never_believed(tmp_path, at, noise, cut):
    (file := CostFile(tmp_path)).path.write_bytes(
        FORMAT_1[:at].encode() + noise + FORMAT_1[at + 1 :].encode() * (not cut)
    )
    assert file.read() in (None, STAGES)


def test_a_folder_that_cannot_be_written_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    CostFile(tmp_path / "file" / "costs").write(STAGES)
    assert "cannot cache the cost model" in caplog.text


@pytest.mark.parametrize("second_alone", [False, True])
@pytest.mark.parametrize("first_alone", [False, True])
def test_workers_load_together_and_are_timed_alone(tmp_path, first_alone, second_alone):
    entered = threading.Event()

    def second():
        with turn(tmp_path / "costs", second_alone):
            entered.set()

    must_wait = first_alone or second_alone
    with turn(tmp_path / "costs", first_alone):
        threading.Thread(target=second).start()
        assert entered.wait(0.3 if must_wait else 30) != must_wait
    assert entered.wait(30)


@pytest.mark.parametrize("obstacle", ["costs", "costs/lock"])
def test_a_worker_goes_ahead_without_a_lock_that_it_cannot_open(tmp_path, obstacle):
    (tmp_path / obstacle).parent.mkdir(exist_ok=True)
    (tmp_path / obstacle).write_text("no database" * 100)
    with pytest.raises(LookupError), turn(tmp_path / "costs", alone=True):
        raise LookupError("the work ran")
