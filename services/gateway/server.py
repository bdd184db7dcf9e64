"""The HTTP server that holds the routes: how many connections it keeps, for how long, and how it stops."""

import asyncio
import contextlib
import resource
import socket
from collections.abc import Iterator

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 4096
MAX_HEADER_BYTES = 64 << 10
IDLE_SECONDS = 75
"""Longer than clients keep an idle connection, so that they never send into one that is closing."""


class _Connection(H11Protocol):
    """Ends when the peer neither asks nor reads. uvicorn's own timer starts only after a reply, and any byte stops it.

    The parser is h11, since with httptools headers have no limit, and an offer to upgrade loses the request's body.
    """

    _alarm: asyncio.TimerHandle | None = None
    _unsent = 0
    """What the peer had yet to read when the alarm last rang, unless it has caught up since."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_alarm()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._alarm:
            self._alarm.cancel()

    def on_response_complete(self) -> None:
        self._set_alarm()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def _set_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm = self.loop.call_later(self.timeout_keep_alive, self._ring)

    def _ring(self) -> None:
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        if self._unsent and self._unsent == before:
            self.transport.abort()  # Closing would wait for the peer to read.
            return
        if not self.cycle or self.cycle.response_complete:
            self.transport.close()
        self._set_alarm()

    def send_400_response(self, msg: str) -> None:
        """A body can turn out to be malformed when a route already has the request, or has answered it."""
        if self.cycle:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        self.transport.close()


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            limit_concurrency=MAX_CONNECTIONS,
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process has its own handlers."""
        yield

    async def serve_on(self, listener: socket.socket) -> None:
        """Runs until it is cancelled, and then cuts short the requests in hand."""
        _allow_open_files(2 * MAX_CONNECTIONS)
        serving = asyncio.create_task(self.serve([listener]))
        try:
            await asyncio.shield(serving)
        finally:
            self.should_exit = True
            await serving

    async def drain(self) -> None:
        """Takes no more connections, and returns once the requests in hand have been answered."""
        if self.started:
            for listener in self.servers:
                listener.close()
            for connection in list(self.server_state.connections):
                connection.shutdown()
            while self.server_state.tasks:
                await asyncio.sleep(0.02)


def _allow_open_files(count: int) -> None:
    """Most shells allow 1,024, past which connections would be dropped without a word."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
