"""Two network namespaces with a cable between them."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ADDRESSES = {"edge": "10.77.0.1", "cloud": "10.77.0.2"}
BEHIND_NAT = "ct state established accept; drop"


def ip(*arguments, check=True):
    return subprocess.run(["ip", *arguments], check=check, capture_output=True).returncode


@contextlib.contextmanager
def two_networks():
    """Gives each site's command prefix."""
    names = {site: f"midspan-{os.getpid()}-{site}" for site in ADDRESSES}
    if not shutil.which("ip") or ip("netns", "add", names["edge"], check=False):
        pytest.skip("needs iproute2 and the right to make network namespaces")
    try:
        ip("netns", "add", names["cloud"])
        ip("-n", names["edge"], "link", "add", "wan", "type", "veth", "peer", "name", "wan", "netns", names["cloud"])
        for site, name in names.items():
            ip("-n", name, "address", "add", f"{ADDRESSES[site]}/24", "dev", "wan")
            for interface in ("lo", "wan"):
                ip("-n", name, "link", "set", interface, "up")
            ip("-n", name, "route", "change", "10.77.0.0/24", "dev", "wan", "congctl", "reno")
        yield {site: ["ip", "netns", "exec", name] for site, name in names.items()}
    finally:
        for name in names.values():
            ip("netns", "delete", name, check=False)


@contextlib.contextmanager
def inside(prefix):
    """Sockets, threads and processes that this thread makes meanwhile are in that site's network."""
    enter = ctypes.CDLL(None).setns
    with Path("/proc/thread-self/ns/net").open() as home, Path("/run/netns", prefix[-1]).open() as there:
        assert enter(there.fileno(), 0) == 0
        try:
            yield
        finally:
            assert enter(home.fileno(), 0) == 0


def firewall(prefix, rules):
    """Replaces the rules for what comes in by the cable."""
    if not shutil.which("nft"):
        pytest.skip("needs nftables")
    chain = f"chain input {{ type filter hook input priority 0; iifname lo accept; {rules}; }}"
    subprocess.run(
        [*prefix, "nft", "-f", "-"], input=f"flush ruleset\ntable inet wall {{\n{chain}\n}}", text=True, check=True
    )
