"""More of the job store's subjects: the states of many jobs at once, and what the gateway keeps there."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from midspan.shared.protocol.jobs import JobId, Request

STATES = "midspan.v1.states"
MAX_STATES = 1000

State = Literal["waiting", "running", "completed", "failed", "cancelled", "not_found"]
UNFINISHED: tuple[State, ...] = "waiting", "running"


class StatesRequest(Struct, forbid_unknown_fields=True):
    ids: Annotated[list[JobId], Meta(max_length=MAX_STATES)]


class States(Struct):
    states: list[State]
    """One for each id."""


# These are the gateway's alone. An object is a few bytes under a name, which belong to the caller's key.

PUT_OBJECT = "midspan.gateway.put"
GET_OBJECT = "midspan.gateway.get"
LIST_OBJECTS = "midspan.gateway.list"
DELETE_OBJECT = "midspan.gateway.delete"
SUBMIT_HELD = "midspan.gateway.submit"
OF_THE_GATEWAY = PUT_OBJECT, GET_OBJECT, LIST_OBJECTS, DELETE_OBJECT, SUBMIT_HELD

OBJECT_NAME = r"^[a-z0-9_-]{1,80}\Z"
"""It goes into a subject."""
ObjectName = Annotated[str, Meta(pattern=OBJECT_NAME)]
Seconds = Annotated[int, Meta(ge=0, le=366 * 86_400)]


class PutObject(Struct, forbid_unknown_fields=True):
    name: ObjectName
    data: bytes
    replaces: int = 0
    """The revision that it must have now, or 0 if it must be new. Any other gives `duplicate_id`."""
    extra_seconds: Seconds = 0
    """It is kept for this long, and then for as long as a result."""
    not_after: Annotated[int, Meta(ge=1)] | None = None
    """It expires by then at the latest, in seconds since 1970."""


class ObjectRequest(Struct, forbid_unknown_fields=True):
    name: ObjectName


class StoredObject(Struct):
    revision: int
    expires_at: int
    """In seconds since 1970."""
    data: bytes = b""


class ListObjects(Struct, forbid_unknown_fields=True):
    prefix: ObjectName
    limit: Annotated[int, Meta(ge=1, le=1000)]
    after: str | None = None
    descending: bool = True


class ObjectNames(Struct):
    names: list[str]


class HeldSubmission(Struct, forbid_unknown_fields=True):
    request: Request
    extra_seconds: Seconds
    """Its result is kept for so much longer than others, to outlast the rest of its batch."""
