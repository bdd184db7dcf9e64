"""Replay a failure with `./test "tests/simulator/test_seeds.py::test_seed[N]"`."""

import pytest
from trials import trial

from midspan.services.cloud.backlog import Backlog
from midspan.services.edge.core.pipeline import Pipeline
from midspan.services.edge.core.sequence import Sequence
from midspan.services.scheduler.core import scheduler
from midspan.services.scheduler.core.block_pool import BlockPool
from midspan.services.scheduler.core.kv_cache_manager import KVCacheManager
from midspan.shared.worker.kv_partition import KVPartition


@pytest.fixture(autouse=True)
def short_plans(monkeypatch):
    monkeypatch.setattr(scheduler, "PLAN_TOKENS", 40)


def pytest_generate_tests(metafunc):
    if metafunc.function is test_seed:
        seeds = range(metafunc.config.getoption("seeds"))
        metafunc.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 30)) for seed in seeds])


def test_seed(seed):
    trial(seed, [(), ("cut",), ("cut", "kill", "freeze")][seed % 3])


@pytest.mark.slow
def test_only_a_lost_worker_costs_a_recompute():
    def recomputed(faults):
        runs = [trial(seed, faults) for seed in range(12)]
        assert sum(world.scheduler.epoch for world, _ in runs) > 40
        # A preemption recomputes, and so does a beam whose parent's block has been evicted.
        plain = [
            one for _, sequences in runs for one in sequences if not (one.output_spec and one.output_spec.candidates)
        ]
        return sum(one.recomputed for one in plain if not one.preemptions)

    assert recomputed(("cut", "freeze")) == 0 < recomputed(("kill",))


def test_a_seed_replays_exactly():
    first, second = ([*trial(5)[0].token_times.values()] for _ in range(2))
    assert first == second and any(first)


@pytest.mark.slow
def test_the_seeds_reach_preemption_prefix_hits_and_the_second_tier():
    runs = [trial(seed) for seed in range(40)]
    assert sum(world.scheduler.preemptions > 0 for world, _ in runs) >= 3
    assert sum(world.scheduler.pool.banks[0].restored > 0 for world, _ in runs) >= 3
    assert sum(any(sequence.cached_tokens for sequence in sequences) for _, sequences in runs) >= 20


@pytest.mark.slow
def test_the_seeds_reach_branches_voided_frames_and_guesses_under_preemption(monkeypatch):
    skipped = []
    monkeypatch.setattr(
        Backlog, "void", lambda self, numbers, void=Backlog.void: (skipped.extend(numbers), void(self, numbers))
    )
    worlds = [trial(seed)[0] for seed in range(40)]
    assert skipped and sum(world._model.branches > 0 and world.scheduler.preemptions > 0 for world in worlds) >= 1


def accept_any_guess(self, token, confirm=Sequence.confirm):
    confirm(self, self.tokens[self.confirmed] if self.guesses else token)


def keep_voided_kv(self, keep, tokens, roll_back=Sequence._roll_back):
    computed = self.computed
    roll_back(self, keep, tokens)
    self.computed = min(computed, self.confirmed - 1)


def reuse_at_once(self, sequence, retire=scheduler.Scheduler._retire):
    handle = sequence.handle
    retire(self, sequence)
    self.release(handle)


def forget_the_moves(self, channel, open=Pipeline._open):
    self._moves = []
    return open(self, channel)


def publish_early(self, sequence, blocks, publish=scheduler.Scheduler._publish):
    publish(self, sequence, max(blocks, sequence.shareable_blocks))


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (scheduler.Scheduler, "_retire", reuse_at_once),
        (scheduler.Scheduler, "_publish", publish_early),
        (Pipeline, "_open", forget_the_moves),
        (Sequence, "confirm", accept_any_guess),
        (Sequence, "_roll_back", keep_voided_kv),
        (BlockPool, "copy", lambda self, name, target: True),
        (BlockPool, "release", lambda self, blocks, release=BlockPool.release: release(self, blocks[1:])),
        (scheduler, "chained", lambda _, tokens, chained=scheduler.chained: chained(b"", tokens)),
    ],
    ids=[
        "early-reuse",
        "early-publishing",
        "lost-moves",
        "lax-acceptance",
        "stale-kv",
        "lost-copy",
        "leak",
        "unsalted-hash",
    ],
)
def test_a_planted_fault_is_found(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises((AssertionError, KeyError, ValueError)):
        for seed in range(100):
            trial(seed)


def move_twice(self, moves, place=KVPartition.place):
    self.moved = moves[0].number if moves else self.moved
    return place(self, moves)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (KVCacheManager, "repeat_moves", lambda self: None),
        (KVPartition, "place", move_twice),
        (
            scheduler.Scheduler,
            "resume",
            lambda self, epoch, _, resume=scheduler.Scheduler.resume: resume(self, epoch, None),
        ),
    ],
    ids=["moves-not-repeated", "moves-made-twice", "lost-kv-kept"],
)
def test_a_planted_fault_in_recovery_is_found(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises((AssertionError, KeyError, ValueError)):
        for seed in range(400):
            trial(seed, ("cut", "kill") if name == "resume" else ("cut",))
