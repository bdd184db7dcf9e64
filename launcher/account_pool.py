"""Lends each caller's connection an account of its own, and takes it back once the caller has gone."""

import asyncio
import contextlib
import json
from collections import deque
from collections.abc import Callable
from typing import Any

import nats

from midspan.launcher.broker_accounts import CALLER_ACCOUNTS
from midspan.shared.transport.connection import Connection

MAX_CONNECTIONS = 1 << 16
"""As many as nats-server takes, so that one page lists them all."""
MAX_CLEANERS = 16
SETTLE_SECONDS = 0.2
"""The broker ends a cleaning in the background."""
RETRY_SECONDS = 0.02


async def ignore_error(_: Exception) -> None:
    """The broker's own log has the cause of a connection that fails."""


async def list_connections(system: Connection) -> dict[str, Any]:
    query = json.dumps({"limit": MAX_CONNECTIONS, "auth": True}).encode()
    answer = await system.request("$SYS.REQ.SERVER.PING.CONNZ", query, timeout=5)
    listing: dict[str, Any] = json.loads(answer.data)["data"]
    return listing


class AccountPool:
    """The callers' accounts in one run of the broker.

    The broker goes on routing a job's replies into an account after its caller has gone. So an account is cleaned of
    those routes before it is lent again.
    """

    def __init__(self, system: Callable[[], Connection], cleaner_url: str) -> None:
        self._system = system
        self._cleaner_url = cleaner_url
        self._free = deque(CALLER_ACCOUNTS)
        self._lent: dict[str, int] = {}
        """The id of the connection that has each."""
        self._reclaiming: asyncio.Task[None] | None = None

    async def lend(self, connection_id: int) -> str | None:
        if len(self._free) < len(CALLER_ACCOUNTS) // 2:
            self._start_reclaiming()
        # A pass that was under way may have begun before the last callers left.
        for _ in range(2):
            if not self._free:
                reclaiming = self._start_reclaiming()
                while not self._free and not reclaiming.done():
                    await asyncio.sleep(RETRY_SECONDS)
        if not self._free:
            return None
        account = self._free.popleft()
        self._lent[account] = connection_id
        return account

    def _start_reclaiming(self) -> asyncio.Task[None]:
        if not self._reclaiming or self._reclaiming.done():
            self._reclaiming = asyncio.create_task(self._reclaim())
        return self._reclaiming

    async def _reclaim(self) -> None:
        lent = dict(self._lent)
        with contextlib.suppress(nats.errors.Error, OSError):
            listing = await list_connections(self._system())
            connected = {connection["cid"] for connection in listing["connections"]}
            unused = [account for account, connection_id in lent.items() if connection_id not in connected]
            for start in range(0, len(unused), MAX_CLEANERS):
                # One that fails stays lent, for the next pass.
                await asyncio.gather(*map(self._clean, unused[start : start + MAX_CLEANERS]), return_exceptions=True)
        await asyncio.sleep(SETTLE_SECONDS)

    async def _clean(self, account: str) -> None:
        """The broker drops a route when the last subscription that matches its reply subject ends."""
        cleaner = Connection()
        await cleaner.connect(self._cleaner_url, name=account, allow_reconnect=False, error_cb=ignore_error)
        try:
            everything = await cleaner.subscribe(">")
            await everything.unsubscribe()
            await cleaner.flush()
            await cleaner.flush()  # nats-py's first ping overtakes what it has not written yet.
        finally:
            await cleaner.close()
        del self._lent[account]
        asyncio.get_running_loop().call_later(SETTLE_SECONDS, self._free.append, account)
