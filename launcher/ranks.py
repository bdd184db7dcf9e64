"""Makes this process one of a worker's ranks. Unless torchrun has started the others on its host, it starts them."""

import contextlib
import ipaddress
import json
import os
import secrets
import subprocess
import tempfile
import time
from typing import TYPE_CHECKING, NamedTuple, Self

from midspan.launcher.nats_server import find_nats_server
from midspan.launcher.processes import MIDSPAN, RANK_VARIABLES, spawn
from midspan.shared.config.parallel import LEADER_PORT
from midspan.shared.config.settings import Settings
from midspan.shared.distributed.control_channel import ControlChannel, RankBroker
from midspan.shared.distributed.watchdog import Watchdog
from midspan.shared.protocol.addresses import join_address, split_address
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.messages import Role
from midspan.shared.split.deployment import Deployment
from midspan.shared.transport.ports import free_port, listen, route_to

if TYPE_CHECKING:
    from midspan.shared.distributed.mesh import Mesh

LOOPBACK = "127.0.0.1"
BROKER_SECONDS = 30.0


class RankEnvironment(NamedTuple):
    """What torchrun tells a rank, in the order of RANK_VARIABLES."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    host: str
    port: int

    @classmethod
    def from_variables(cls) -> Self | None:
        if "RANK" not in os.environ:
            return None
        try:
            rank, size, local_rank, local_size, host, port = (os.environ[name] for name in RANK_VARIABLES)
            return cls(int(rank), int(size), int(local_rank), int(local_size), host, int(port))
        except (KeyError, ValueError):
            raise MidspanError(
                f"RANK is set, so {', '.join(RANK_VARIABLES)} must all be as torchrun sets them"
            ) from None

    @classmethod
    def from_settings(cls, settings: Settings, role: Role, size: int) -> Self:
        if role == "edge" or settings.hosts == 1:
            return cls(0, size, 0, size, LOOPBACK, 0)
        if size % settings.hosts:
            raise MidspanError(f"--hosts {settings.hosts} must divide the cloud's ranks, which are {size}")
        if not settings.leader:
            raise MidspanError("--hosts needs --leader, the address at which the others reach host 0")
        local_size = size // settings.hosts
        host, port = split_address(settings.leader, LEADER_PORT)
        return cls(settings.host_index * local_size, size, 0, local_size, host, port)


def join(deployment: Deployment, role: Role) -> "Mesh | None":
    """Returns None for a worker of one rank. Otherwise it returns once the leader has been found."""
    settings = deployment.settings
    layout = deployment.layout(role)
    from_torchrun = RankEnvironment.from_variables()
    own = from_torchrun or RankEnvironment.from_settings(settings, role, layout.size)
    if own.size != layout.size:
        raise MidspanError(f"WORLD_SIZE is {own.size}, and the {role}'s settings make {layout.size} ranks")
    if layout.size == 1:
        return None

    address = _own_address(own, settings)
    listener = None
    if own.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        server = listen(address, own.port, "--leader")
        own = own._replace(host=address, port=server.getsockname()[1])
        listener = server.detach()
    children = {} if from_torchrun else _start_siblings(own, role, settings)
    broker = None
    if own.rank == 0:
        broker, process = _start_broker(settings, address)
        children["the ranks' nats-server"] = process
    watchdog = Watchdog(own.rank, own.local_rank == 0, children)

    from midspan.shared.distributed.mesh import Mesh, Place

    store = own.host, own.port
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    with watchdog.shared():
        place = Place(own.rank, own.local_rank, own.local_size, address, store, listener, broker, attempt)
        return Mesh(layout, place, watchdog)


def _start_siblings(first: RankEnvironment, role: Role, settings: Settings) -> dict[str, "subprocess.Popen[bytes]"]:
    """Starts this host's other ranks."""
    processes = {}
    for local_rank in range(1, first.local_size):
        sibling = first._replace(rank=first.rank + local_rank, local_rank=local_rank)
        variables = dict(zip(RANK_VARIABLES, map(str, sibling), strict=True))
        processes[f"rank {sibling.rank}"] = spawn([*MIDSPAN, role], settings, variables)
    return processes


def _own_address(own: RankEnvironment, settings: Settings) -> str:
    try:
        address = LOOPBACK if own.local_size == own.size else route_to(own.host)
    except (OSError, UnicodeError) as error:
        raise MidspanError(f"found no way to the leader at {own.host}: {error}") from None
    if not ipaddress.ip_address(address).is_loopback and not settings.allows_unauthenticated("ranks"):
        raise MidspanError(
            f"the ranks would listen on {address} with no authentication; "
            "on a private network, give --allow-unauthenticated ranks"
        )
    return address


def _start_broker(settings: Settings, address: str) -> tuple[RankBroker, "subprocess.Popen[bytes]"]:
    """The ranks have their own, so that no fault of the sites' brokers can put them out of step."""
    port = free_port()
    broker = RankBroker(address, port, secrets.token_hex(16))
    # Whether a rank is alive is for the watchdog to say, so the broker drops no one.
    options = {
        "listen": join_address(address, port),
        "authorization": {"token": broker.token},
        "ping_interval": "24h",
        "ping_max": 1 << 20,
        "write_deadline": "24h",
        "max_payload": 64 << 20,
        "max_pending": 1 << 30,
        "log_file": os.devnull,
    }
    with tempfile.NamedTemporaryFile("w", prefix="midspan-", suffix=".conf") as file:
        print(json.dumps(options, indent=1), file=file, flush=True)
        process = spawn([str(find_nats_server(settings.cache_dir)), "-c", file.name], settings)
        deadline = time.monotonic() + BROKER_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                ControlChannel(broker, "pulses", listens=False).close()
                return broker, process
            time.sleep(0.01)
    raise MidspanError(f"the ranks' nats-server did not start on {join_address(address, port)}")
