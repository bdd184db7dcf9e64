"""Listening sockets, with a failure that says which flag to change."""

import os
import socket

from midspan.shared.errors import MidspanError


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError, ValueError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number).lower() if number > 0 else "it has no such address"
        raise MidspanError(f"cannot use {host} port {port}: {reason}; choose another {flag}") from None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
