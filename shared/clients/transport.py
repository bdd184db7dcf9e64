"""What carries a client's calls to the job API: NATS, or the gateway's HTTP."""

from collections.abc import AsyncGenerator
from typing import Any, Protocol

import msgspec

from midspan.shared.protocol.errors import invalid
from midspan.shared.protocol.jobs import Failure, Reply


class Transport(Protocol):
    async def ask(self, subject: str, body: dict[str, Any]) -> bytes:
        """The one reply, whole. It may be a failure."""

    def replies(self, request: dict[str, Any]) -> AsyncGenerator[Reply, None]:
        """Runs a job. Raises if it fails, and cancels it if it is closed early."""

    async def close(self) -> None: ...


def answer_in(reply: bytes) -> dict[str, Any]:
    """Raises if it is a failure."""
    answer: dict[str, Any] = msgspec.json.decode(reply)
    if "error" in answer:
        raise msgspec.convert(answer["error"], Failure).as_error()
    return answer


def encoded(request: dict[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(request)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"the request cannot be written as JSON: {error}") from None
