"""Stand-alone two-rank process groups, on the collectives that both ends' devices share."""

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

from midspan.shared.link.rendezvous import MEETING_SECONDS, Rendezvous, address_for
from midspan.shared.transport.ports import route_to


class End(msgspec.Struct):
    """What one end tells the other before they connect."""

    address: str
    device: str
    card: str
    """Tells two NPUs apart, since ends that share one take gloo. Empty for other devices."""


def collectives_between(one: End, other: End) -> str:
    """Never NCCL. Its posted receive is a running kernel, and loading another kernel may wait for all that run, so
    two ends can wait for each other. torch also polls it, once a millisecond, in any wait that has a timeout."""
    return "hccl" if one.device == other.device == "npu" and one.card != other.card else "gloo"


class Groups:
    """Never the world group, so that a link can die and be built again."""

    def __init__(
        self, store: Rendezvous, rank: int, device: torch.device, broker: str, host: str | None, exposed: bool = False
    ) -> None:
        self._store = store
        self.rank = rank
        self._gloo_devices: dict[int, Any] = {}
        own = End(socket.gethostbyname(host) if host and ":" not in host else host or route_to(broker), *_card(device))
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
        # gloo takes a short message into a longer buffer; HCCL needs its size beforehand.
        self.receives_ahead = self.collectives == "gloo"

    def _both_have_their_interface(self) -> bool:
        """HCCL keeps to one network interface for a process's life, and its ranks may have taken another."""
        taken = os.environ.get("HCCL_SOCKET_IFNAME")
        has_it = taken not in psutil.net_if_addrs() or taken == interface_of(self.address)
        self._store.set(f"interface/{self.rank}", msgspec.msgpack.encode(has_it))
        return msgspec.msgpack.decode(self._store.get(f"interface/{1 - self.rank}"), type=bool) and has_it

    def open(self, channel: int, sender: int) -> Any:
        name = f"{channel}/{sender}"
        store = PrefixStore(name, self._store)
        if self.collectives == "gloo":
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            # Each device has a thread that wakes a hundred times a second, so a channel's directions share one.
            if channel not in self._gloo_devices:
                self._gloo_devices[channel] = dist.ProcessGroupGloo.create_device(hostname=self.address)
            options._devices = [self._gloo_devices[channel]]
            options._threads = 1
            options._timeout = timedelta(seconds=MEETING_SECONDS)
            return dist.ProcessGroupGloo(store, self.rank, 2, options)
        os.environ.setdefault("HCCL_SOCKET_IFNAME", interface_of(self.address))
        # By default its watchdog ends the process on an error, and a link must be able to die alone.
        os.environ.setdefault("TORCH_HCCL_ASYNC_ERROR_HANDLING", "0")
        from torch_npu._C._distributed_c10d import ProcessGroupHCCL

        hccl = ProcessGroupHCCL.Options()
        hccl.group_id = name
        return ProcessGroupHCCL(store, self.rank, 2, hccl)


def _card(device: torch.device) -> tuple[str, str]:
    if device.type != "npu":
        return device.type, ""
    properties = getattr(torch, device.type).get_device_properties(device)
    return device.type, str(getattr(properties, "uuid", None) or (socket.gethostname(), device.index))


def interface_of(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    raise OSError(f"no network interface has the address {address}")
