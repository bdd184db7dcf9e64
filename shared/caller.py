"""Connects a caller of the job API to the broker."""

from collections import deque

import nats

from midspan.shared.bus import broker_address
from midspan.shared.connection import Connection
from midspan.shared.errors import MidspanError


async def connect_caller(url: str, api_key: str | None) -> Connection:
    causes: deque[Exception] = deque(maxlen=1)

    async def note(error: Exception) -> None:
        causes.append(error)

    host, port = broker_address(url)
    connection = Connection()
    try:
        # Left alone, nats-py tries a first connection for two minutes.
        await connection.connect(
            url, token=api_key, allow_reconnect=False, max_reconnect_attempts=1, reconnect_time_wait=0, error_cb=note
        )
    except (OSError, nats.errors.Error) as error:
        cause = causes[0] if causes else error
        reason = str(cause) or type(cause).__name__
        message = f"cannot reach NATS at {host}:{port} ({reason}); is `midspan up` running?"
        raise MidspanError(message, "unavailable") from None
    return connection
