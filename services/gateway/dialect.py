"""What each HTTP API provides: it turns one request into jobs, and their replies into its own words."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar

import msgspec

from midspan.services.gateway.strict_calls import StrictCalls
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Reply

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
    "invalid_output": 422,
    "overloaded": 429,
    "unavailable": 503,
    "worker_lost": 503,
    "timeout": 504,
}

_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class Open(msgspec.Struct):
    """An object that clients send back as some server gave it, often with empty fields that we do not know.

    Those pass, as do the `idle` ones, which cannot change an answer. `refuse_unread` refuses the rest.
    """

    idle: ClassVar[tuple[str, ...]] = ()


class HttpError(NamedTuple):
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
    strict_calls: StrictCalls
    """What `whole` and `events` have read, to be checked before their result is sent."""

    def __init__(self, body: bytes) -> None: ...

    @staticmethod
    def refuse(error: MidspanError) -> HttpError: ...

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


def refuse_unread(body: bytes, request: msgspec.Struct, *names: str) -> None:
    """Looks through the `Open` objects under these fields of a request that was decoded from `body`."""
    sent = decode(body, dict[str, msgspec.Raw])
    for name in names:
        if name in sent:
            try:
                _refuse_unread(decode(bytes(sent[name]), object), getattr(request, name), name)
            except RecursionError:
                raise invalid("this is nested too deeply", name) from None


def _refuse_unread(sent: Any, read: object, path: str) -> None:
    if isinstance(read, list):
        for index, item in enumerate(read):
            _refuse_unread(sent[index], item, f"{path}[{index}]")
    elif isinstance(read, Open):
        for name, value in sent.items():
            if name in read.__struct_fields__:
                _refuse_unread(value, getattr(read, name), f"{path}.{name}")
            elif value and name not in read.idle:
                raise invalid("this field is not supported", f"{path}.{name[:100]}")


def without_billing_header(system: str) -> str:
    """Claude Code opens its system prompt with a line that changes in every request, which defeats the prefix cache."""
    return _BILLING_HEADER.sub("", system)


def identifier(value: object) -> str | None:
    """A name for an end user or a cache, which some clients send as a number."""
    if value is None or isinstance(value, str):
        return value or None
    return msgspec.json.encode(value).decode()


def joint_salt(cache_salt: str | None, *others: str | None) -> str | None:
    """One `cache_salt` that differs wherever any of its parts does."""
    if not any(others):
        return cache_salt
    return hashlib.sha256(msgspec.json.encode([cache_salt, *others])).hexdigest()


def event(data: Json, name: str = "") -> bytes:
    """JSON has no bare line break, so no text can end an event early."""
    return b"%sdata: %s\n\n" % (f"event: {name}\n".encode() if name else b"", msgspec.json.encode(data))
