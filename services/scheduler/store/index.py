"""Where each record lies, and which segments hold text that must go. It does no I/O."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence

from midspan.services.scheduler.store.records import Kind, Piece, Record, Segment, now, owner_in


class Index:
    def __init__(self, segments: Iterable[Segment] = (), found: Sequence[tuple[Record, Piece]] = ()) -> None:
        """Of two copies of a piece, which an interrupted move leaves, the later in `found` is kept."""
        self.heads: dict[Kind, Segment] = {}
        """What is appended to. Records of one kind mostly go in the order that they came, leaving little to move."""
        self.dirty: set[Segment] = set()
        self.size = 0
        self.pending = 0
        self._latest: dict[str, Record] = {}
        self._objects: defaultdict[str, set[Record]] = defaultdict(set)
        """By their owners."""
        self._expiries: list[tuple[int, str]] = []

        records = {(record.serial, record.key): record for record, _ in found}
        for record, piece in found:
            self.place(records[record.serial, record.key], piece)
        for name in sorted(records):
            if records[name].is_whole:
                self.commit(records[name])
            else:
                self.discard(records[name])
        self.dirty.update(segment for segment in segments if not segment.records)

    def get(self, key: str) -> Record | None:
        record = self._latest.get(key)
        return None if record is None or record.has_expired else record

    def jobs(self) -> list[Record]:
        """In the order of submission."""
        return sorted((one for one in self._latest.values() if one.kind == "job"), key=lambda one: one.serial)

    def objects(self, owner: str) -> list[Record]:
        return [record for record in self._objects[owner] if not record.has_expired]

    def place(self, record: Record, piece: Piece) -> None:
        if previous := record.pieces.get(piece.start):
            self.abandon(record, previous.segment)
        record.pieces[piece.start] = piece
        piece.segment.records.append(record)
        if piece.format_1_subject or not record.is_wanted:
            self.dirty.add(piece.segment)

    def abandon(self, record: Record, segment: Segment) -> None:
        """The segment holds, or may hold, a copy of the record's bytes that nothing will read."""
        self.dirty.add(segment)
        record.hides = _undeleted([*record.hides, segment])

    def commit(self, record: Record) -> None:
        """Makes a whole record the latest of its key."""
        if previous := self._latest.get(record.key):
            places = [piece.segment for piece in previous.pieces.values()]
            record.hides = _undeleted([*record.hides, *previous.hides, *places])
            self._remove(previous)
        self._latest[record.key] = record
        self.size += record.size
        if record.kind == "job":
            self.pending += 1
        if record.kind == "object":
            self._objects[owner_in(record.user)].add(record)
        if record.expires:
            heapq.heappush(self._expiries, (record.expires, record.key))

    def discard(self, record: Record) -> None:
        record.is_wanted = False
        self.dirty.update(piece.segment for piece in record.pieces.values())

    def _remove(self, record: Record) -> None:
        del self._latest[record.key]
        self.size -= record.size
        if record.kind == "job":
            self.pending -= 1
        if record.kind == "object":
            self._objects[owner_in(record.user)].remove(record)
        self.discard(record)

    def expire(self) -> None:
        """Discards the expired records that hide nothing."""
        held = []
        while self._expiries and self._expiries[0][0] <= now():
            expires, key = heapq.heappop(self._expiries)
            record = self._latest.get(key)
            if record is None or record.expires != expires:
                continue
            if _undeleted(record.hides):
                held.append((expires, key))
            else:
                self._remove(record)
        for entry in held:
            heapq.heappush(self._expiries, entry)

    def seal(self, segment: Segment) -> None:
        self.heads = {kind: head for kind, head in self.heads.items() if head is not segment}

    def wanted_in(self, segment: Segment) -> list[tuple[Record, Piece]]:
        wanted = [record for record in dict.fromkeys(segment.records) if record.is_wanted]
        return [(record, piece) for record in wanted for piece in record.pieces.values() if piece.segment is segment]

    def forget(self, segment: Segment) -> None:
        segment.is_deleted = True
        segment.records.clear()
        self.dirty.discard(segment)


def _undeleted(segments: Iterable[Segment]) -> tuple[Segment, ...]:
    return tuple(segment for segment in dict.fromkeys(segments) if not segment.is_deleted)
