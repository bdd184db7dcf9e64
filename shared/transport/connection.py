"""nats-py's client, for a caller on any event loop, whose socket may die under a write."""

import contextlib
from typing import Any

from nats.aio.client import Client
from nats.errors import ConnectionClosedError


class Connection(Client):
    """On a plain uvloop such a write raises RuntimeError, where callers expect one of nats-py's own errors."""

    async def publish(self, *arguments: Any, **options: Any) -> None:
        try:
            await super().publish(*arguments, **options)
        except RuntimeError as error:
            raise ConnectionClosedError from error

    async def flush(self, *arguments: Any, **options: Any) -> None:
        try:
            await super().flush(*arguments, **options)
        except RuntimeError as error:
            raise ConnectionClosedError from error

    async def close(self) -> None:
        """What is still unsent is lost with a socket that has died, which is no reason to fail."""
        with contextlib.suppress(OSError, RuntimeError):
            await super().close()
