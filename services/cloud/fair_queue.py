"""Which site the cloud serves next, and whose decodes share a step. A state machine with no I/O and no tensors."""

from collections.abc import Container, Mapping
from typing import TypeAlias

from midspan.services.cloud.backlog import Backlog, Slice
from midspan.shared.protocol.messages import DECODE

Turn: TypeAlias = dict[str, Slice]

SLACK_TURNS = 2
"""A site joins another's step only while it is no more than this many turns ahead of it."""


class FairQueue:
    """The site that has had the least time goes first. One that had nothing to do earns no credit by it."""

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._used: dict[str, float] = {}
        self._clock = self._last_turn = 0.0

    def next(self, backlogs: Mapping[str, Backlog], closed: Container[int] = ()) -> Turn:
        """Nothing is taken from the `closed` channels."""
        due = {site: task for site, backlog in backlogs.items() if (task := backlog.due(closed))}
        if not due:
            return {}
        for site in due:
            self._used[site] = max(self._used.get(site, 0.0), self._clock)
        first, *others = sorted(due, key=self._used.__getitem__)
        self._clock, sites, room = self._used[first], [first], self._step_tokens - due[first].rows
        for site in others if due[first].channel == DECODE and not due[first].voided else ():
            task, near = due[site], self._used[site] - self._clock <= SLACK_TURNS * self._last_turn
            if near and task.channel == DECODE and not task.voided and task.rows <= room:
                sites.append(site)
                room -= task.rows
        return {site: backlogs[site].next(len(backlogs) > 1, closed) for site in sites}

    def charge(self, turn: Turn, seconds: float) -> None:
        rows = sum(part.task.rows for part in turn.values())
        for site, part in turn.items():
            self._used[site] += seconds * part.task.rows / rows
        if not part.task.voided:
            self._last_turn = seconds
