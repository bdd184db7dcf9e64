"""Answers the broker's auth callout: checks a caller's key, and puts its connection alone in an account.

Permissions alone cannot keep callers apart. Each needs `_INBOX.>`, and may then subscribe to all of it.
"""

import asyncio
import base64
import contextlib
import hmac
import json
import secrets
import threading
from typing import Any

import nats
from nats.aio.msg import Msg

from midspan.launcher.account_pool import RETRY_SECONDS, AccountPool, ignore_error, list_connections
from midspan.launcher.broker_accounts import CALLER_PERMISSIONS, CALLOUT_USER, NO_ROOM, USERS, Passwords
from midspan.launcher.nkeys import Signer
from midspan.shared.protocol.addresses import with_user
from midspan.shared.transport.connection import Connection

CLEANER = "cleaner"
POLL_SECONDS = 0.1


def _matches(offered: str, secret: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), secret.encode())


async def _turn_away_early_callers(system: Connection) -> None:
    """No one heard their callouts, so they would wait out a timeout where they can try again at once."""
    listing = await list_connections(system)
    for connection in listing["connections"]:
        awaits_an_account = "lang" in connection and "account" not in connection
        if awaits_an_account and connection.get("authorized_user") not in USERS:
            order = json.dumps({"cid": connection["cid"]}).encode()
            await system.request(f"$SYS.REQ.SERVER.{listing['server_id']}.KICK", order, timeout=5)


class AuthCallout:
    """Runs on a thread of its own for as long as the broker's launcher does, through any restart of the broker."""

    def __init__(self, url: str, passwords: Passwords, api_key: str | None) -> None:
        self.signer = Signer()
        self.ready = threading.Event()
        self._url = with_user(url, CALLOUT_USER, passwords[CALLOUT_USER])
        self._api_key = api_key
        self._cleaner_password = secrets.token_hex(16)
        self._pools: dict[str, AccountPool] = {}
        """Of the running broker alone, by its id."""
        self._answers: set[asyncio.Task[None]] = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    async def _serve(self) -> None:
        """It does not leave reconnecting to nats-py, which gives up after some errors."""
        while not self._stopping.is_set():
            system = Connection()
            self._system = system
            with contextlib.suppress(nats.errors.Error, OSError):
                await system.connect(
                    self._url,
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    error_cb=ignore_error,
                )
                await system.subscribe("$SYS.REQ.USER.AUTH", cb=self._receive)
                await _turn_away_early_callers(system)
                self.ready.set()
                while system.is_connected and not self._stopping.is_set():
                    await asyncio.sleep(POLL_SECONDS)
            if system.is_connected:
                await system.close()
            await asyncio.sleep(RETRY_SECONDS)

    async def _receive(self, message: Msg) -> None:
        """An answer may wait for a cleaner, whose own callout comes behind it."""
        task = asyncio.create_task(self._answer(message))
        self._answers.add(task)
        task.add_done_callback(self._answers.discard)

    async def _answer(self, message: Msg) -> None:
        claims = message.data.split(b".")[1]
        request = json.loads(base64.urlsafe_b64decode(claims + b"=="))["nats"]
        user = request["user_nkey"]
        server = request["server_id"]["id"]
        offered = request["connect_opts"]
        if offered.get("user") == CLEANER and _matches(offered.get("pass", ""), self._cleaner_password):
            response = self._admission(user, offered["name"], {})
        elif self._api_key and not _matches(offered.get("auth_token", ""), self._api_key):
            response = {"error": "a caller's API key is missing or wrong"}
        else:
            account = await self._pool(server).lend(request["client_info"]["id"])
            response = self._admission(user, account or NO_ROOM, CALLER_PERMISSIONS)
        with contextlib.suppress(nats.errors.Error, OSError):
            await message.respond(self.signer.sign(user, server, "authorization_response", response).encode())

    def _admission(self, user: str, account: str, permissions: dict[str, Any]) -> dict[str, Any]:
        unlimited = {"subs": -1, "data": -1, "payload": -1}
        return {"jwt": self.signer.sign(user, account, "user", permissions | unlimited)}

    def _pool(self, server: str) -> AccountPool:
        if server not in self._pools:
            cleaner_url = with_user(self._url, CLEANER, self._cleaner_password)
            self._pools = {server: AccountPool(lambda: self._system, cleaner_url)}
        return self._pools[server]
