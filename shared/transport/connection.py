"""nats-py's client, mended for a socket that dies under a write."""

import contextlib
from collections.abc import Callable
from typing import Any

from nats.aio.client import Client


class Connection(Client):
    """Such a write is dropped, as on asyncio's own loop, and the loss of the connection is reported as any other.

    uvloop raises RuntimeError there. That ends nats-py's writing or reconnecting task, and reaches whoever publishes.
    """

    @property
    def _transport(self) -> Any:
        return self._mended

    @_transport.setter
    def _transport(self, transport: Any) -> None:
        self._mended = transport
        if transport is None:
            return

        async def drain(original: Callable[[], Any] = transport.drain) -> None:
            """A client that is closing must get to the end of that."""
            with contextlib.suppress(*[OSError] * self.is_closed):
                await original()

        transport.write, transport.writelines = _forgiving(transport.write), _forgiving(transport.writelines)
        transport.drain = drain


def _forgiving(write: Callable[[Any], None]) -> Callable[[Any], None]:
    def attempt(data: Any) -> None:
        with contextlib.suppress(RuntimeError):
            write(data)

    return attempt
