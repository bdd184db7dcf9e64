"""Connects a caller of the job API to the broker."""

from collections import deque
from typing import Any

import nats

from midspan.shared.protocol.addresses import broker_address, names_user
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.transport.connection import Connection
from midspan.shared.transport.logins import caller_options

CONNECT_SECONDS = 5
MAX_ATTEMPTS = 3


async def connect_caller(url: str, api_key: str | None) -> Connection:
    options = caller_options(url, api_key)
    try:
        return await _connect(url, options)
    except MidspanError as error:
        if error.code != "unauthorized" or not options.get("token"):
            raise
    # The key may be the gateway's alone, and a broker with a `no_auth_user` refuses any token.
    return await _connect(url, options | {"token": None})


async def _connect(url: str, options: dict[str, Any]) -> Connection:
    causes: deque[Exception] = deque(maxlen=1)

    async def note(error: Exception) -> None:
        causes.append(error)

    # Left alone, nats-py tries a first connection for two minutes.
    once: dict[str, Any] = {"allow_reconnect": False, "max_reconnect_attempts": 1, "reconnect_time_wait": 0}
    for attempts_left in reversed(range(MAX_ATTEMPTS)):
        connection = Connection()
        try:
            await connection.connect(**options | once, error_cb=note, connect_timeout=CONNECT_SECONDS)
        except (OSError, nats.errors.Error) as error:
            cause = causes[0] if causes else error
            # A broker that has just started hangs up on those who came before it could admit them.
            if attempts_left and isinstance(cause, ConnectionResetError | BrokenPipeError):
                continue
            raise _failure(url, cause) from None
        if connection.is_connected:
            return connection
        # A broker that takes 2 s to admit a caller pings it first, and nats-py then returns with no connection.
        await connection.close()
    raise _failure(url, TimeoutError("it is too busy to admit a caller"))


def _failure(url: str, cause: Exception) -> MidspanError:
    host, port = broker_address(url)
    broker = f"NATS at {host}:{port}"
    reason = str(cause) or type(cause).__name__
    if "authorization violation" in reason.lower():
        wrong = "the user or password in its URL is wrong" if names_user(url) else "the API key is missing or wrong"
        return MidspanError(f"{broker} refused this caller: {wrong}", "unauthorized")
    if "maximum account active connections" in reason.lower():
        return MidspanError(f"{broker} has as many callers as it takes; let jobs share one client", "overloaded")
    return MidspanError(f"cannot reach {broker} ({reason}); is `midspan up` running?", "unavailable")
