"""What each HTTP API provides: it turns one request into jobs, and their replies into its own words."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar

import msgspec

from midspan.shared.errors import MidspanError
from midspan.shared.jobs import Reply

Json: TypeAlias = dict[str, Any]
Body = TypeVar("Body")

STATUSES = {
    "invalid_request": 400,
    "prompt_too_long": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "model_not_found": 404,
    "method_not_allowed": 405,
    "too_slow": 408,
    "too_large": 413,
    "overloaded": 429,
    "unavailable": 503,
    "worker_lost": 503,
    "timeout": 504,
}


class Refusal(NamedTuple):
    status: int
    body: Json
    event: bytes
    """For a stream that has already begun."""


class Dialect(Protocol):
    request_type: ClassVar[Any]
    """The Struct that it decodes a body into."""
    keep_alive: bytes
    model: str | None
    """The name that the caller used, and then the name to answer with."""
    stream: bool
    jobs: list[Json]
    """Each is a request of the job API."""

    def __init__(self, body: bytes) -> None: ...

    @staticmethod
    def refuse(error: MidspanError) -> Refusal: ...

    def whole(self, replies: Sequence[Reply]) -> Json: ...

    def events(self, job: int, delta: Reply) -> Iterator[bytes]: ...

    def closing(self) -> Iterator[bytes]: ...


def invalid(message: str, field: str | None = None) -> MidspanError:
    return MidspanError(f"{message} - at `$.{field}`" if field else message, "invalid_request")


def field_of(error: MidspanError) -> str | None:
    found = re.search(r"at `\$\.([^`]+)`$", error.message) or re.search("field `([^`]+)`", error.message)
    return found[1] if found else None


def decode(body: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid(str(error)[:500]) from None


def event(data: Json, name: str = "") -> bytes:
    """JSON has no bare line break, so no text can end an event early."""
    return b"%sdata: %s\n\n" % (f"event: {name}\n".encode() if name else b"", msgspec.json.encode(data))
