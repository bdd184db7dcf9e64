"""Keeps a link's TCP windows open through pauses.

Under Linux's default congestion control, a connection that has been idle for a moment starts slowly again, and
a prompt then takes several round trips in each direction. BBR remembers the path's rate.
"""

import ipaddress
import logging
import socket
import sys
from pathlib import Path

import psutil

log = logging.getLogger(__name__)

RESTARTS_SLOWLY = Path("/proc/sys/net/ipv4/tcp_slow_start_after_idle")


def keep_windows_open(peer: str) -> None:
    """The collectives do not give their sockets out, so they are found by the peer's address."""
    if sys.platform != "linux" or ipaddress.ip_address(peer).is_loopback:
        return
    try:
        for connection in psutil.Process().net_connections("tcp"):
            if connection.raddr and connection.raddr.ip == peer:
                with socket.fromfd(connection.fd, connection.family, connection.type) as same:
                    same.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
    except (OSError, psutil.Error):
        if RESTARTS_SLOWLY.exists() and RESTARTS_SLOWLY.read_text().strip() != "0":
            log.warning("the link cannot use BBR, so a prompt after a pause will take extra round trips; "
                        "run `sysctl net.ipv4.tcp_slow_start_after_idle=0` on this machine")  # fmt: skip
