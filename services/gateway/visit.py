"""Who made one HTTP request, and its line in the access log if the scheduler does not write that."""

import time
from dataclasses import dataclass

from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from midspan.shared.access.access_log import AccessLog, Entry
from midspan.shared.access.keys_file import Key
from midspan.shared.protocol.errors import FailureReply, MidspanError
from midspan.shared.protocol.statuses import HUNG_UP

UNKNOWN_ROUTE = "unknown"
"""A path is the caller's text, so only the pattern of one of our routes is logged."""
POLLED_ROUTES = "/", "/metrics", "/page/status", "/page/{file}"
"""They are logged only when they refuse."""


@dataclass
class Visit:
    address: str | None
    key: Key | None = None
    secret: str = ""
    """The key as the caller sent it."""
    status: int = HUNG_UP
    error: str | None = None
    reached_scheduler: bool = False
    """The scheduler logs what it gets, since only it knows the tokens of an answer that was cut short."""

    def refuse(self, error: MidspanError, status: int) -> None:
        self.status = status
        self.error = error.code
        if not isinstance(error, FailureReply):
            self.reached_scheduler = False


def visit_of(scope: Scope) -> Visit:
    visit: Visit = scope["midspan.visit"]
    return visit


@dataclass
class VisitLog:
    """ASGI middleware."""

    app: ASGIApp
    log: AccessLog

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def note_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status = message["status"]
            await send(message)

        client = scope.get("client")
        visit = Visit(client[0] if client else None)
        scope["midspan.visit"] = visit
        began = time.monotonic()
        try:
            await self.app(scope, receive, note_status)
        except Exception:
            visit.status = 500
            raise
        finally:
            if not visit.reached_scheduler:
                self._record(visit, scope, began)

    def _record(self, visit: Visit, scope: Scope, began: float) -> None:
        matching = (route.path_format for route in scope["app"].routes if route.matches(scope)[0] != Match.NONE)
        route = next(matching, UNKNOWN_ROUTE)
        is_routine = visit.status in (200, 304) and (route in POLLED_ROUTES or scope["method"] == "OPTIONS")
        if is_routine or route == "/health":
            return
        entry = Entry.now(visit.key.name if visit.key else None, route, visit.status, visit.error)
        entry.address = visit.address
        entry.total_ms = round(1000 * (time.monotonic() - began), 3)
        self.log.record(entry)
