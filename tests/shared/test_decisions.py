import contextlib

import pytest
from processes import Services, eventually

from midspan.shared.distributed.control_channel import ControlChannel, RankBroker
from midspan.shared.distributed.decisions import Allocate, Decisions


def test_a_follower_takes_decisions_in_order_and_stops_at_a_gap():
    def connect(listens):
        with contextlib.suppress(OSError):
            return services.enter_context(contextlib.closing(ControlChannel(broker, "decisions", listens)))

    with Services() as services:
        services.broker("--auth", "secret")
        broker = RankBroker("127.0.0.1", services.port, "secret")
        leader, follower = Decisions(eventually(lambda: connect(False))), Decisions(line := connect(True))
        for blocks in range(4):
            leader.publish(Allocate(0, blocks))
        assert [follower.next().blocks, follower.next().blocks] == [0, 1]
        assert line.next(), "the third is lost"
        with pytest.raises(ValueError, match="decision 3 came in place of 2"):
            follower.next()
