"""The block copies that both sites must make, numbered so that each is made exactly once across faults."""

from collections import deque
from itertools import count

from midspan.shared.protocol.messages import Move, MoveKind


class MoveLog:
    def __init__(self) -> None:
        self._unsent: list[Move] = []
        self._unconfirmed: deque[Move] = deque()
        self._numbers = count()

    def add(self, kind: MoveKind, source: int, target: int) -> None:
        move = Move(kind, source, target, next(self._numbers))
        self._unsent.append(move)
        self._unconfirmed.append(move)

    def take(self) -> list[Move]:
        """Both sites must make these before they use the blocks that were just given out."""
        moves = self._unsent
        self._unsent = []
        return moves

    def confirm(self, made: int) -> None:
        while self._unconfirmed and self._unconfirmed[0].number < made:
            self._unconfirmed.popleft()

    def repeat(self) -> None:
        """After a fault, either site may have missed some."""
        self._unsent = list(self._unconfirmed)
