"""Keeps a link's TCP windows open through pauses.

Under Linux's default congestion control, a connection that has been idle for a moment returns to slow start, and
a prompt then takes several round trips in each direction. BBR remembers the path's rate.
"""

import contextlib
import functools
import ipaddress
import logging
import socket
import sys
from pathlib import Path

import psutil

log = logging.getLogger(__name__)

SLOW_START_AFTER_IDLE = Path("/proc/sys/net/ipv4/tcp_slow_start_after_idle")


def keep_window_open(connection: socket.socket) -> None:
    if sys.platform == "linux" and not ipaddress.ip_address(connection.getpeername()[0]).is_loopback:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
        except OSError:
            _warn_of_slow_start()


def keep_windows_open_to(peer: str) -> None:
    """torch.distributed does not expose its sockets, so they are found by the peer's address."""
    if sys.platform != "linux" or ipaddress.ip_address(peer).is_loopback:
        return
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr and connection.raddr.ip == peer:
            # A socket of an earlier link may be closing at this moment.
            with contextlib.suppress(OSError), socket.fromfd(connection.fd, connection.family, connection.type) as copy:
                keep_window_open(copy)


@functools.cache
def _warn_of_slow_start() -> None:
    if SLOW_START_AFTER_IDLE.exists() and SLOW_START_AFTER_IDLE.read_text().strip() != "0":
        log.warning(
            "the link cannot use BBR, so a prompt after a pause will take extra round trips; "
            "run `sysctl net.ipv4.tcp_slow_start_after_idle=0` on this machine"
        )
