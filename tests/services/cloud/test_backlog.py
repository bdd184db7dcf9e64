import pytest

from midspan.services.cloud.backlog import Backlog
from midspan.shared.messages import DECODE, PREFILL, Announcement, Extent


@pytest.mark.parametrize(
    ("number", "extent", "cause"),
    [
        (1, Extent(0, 0, 1, 0, [0]), "in place of 0"),
        (0, Extent(0, 0, 9, 0, [0]), "limit is 8"),
        (0, Extent(0, 0, 1, 0, [0, 1, 2]), "more blocks"),
    ],
)
def test_an_announcement_that_cannot_be_run_is_refused(number, extent, cause):
    with pytest.raises(ValueError, match=cause):
        Backlog(8, 2, 4).announce(Announcement(1, 0, number, [extent]))


def test_waiting_decodes_and_slices_take_turns():
    backlog, numbers = Backlog(8, 9, 7), [0, 0]

    def bring(channel):
        backlog.announce(Announcement(1, channel, numbers[channel], [Extent(channel, 0, 1, 0, [])], slices=3))
        backlog.arrive(channel)
        numbers[channel] += 1

    for channel in (PREFILL, DECODE, DECODE):
        bring(channel)
    order = []
    for _ in range(8):
        part = backlog.next()
        order.append("decode" if part.task.channel == DECODE else part.layers)
        if part.task.channel == DECODE:
            bring(DECODE)
    assert order == ["decode", "decode", range(2), "decode", "decode", range(2, 4), "decode", "decode"]
    assert backlog.next()[1:] == (range(4, 7), True)
