"""Answers the broker's auth callout: checks a caller's key, and puts its connection alone in an account.

Permissions alone cannot keep callers apart. Each needs `_INBOX.>`, and may then subscribe to all of it.
"""

import asyncio
import base64
import binascii
import contextlib
import hmac
import json
import secrets
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import nats
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from nats.aio.msg import Msg

from midspan.launcher.broker_accounts import (
    CALLER_ACCOUNTS,
    CALLER_PERMISSIONS,
    CALLOUT_USER,
    NO_ROOM,
    USERS,
    Passwords,
)
from midspan.shared.protocol.addresses import with_user
from midspan.shared.transport.connection import Connection

CLEANER = "cleaner"
MAX_CONNECTIONS = 1 << 16
"""As many as nats-server takes, so that one page lists them all."""
MAX_CLEANERS = 16
SETTLE_SECONDS = 0.2
"""The broker ends a cleaning in the background."""
RETRY_SECONDS = 0.02


class Signer:
    """An account nkey, and the JWTs that it signs."""

    def __init__(self) -> None:
        self._key = Ed25519PrivateKey.generate()
        public = b"\0" + self._key.public_key().public_bytes_raw()
        checksum = binascii.crc_hqx(public, 0).to_bytes(2, "little")
        self.issuer = base64.b32encode(public + checksum).decode()

    def sign(self, subject: str, audience: str, kind: str, body: dict[str, Any]) -> str:
        header = {"typ": "JWT", "alg": "ed25519-nkey"}
        claims = {"iss": self.issuer, "sub": subject, "aud": audience, "nats": body | {"type": kind, "version": 2}}
        signed = ".".join(_encode(json.dumps(part).encode()) for part in (header, claims))
        return f"{signed}.{_encode(self._key.sign(signed.encode()))}"


def _encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _matches(offered: str, secret: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), secret.encode())


async def _ignore(_: Exception) -> None:
    """The broker's own log has the cause of a connection that fails."""


async def _census(system: Connection) -> dict[str, Any]:
    query = json.dumps({"limit": MAX_CONNECTIONS, "auth": True}).encode()
    answer = await system.request("$SYS.REQ.SERVER.PING.CONNZ", query, timeout=5)
    census: dict[str, Any] = json.loads(answer.data)["data"]
    return census


async def _turn_away_early_callers(system: Connection) -> None:
    """No one heard their callouts, so they would wait out a timeout where they can try again at once."""
    census = await _census(system)
    for one in census["connections"]:
        if "lang" in one and "account" not in one and one.get("authorized_user") not in USERS:
            order = json.dumps({"cid": one["cid"]}).encode()
            await system.request(f"$SYS.REQ.SERVER.{census['server_id']}.KICK", order, timeout=5)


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
            connected = {one["cid"] for one in (await _census(self._system()))["connections"]}
            left = [account for account, connection_id in lent.items() if connection_id not in connected]
            for start in range(0, len(left), MAX_CLEANERS):
                # One that fails stays lent, for the next pass.
                await asyncio.gather(*map(self._clean, left[start : start + MAX_CLEANERS]), return_exceptions=True)
        await asyncio.sleep(SETTLE_SECONDS)

    async def _clean(self, account: str) -> None:
        """The broker drops a route when the last subscription that matches its reply subject ends."""
        cleaner = Connection()
        await cleaner.connect(self._cleaner_url, name=account, allow_reconnect=False, error_cb=_ignore)
        try:
            everything = await cleaner.subscribe(">")
            await everything.unsubscribe()
            await cleaner.flush()
            await cleaner.flush()  # nats-py's first ping overtakes what it has not written yet.
        finally:
            await cleaner.close()
        del self._lent[account]
        asyncio.get_running_loop().call_later(SETTLE_SECONDS, self._free.append, account)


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
            self._system = system = Connection()
            with contextlib.suppress(nats.errors.Error, OSError):
                await system.connect(
                    self._url, allow_reconnect=False, max_reconnect_attempts=1, reconnect_time_wait=0, error_cb=_ignore
                )
                await system.subscribe("$SYS.REQ.USER.AUTH", cb=self._receive)
                await _turn_away_early_callers(system)
                self.ready.set()
                while system.is_connected and not self._stopping.is_set():
                    await asyncio.sleep(5 * RETRY_SECONDS)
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
        user, server = request["user_nkey"], request["server_id"]["id"]
        offered = request["connect_opts"]
        if offered.get("user") == CLEANER and _matches(offered.get("pass", ""), self._cleaner_password):
            verdict = self._admission(user, offered["name"], {})
        elif self._api_key and not _matches(offered.get("auth_token", ""), self._api_key):
            verdict = {"error": "a caller's API key is missing or wrong"}
        else:
            account = await self._pool(server).lend(request["client_info"]["id"])
            verdict = self._admission(user, account or NO_ROOM, CALLER_PERMISSIONS)
        with contextlib.suppress(nats.errors.Error, OSError):
            await message.respond(self.signer.sign(user, server, "authorization_response", verdict).encode())

    def _admission(self, user: str, account: str, permissions: dict[str, Any]) -> dict[str, Any]:
        unlimited = {"subs": -1, "data": -1, "payload": -1}
        return {"jwt": self.signer.sign(user, account, "user", permissions | unlimited)}

    def _pool(self, server: str) -> AccountPool:
        if server not in self._pools:
            cleaner_url = with_user(self._url, CLEANER, self._cleaner_password)
            self._pools = {server: AccountPool(lambda: self._system, cleaner_url)}
        return self._pools[server]
