"""What the cores choose, and what comes of it, in virtual time."""

import statistics
from functools import partial
from itertools import pairwise

import pytest
from trials import DEFAULTS, Remembering, route

from midspan.services.scheduler.core.kv_cache_manager import KVCacheManager
from midspan.services.scheduler.core.sequence import ScheduledSequence
from midspan.shared.cost_model.costs import Load
from midspan.shared.protocol.messages import DECODE, PREFILL, Sampling
from midspan.simulator.world import Model, World


def request(prompt, new, salt=None, priority=0):
    return ScheduledSequence([1] * prompt, prompt + new, [], Sampling(0, 0, 1, 0), salt, priority)


class Recording(Model):
    def __init__(self):
        self.stages = []

    def head(self, step):
        self.stages.append(("head", step.channel, len(step.tokens), step.announcement.slices))

    def tail(self, step):
        self.stages.append(("tail", step.channel, len(step.tokens), 0))
        return super().tail(step)


def run(way, arrivals, model=None, **settings):
    """Returns each sequence's token times, and the most steps that each channel had in flight."""
    world = World(DEFAULTS.model_copy(update=settings), way, KVCacheManager(4096), model or Model())
    for moment, *choices in arrivals:
        world.at(moment, partial(world.submit, choices))
    most = [0, 0]
    while world.advance():
        most = list(map(max, most, map(len, world.pipeline.in_flight)))
    return list(world.token_times.values()), most


def test_one_stream_pays_one_round_trip_a_token_and_never_waits_for_a_plan():
    way = route(rtt=0.08)
    (times,), _ = run(way, [(0, request(4, 200))])
    due = way.latency(way.trip(Load.decode(1, 204)))
    assert times[0] < due + 0.001 and max(later - earlier for earlier, later in pairwise(times)) <= due


def test_micro_batches_fill_a_slow_link_and_are_not_used_on_shared_cores():
    def total(way, **settings):
        times, most = run(way, [(0, request(1, 100)) for _ in range(64)], **settings)
        return max(one[-1] for one in times), most[DECODE]

    far = route(rtt=0.1)
    (seconds, batches), busiest = total(far), 100 * far.trip(Load.decode(64, 50)).middle
    assert batches > 1 and seconds < busiest / 0.9 < total(far, decode_batches=1)[0]
    assert total(route(shared=True))[1] == 1


def test_edge_link_and_cloud_work_on_a_long_prompt_at_once():
    way = route(layers=2, bytes_per_second=2000 / 0.003)
    ((seconds,),), most = run(way, [(0, request(2048, 1))])
    slowest = max(way.trip(Load.chunk(2048, 0)))
    assert seconds < slowest / 0.85 and most[PREFILL] > 2
    ((one_by_one,),), most = run(way, [(0, request(2048, 1))], overlap=False)
    assert one_by_one > 3 * slowest and most == [0, 1]


def test_the_next_head_runs_before_this_tail_and_chunks_shrink_along_a_prompt():
    run(route(shared=True), [(0, request(8000, 1))], model := Recording())
    chunks = [rows for stage, _, rows, _ in model.stages if stage == "head"]
    assert [stage for stage, *_ in model.stages[:3]] == ["head", "head", "tail"]
    assert {slices for stage, *_, slices in model.stages if stage == "head"} == {1}, "a lone prompt was sliced"
    assert chunks == sorted(chunks, reverse=True) and chunks[0] >= 4 * chunks[-2]


def test_pins_are_obeyed():
    pins = {"chunk_tokens": 10, "cloud_slices": 2, "prefill_batches": 5, "decode_batches": 3}
    _, most = run(route(rtt=1), [(0, request(100, 30)) for _ in range(6)], model := Recording(), **pins)
    assert most == [3, 5]
    assert {stage[2:] for stage in model.stages if stage[:2] == ("head", PREFILL)} == {(10, 2)}


def test_decodes_go_on_between_the_slices_of_a_long_prompt():
    way = route(0.0001, rtt=0.04, layers=30)

    def outcome(**settings):
        (*streams, (first,)), _ = run(
            way, [*((0, request(8, 900)) for _ in range(4)), (3, request(4000, 1))], **settings
        )
        gaps = [(later, later - earlier) for one in streams for earlier, later in pairwise(one)]
        quiet = statistics.median(gap for moment, gap in gaps if moment < 3)
        return max(gap for moment, gap in gaps if 3 < moment < first) / quiet, first - 3

    (((alone,),), _), (ratio, seconds) = run(way, [(0, request(4000, 1))]), outcome()
    assert ratio < 2 and seconds < 2 * alone
    assert outcome(cloud_slices=1)[0] > 2


def test_priority_orders_the_queue_but_starves_no_one():
    arrivals = [(0, request(4, 50)), (0.1, request(4, 2, priority=1)), (0.2, request(4, 2)), (0.3, request(4, 2))]
    arrivals += [(0.4 + number / 2, request(4, 40, priority=-1)) for number in range(100)]
    (_, low, first, second, *urgent), _ = run(route(), arrivals, max_running=1)
    assert urgent[0][0] < first[0] < second[0] < low[0] < urgent[45][0]


@pytest.mark.parametrize(("salts", "rows"), [((b"a", b"a"), 100 + 4), ((b"a", b"b"), 200), ((None, None), 200)])
def test_a_prefix_is_computed_once_for_each_salt(salts, rows):
    run(route(), [(10 * at, request(100, 1, salt)) for at, salt in enumerate(salts)], model := Remembering())
    assert model.rows == rows


def test_choices_share_their_prompt():
    first = request(100, 1, b"a")
    times, _ = run(route(rtt=0.1), [(0, first, *map(first.fork, range(1, 5)))], model := Remembering())
    assert model.rows == 100 + 4 * 4 and all(times)
