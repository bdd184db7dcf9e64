"""Divides a job's wall time among the places that its steps were in. Steps overlap, and each moment counts once."""

from midspan.shared.protocol.messages import Timing

Interval = tuple[int, int]

MAX_KEPT_STEPS = 512


class WallTime:
    """A moment is the cloud's if it computes for the job, else the edge's, else the link's. All are in ns."""

    def __init__(self) -> None:
        self._steps: list[Timing] = []
        self._counted_until = 0
        self._cloud = 0
        self._computing = 0
        """On the cloud or the edge."""
        self._busy = 0
        """On either, or on the link."""

    def add(self, step: Timing) -> None:
        self._steps.append(step)
        if len(self._steps) > MAX_KEPT_STEPS:
            # Far fewer steps are ever in flight, so none that is still to come began before this one.
            self._count(until=self._steps[MAX_KEPT_STEPS // 2].began)

    def shares(self) -> tuple[int, int, int]:
        """The edge's, the link's and the cloud's."""
        self._count(until=max((step.began + step.verified for step in self._steps), default=self._counted_until))
        return self._computing - self._cloud, self._busy - self._computing, self._cloud

    def _count(self, until: int) -> None:
        cloud: list[Interval] = []
        edge: list[Interval] = []
        link: list[Interval] = []
        for step in self._steps:
            at = step.began
            cloud.append((at + step.cloud_began, at + step.answered))
            edge.append((at, at + step.sent))
            edge.append((at + step.resumed, at + step.verified))
            link.append((at + step.sent, at + step.received))
            link.append((at + step.answered, at + step.returned))
        self._cloud += _covered(cloud, self._counted_until, until)
        self._computing += _covered(cloud + edge, self._counted_until, until)
        self._busy += _covered(cloud + edge + link, self._counted_until, until)
        self._counted_until = max(self._counted_until, until)
        self._steps = [step for step in self._steps if step.began + step.verified > until]


def _covered(intervals: list[Interval], start: int, stop: int) -> int:
    """The length of their union, between `start` and `stop`."""
    total = 0
    for began, ended in sorted(intervals):
        if began > start:
            start = began
        if ended > stop:
            ended = stop
        if ended > start:
            total += ended - start
            start = ended
    return total
