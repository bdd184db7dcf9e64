"""Listening sockets, with a failure that says which flag to change."""

import ipaddress
import os
import socket

from midspan.shared.errors import MidspanError
from midspan.shared.settings import Settings


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError, ValueError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number).lower() if number > 0 else "it has no such address"
        raise MidspanError(f"cannot use {host} port {port}: {reason}; choose another {flag}") from None


def listen_for_http(settings: Settings) -> socket.socket:
    listener = listen(settings.http_host, settings.http_port, "--http-port")
    guarded = settings.api_key or settings.allows_unauthenticated("gateway")
    if not guarded and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        listener.close()
        raise MidspanError(
            f"on {settings.http_host}, whoever reaches the gateway could use the model; "
            "give --api-key, or --allow-unauthenticated gateway"
        )
    return listener


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
