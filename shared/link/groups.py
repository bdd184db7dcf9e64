"""Stand-alone two-rank process groups, on a torch.distributed back end that both ends support."""

import ipaddress
import os
import socket
from datetime import timedelta
from typing import Any

import msgspec
import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from midspan.shared.link.rendezvous import RENDEZVOUS_SECONDS, Rendezvous, address_for
from midspan.shared.transport.ports import route_to


class End(msgspec.Struct):
    """What one end tells the other before they connect."""

    address: str
    device: str
    card: str
    """It tells two NPUs apart, since ends that share one must use gloo. It is empty for other devices."""


def collectives_between(one: End, other: End) -> str:
    """Chooses HCCL or gloo, but never NCCL.

    NCCL's posted receive is a running kernel, and loading another kernel may wait for all that run, so the two ends
    can deadlock. torch also polls NCCL, once a millisecond, in any wait that has a timeout.
    """
    return "hccl" if one.device == other.device == "npu" and one.card != other.card else "gloo"


class Groups:
    """Opens a link's process groups. They are apart from the world group, so that a link can die and be rebuilt."""

    def __init__(
        self, store: Rendezvous, rank: int, device: torch.device, broker: str, host: str | None, exposed: bool = False
    ) -> None:
        self._store = store
        self.rank = rank
        self._gloo_devices: dict[int, Any] = {}
        own = End(_own_address(host, broker), *_card(device))
        store.set(f"end/{rank}", msgspec.msgpack.encode(own))
        peer = msgspec.msgpack.decode(store.get(f"end/{1 - rank}"), type=End)
        self.address = own.address if host else address_for(peer.address, own.address)
        if not exposed and not ipaddress.ip_address(self.address).is_loopback:
            raise ValueError(
                f"the collectives would listen on {self.address} with no authentication; "
                "use --link tls, or on a private network give --allow-unauthenticated link"
            )
        store.set(f"address/{rank}", self.address)
        self.peer_address = store.get(f"address/{1 - rank}").decode()
        self.collectives = collectives_between(own, peer)
        if self.collectives == "hccl" and not self._both_have_their_interface():
            self.collectives = "gloo"
        self.device = torch.device("cpu") if self.collectives == "gloo" else device
        # gloo takes a short message into a longer buffer, but HCCL needs the exact size beforehand.
        self.receives_ahead = self.collectives == "gloo"

    def _both_have_their_interface(self) -> bool:
        """HCCL keeps to one network interface for a process's life, and its ranks may have taken another."""
        taken = os.environ.get("HCCL_SOCKET_IFNAME")
        can_use = taken not in psutil.net_if_addrs() or taken == interface_of(self.address)
        self._store.set(f"interface/{self.rank}", msgspec.msgpack.encode(can_use))
        peer_can_use = msgspec.msgpack.decode(self._store.get(f"interface/{1 - self.rank}"), type=bool)
        return can_use and peer_can_use

    def open(self, channel: int, sender: int) -> Any:
        """Returns the process group for one direction of a channel."""
        name = f"{channel}/{sender}"
        store = PrefixStore(name, self._store)
        if self.collectives == "gloo":
            return self._open_gloo(store, channel)
        return self._open_hccl(store, name)

    def _open_gloo(self, store: PrefixStore, channel: int) -> Any:
        # Each device has a thread that wakes a hundred times a second, so a channel's directions share one.
        if channel not in self._gloo_devices:
            self._gloo_devices[channel] = dist.ProcessGroupGloo.create_device(hostname=self.address)
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [self._gloo_devices[channel]]
        options._threads = 1
        options._timeout = timedelta(seconds=RENDEZVOUS_SECONDS)
        return dist.ProcessGroupGloo(store, self.rank, 2, options)

    def _open_hccl(self, store: PrefixStore, name: str) -> Any:
        os.environ.setdefault("HCCL_SOCKET_IFNAME", interface_of(self.address))
        # By default HCCL's watchdog ends the process on an error, but a link must be able to die alone.
        os.environ.setdefault("TORCH_HCCL_ASYNC_ERROR_HANDLING", "0")
        from torch_npu._C._distributed_c10d import ProcessGroupHCCL

        options = ProcessGroupHCCL.Options()
        options.group_id = name
        return ProcessGroupHCCL(store, self.rank, 2, options)


def _own_address(host: str | None, broker: str) -> str:
    if not host:
        return route_to(broker)
    is_ipv6 = ":" in host
    return host if is_ipv6 else socket.gethostbyname(host)


def _card(device: torch.device) -> tuple[str, str]:
    if device.type != "npu":
        return device.type, ""
    properties = getattr(torch, device.type).get_device_properties(device)
    identity = getattr(properties, "uuid", None) or (socket.gethostname(), device.index)
    return device.type, str(identity)


def interface_of(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    raise OSError(f"no network interface has the address {address}")
