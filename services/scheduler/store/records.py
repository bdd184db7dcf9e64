"""What the job store holds, and how format 2 spells it in the names of streams and subjects."""

import hashlib
import time
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, cast, get_args

import msgspec

from midspan.shared.protocol.jobs import Request
from midspan.shared.protocol.stored import State

VERSION = 2
ANY_SEGMENT = "MIDSPAN_STORE_"
SEGMENT = f"{ANY_SEGMENT}{VERSION}_"
UNKNOWN = "-"
"""The fingerprint of a request that the store does not know."""
OWNED = "key-"
"""In the place of a user's digest, this comes before the named key that owns a job."""
STAYS = "premises-"
"""This comes before either, for a job that must run on the premises."""

Kind = Literal["job", "result", "object", "deleted", "damaged"]


def now() -> int:
    """Times and retentions are in microseconds."""
    return time.time_ns() // 1000


def digest(text: str | bytes) -> str:
    """Ids and names are users' text, so only this of them goes in a subject."""
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()[:32]


def key_of(id: str, owner: str) -> str:
    """Each named key has ids of its own. No id holds the byte 255, which is not UTF-8, so none can spell another's."""
    return digest(owner.encode() + b"\xff" + id.encode()) if owner else digest(id)


def object_key(name: str, owner: str) -> str:
    """The byte 254 is not UTF-8 either, so no job has this key."""
    return digest(owner.encode() + b"\xfe" + name.encode())


def owner_in(user: str) -> str:
    user = user.removeprefix(STAYS)
    return user.removeprefix(OWNED) if user.startswith(OWNED) else ""


def fingerprint_of(request: Request) -> str:
    """The same for any order of keys, and with or without fields that are null."""
    plain = msgspec.structs.replace(request, id=None, stream=None, ack=None)
    return digest(msgspec.json.encode(msgspec.to_builtins(plain, str_keys=True), order="sorted"))


@dataclass(eq=False, slots=True)
class Segment:
    """A small stream, which is only ever appended to, and then deleted whole."""

    name: str
    messages: int = 0
    """With any whose writes failed, since those may be there too."""
    size: int = 0
    records: list["Record"] = field(default_factory=list)
    is_deleted: bool = False

    @property
    def prefix(self) -> str:
        return f"midspan.store.{VERSION}.{self.name.removeprefix(SEGMENT)}"


class Piece(NamedTuple):
    """One message: a record's bytes from `start` to `stop`."""

    start: int
    stop: int
    segment: Segment
    format_1_subject: str | None = None


@dataclass(eq=False, slots=True)
class Record:
    """Of the whole records with one `key`, that with the highest `serial` says what has become of the id."""

    kind: Kind
    key: str
    fingerprint: str = UNKNOWN
    expires: int = 0
    """0 for never."""
    retention: int = 0
    """Of a job: how long its result is to be kept."""
    priority: int = 0
    user: str = UNKNOWN
    serial: int = 0
    size: int = 0
    pieces: dict[int, Piece] = field(default_factory=dict)
    """By their starts."""
    hides: tuple[Segment, ...] = ()
    """Where older bytes of its key may lie. If it left the disk before them, they would count again."""
    is_wanted: bool = True
    outcome: State | None = None
    """Of a result, once it is known. It is not on the disk."""

    @classmethod
    def of_job(cls, key: str, request: Request, retention: int, owner: str = "") -> "Record":
        user = digest(request.user) if request.user else UNKNOWN
        if owner:
            user = OWNED + owner
        return cls(
            "job",
            key,
            fingerprint_of(request),
            retention=retention,
            priority=request.priority or 0,
            user=STAYS + user if request.runs_on == "premises" else user,
        )

    @classmethod
    def of_object(cls, name: str, owner: str, expires: int) -> "Record":
        """The gateway makes up its name, which is no user's text, and so can stand in the fingerprint's place."""
        return cls("object", object_key(name, owner), name, expires, user=OWNED + owner if owner else UNKNOWN)

    @property
    def stays_on_premises(self) -> bool:
        return self.user.startswith(STAYS)

    @property
    def has_expired(self) -> bool:
        return 0 < self.expires <= now()

    @property
    def is_whole(self) -> bool:
        return bool(self.pieces) and sum(piece.stop - piece.start for piece in self.pieces.values()) == self.size

    def subject(self, piece: Piece) -> str:
        """It holds all but the text, so the store opens without reading a message."""
        names = (self.kind, self.key, self.fingerprint, self.user)
        numbers = (self.serial, self.expires, self.retention, self.priority, self.size, piece.start, piece.stop)
        return ".".join([piece.segment.prefix, *names, *map(str, numbers)])


def parse_subject(subject: str, segment: Segment) -> tuple[Record, Piece]:
    """Raises ValueError for one that `Record.subject` did not write."""
    kind, key, fingerprint, user, *numbers = subject.removeprefix(f"{segment.prefix}.").split(".")
    serial, expires, retention, priority, size, start, stop = map(int, numbers)
    if kind not in get_args(Kind):
        raise ValueError(kind)
    record = Record(cast(Kind, kind), key, fingerprint, expires, retention, priority, user, serial, size)
    return record, Piece(start, stop, segment)
