from collections import Counter
from itertools import accumulate
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from midspan.services.scheduler.jobs import wall_time
from midspan.shared.protocol.messages import Timing

STEPS = st.lists(st.tuples(st.integers(5, 40), st.lists(st.integers(0, 4), min_size=7, max_size=7)), max_size=40)


@given(STEPS)
def test_each_moment_counts_once_for_the_cloud_the_edge_or_the_link(drawn):
    shares, places, began = wall_time.WallTime(), {"link": set(), "edge": set(), "cloud": set()}, 0
    with mock.patch.object(wall_time, "MAX_KEPT_STEPS", 12):
        for gap, lengths in drawn:
            began += gap
            sent, received, taken_up, answered, returned, resumed, verified = accumulate(lengths)
            marks = sent, received, answered, returned, resumed, verified, verified, verified
            shares.add(Timing(1, answered - taken_up, began, *marks))
            for place, first, last in [
                *[("edge", 0, sent), ("link", sent, received), ("cloud", taken_up, answered)],
                *[("link", answered, returned), ("edge", resumed, verified)],
            ]:
                places[place].update(range(began + first, began + last))
    counts = Counter({moment: place for place, moments in places.items() for moment in moments}.values())
    assert shares.shares() == (counts["edge"], counts["link"], counts["cloud"])
