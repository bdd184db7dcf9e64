"""Who gets the next of the --max-running places, and who gives one up. A state machine with no I/O.

A caller with no place comes first, in order of arrival. The other places go by priority, and then in equal shares.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from midspan.shared.protocol.messages import PRIORITY_SECONDS

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Ticket(Generic[T]):
    """One sequence's claim to a place."""

    holder: T
    caller: Hashable
    priority: int
    extra: bool
    """It is not its request's first choice."""
    due: float
    """When it arrived, moved by its priority."""
    serial: int
    started: float = 0.0


class Standing(NamedTuple):
    """How a ticket compares with other callers'. The lower has the better claim."""

    has_place: bool = False
    priority: int = 0
    places: int = 0


def _by_arrival(ticket: Ticket[T]) -> tuple[float, int]:
    return ticket.due, ticket.serial


def _within_caller(ticket: Ticket[T]) -> tuple[bool, float, int]:
    return ticket.extra, ticket.due, ticket.serial


class RequestQueue(Generic[T]):
    def __init__(self) -> None:
        self._waiting: dict[Hashable, list[Ticket[T]]] = {}
        self._running: dict[Hashable, set[Ticket[T]]] = {}
        self._placeless: list[Ticket[T]] = []
        """The first ticket of each caller that waits and has no place, by arrival."""
        self._serials = count()
        self._now = 0.0
        """The latest arrival. Only an arrival can make it matter how long others have waited or run."""

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def issue(self, holder: T, caller: Hashable, priority: int, extra: bool, now: float) -> Ticket[T]:
        self._now = now
        return Ticket(holder, caller, priority, extra, now + priority * PRIORITY_SECONDS, next(self._serials))

    def copy(self, ticket: Ticket[T], holder: T) -> Ticket[T]:
        return Ticket(holder, ticket.caller, ticket.priority, ticket.extra, ticket.due, next(self._serials))

    # Changes.

    def add(self, ticket: Ticket[T]) -> None:
        self._remove_placeless(ticket.caller)
        insort(self._waiting.setdefault(ticket.caller, []), ticket, key=_within_caller)
        self._add_placeless(ticket.caller)

    def discard(self, ticket: Ticket[T]) -> None:
        """Does nothing if it is not waiting."""
        own = self._waiting.get(ticket.caller, [])
        index = bisect_left(own, _within_caller(ticket), key=_within_caller)
        if index < len(own) and own[index] is ticket:
            self._remove_placeless(ticket.caller)
            del own[index]
            if not own:
                del self._waiting[ticket.caller]
            self._add_placeless(ticket.caller)

    def start(self, ticket: Ticket[T]) -> None:
        self.discard(ticket)
        self._remove_placeless(ticket.caller)
        self._running.setdefault(ticket.caller, set()).add(ticket)
        ticket.started = self._now

    def stop(self, ticket: Ticket[T]) -> None:
        own = self._running[ticket.caller]
        own.remove(ticket)
        if not own:
            del self._running[ticket.caller]
            self._add_placeless(ticket.caller)

    def charge(self, ticket: Ticket[T]) -> None:
        """For one that is displaced: the time for which it ran does not count as waiting."""
        ticket.due = self._due_if_displaced(ticket)

    def _add_placeless(self, caller: Hashable) -> None:
        if caller in self._waiting and caller not in self._running:
            insort(self._placeless, self._waiting[caller][0], key=_by_arrival)

    def _remove_placeless(self, caller: Hashable) -> None:
        if caller in self._waiting and caller not in self._running:
            first = self._waiting[caller][0]
            del self._placeless[bisect_left(self._placeless, _by_arrival(first), key=_by_arrival)]

    # Questions.

    def first(self) -> Ticket[T]:
        if self._placeless:
            return self._placeless[0]
        return min((own[0] for own in self._waiting.values()), key=self.rank)

    def siblings(self, ticket: Ticket[T]) -> list[Ticket[T]]:
        """The other running tickets of its caller."""
        return [other for other in self._running.get(ticket.caller, ()) if other is not ticket]

    def standing(self, ticket: Ticket[T]) -> Standing:
        own = self._running.get(ticket.caller, ())
        places = len(own) - 1 if ticket in own else len(own)
        return Standing(True, ticket.priority, places) if places else Standing()

    def rank(self, ticket: Ticket[T]) -> tuple[Standing, bool, float, int]:
        """The lowest is served first, and preempted last."""
        return self.standing(ticket), *_within_caller(ticket)

    def victim_for(self, ticket: Ticket[T]) -> Ticket[T] | None:
        """The running ticket that this waiting one may displace. The victim can never displace it in turn."""
        running: Iterable[Ticket[T]] = (other for own in self._running.values() for other in own)
        return max((other for other in running if self._displaces(ticket, other)), key=self.rank, default=None)

    def _displaces(self, ticket: Ticket[T], other: Ticket[T]) -> bool:
        outranks = ticket.priority < other.priority and ticket.due < self._due_if_displaced(other)
        if ticket.caller == other.caller:
            return outranks if ticket.extra == other.extra else other.extra
        ours = self.standing(ticket)
        theirs = self.standing(other)
        return ours < theirs if ours.has_place or theirs.has_place else outranks

    def _due_if_displaced(self, ticket: Ticket[T]) -> float:
        return ticket.due + self._now - ticket.started
