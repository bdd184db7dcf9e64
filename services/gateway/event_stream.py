"""Server-sent events. The status line waits for the first of them, so that a quick refusal has its proper status."""

import asyncio
from typing import Any

import msgspec
from starlette.types import Send

KEEP_ALIVE_SECONDS = 2.0
HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def sse_event(data: dict[str, Any], name: str = "") -> bytes:
    """JSON has no bare line break, so no text can end an event early."""
    event = b"data: %s\n\n" % msgspec.json.encode(data)
    return f"event: {name}\n".encode() + event if name else event


class EventStream:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._is_quiet = True
        self.has_begun = False

    async def write(self, events: bytes, last: bool = False) -> None:
        self._is_quiet = False
        if not self.has_begun:
            self.has_begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": HEADERS})
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})

    async def keep_alive(self, event: bytes) -> None:
        """Sends the event whenever the stream has been quiet, until it is cancelled."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._is_quiet:
                await self.write(event)
            self._is_quiet = True
