"""Which site the cloud serves next, and whose decodes share a step. A state machine with no I/O and no tensors."""

from collections.abc import Container, Mapping
from typing import TypeAlias

from midspan.services.cloud.backlog import Backlog, Slice, Task
from midspan.shared.protocol.messages import DECODE

Turn: TypeAlias = dict[str, Slice]
"""What runs together, by site."""

SLACK_TURNS = 2
"""A site joins another's step only while it is no more than this many turns ahead of it."""


class FairQueue:
    """The site that has had the least time goes first. One that had nothing to do earns no credit by it."""

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._used: dict[str, float] = {}
        self._clock = 0.0
        self._last_turn = 0.0
        """The seconds of the last turn that computed something."""

    def next(self, backlogs: Mapping[str, Backlog], closed: Container[int] = ()) -> Turn:
        """Nothing is taken from the `closed` channels."""
        due = {}
        for site, backlog in backlogs.items():
            if task := backlog.due(closed):
                due[site] = task
                self._used[site] = max(self._used.get(site, 0.0), self._clock)
        if not due:
            return {}
        first, *others = sorted(due, key=self._used.__getitem__)
        self._clock = self._used[first]
        sites = [first]
        if _may_share(due[first]):
            room = self._step_tokens - due[first].rows
            for site in others:
                is_near = self._used[site] - self._clock <= SLACK_TURNS * self._last_turn
                if is_near and _may_share(due[site]) and due[site].rows <= room:
                    sites.append(site)
                    room -= due[site].rows
        crowded = len(backlogs) > 1
        return {site: backlogs[site].next(crowded, closed) for site in sites}

    def charge(self, turn: Turn, seconds: float) -> None:
        rows = sum(part.task.rows for part in turn.values())
        for site, part in turn.items():
            self._used[site] += seconds * part.task.rows / rows
            if not part.task.voided:
                self._last_turn = seconds


def _may_share(task: Task) -> bool:
    return task.channel == DECODE and not task.voided
