from collections import Counter

import pytest

from midspan.services.cloud.backlog import Backlog
from midspan.services.cloud.fair_queue import FairQueue
from midspan.shared.protocol.messages import DECODE, PREFILL, TRIAL, Announcement, Extent
from midspan.shared.worker.kv_partition import KVPartition

LAYERS = 16


class Site:
    """Sends another frame whenever one is answered."""

    def __init__(self, channel, rows, in_flight=1):
        self.backlog, self.channel, self.rows, self.sent = Backlog(256, KVPartition(1), LAYERS), channel, rows, 0
        for _ in range(in_flight):
            self.send()

    def send(self):
        extents = [Extent(TRIAL, 0, self.rows, 0, [])]
        self.backlog.announce(Announcement(1, self.channel, self.sent, extents, serial=self.sent))
        self.backlog.arrive(self.channel)
        self.sent += 1


def serve(fair_queue, sites, turns):
    """A step reads the weights, which takes as long as four rows. Yields each turn and its time."""
    for _ in range(turns):
        turn = fair_queue.next({name: site.backlog for name, site in sites.items()})
        rows = sum(part.task.rows for part in turn.values())
        assert rows <= 256
        fair_queue.charge(turn, seconds := (4 + rows) * len(next(iter(turn.values())).layers) / LAYERS)
        for name in (name for name, part in turn.items() if part.last):
            sites[name].send()
        yield turn, {name: seconds * part.task.rows / rows for name, part in turn.items()}


def test_like_sites_share_every_step():
    sites = {name: Site(DECODE, 3) for name in "abc"}
    assert all(len(turn) == 3 for turn, _ in serve(FairQueue(256), sites, 50))


@pytest.mark.parametrize("greedy", [(PREFILL, 256, 32), (DECODE, 200, 32), (DECODE, 256, 1)])
def test_a_site_that_asks_for_more_gets_no_more_time(greedy):
    sites, used = {"greedy": Site(*greedy), "modest": Site(DECODE, 1)}, Counter()
    for _, times in serve(FairQueue(256), sites, 5000):
        used.update(times)
    assert used["greedy"] == pytest.approx(used["modest"], rel=0.05)


def test_idling_earns_no_credit_and_a_prompt_is_sliced_for_the_others():
    fair_queue, sites = FairQueue(256), {"early": Site(DECODE, 1)}
    list(serve(fair_queue, sites, 1000))
    sites["late"] = Site(PREFILL, 256, 32)
    turns = [turn for turn, _ in serve(fair_queue, sites, 40)]
    assert sum("early" in turn for turn in turns) > 25
    assert {len(turn["late"].layers) for turn in turns if "late" in turn} == {1}
