"""One message to the job API: who sent it, and by which way."""

import ipaddress
import re
import time
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote

import msgspec
from nats.aio.msg import Msg

from midspan.shared.access.keys_file import Key
from midspan.shared.protocol import identity

_HTTP_ROUTE = re.compile(r"/[a-z0-9/_{}]{1,48}")


class _Connection(msgspec.Struct):
    """As the broker describes a caller's."""

    user: str = ""
    host: str = ""


@dataclass
class Call:
    route: str
    inbox: str = ""
    size: int = 0
    proof: str | None = None
    address: str | None = None
    model: str | None = None
    """The name that an HTTP caller asked for."""
    traceparent: str | None = None
    key: Key | None = None
    """The gate sets it."""
    prompt_tokens: int = 0
    """What it has used, if it is no job."""
    began: float = field(default_factory=time.monotonic)

    @classmethod
    def read(cls, message: Msg) -> Self:
        headers = {name.lower(): value for name, value in (message.headers or {}).items()}
        try:
            connection = msgspec.json.decode(headers.get(identity.BROKER_HEADER, "{}"), type=_Connection)
        except (msgspec.DecodeError, RecursionError):
            connection = _Connection()
        call = cls(message.subject, message.reply, len(message.data), traceparent=headers.get("traceparent"))
        if identity.KEY_HEADER in headers:
            call.proof = identity.proof_of(headers[identity.KEY_HEADER])
        elif connection.user.startswith(identity.PROVEN_USER):
            call.proof = connection.user.removeprefix(identity.PROVEN_USER)
        if identity.MODEL_HEADER in headers:
            call.model = unquote(headers[identity.MODEL_HEADER])
        # The broker gives the address of a caller, and not that of the gateway, which describes its own caller.
        route = headers.get(identity.ROUTE_HEADER, "")
        if not connection.host and _HTTP_ROUTE.fullmatch(route):
            call.route = route
        call.address = _address(connection.host or headers.get(identity.ADDRESS_HEADER, ""))
        return call

    @property
    def owner(self) -> str:
        """Empty for all who have no named key."""
        return self.key.owner if self.key else ""


def _address(text: str) -> str | None:
    """An IPv6 address may end in a zone, which can be any text."""
    try:
        return str(ipaddress.ip_address(text.partition("%")[0]))
    except ValueError:
        return None
