"""Server-sent events. The status line waits for the first of them, so that a quick refusal has its proper status."""

import asyncio

from starlette.types import Send

KEEP_ALIVE_SECONDS = 2.0
HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class EventStream:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._quiet = True
        self.begun = False

    async def write(self, events: bytes, last: bool = False) -> None:
        self._quiet = False
        if not self.begun:
            self.begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": HEADERS})
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})

    async def keep_alive(self, event: bytes) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._quiet:
                await self.write(event)
            self._quiet = True
