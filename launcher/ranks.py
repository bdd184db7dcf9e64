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


class Start(NamedTuple):
    """In the order of RANK_VARIABLES."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    host: str
    port: int

    @classmethod
    def given(cls) -> Self | None:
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
    def chosen(cls, settings: Settings, role: Role, size: int) -> Self:
        if role == "edge" or settings.hosts == 1:
            return cls(0, size, 0, size, LOOPBACK, 0)
        if size % settings.hosts:
            raise MidspanError(f"--hosts {settings.hosts} must divide the cloud's ranks, which are {size}")
        if not settings.leader:
            raise MidspanError("--hosts needs --leader, the address at which the others reach host 0")
        local = size // settings.hosts
        return cls(settings.host_index * local, size, 0, local, *split_address(settings.leader, LEADER_PORT))


def join(deployment: Deployment, role: Role) -> "Mesh | None":
    """None for a worker of one rank. Otherwise it returns once the leader has been found."""
    settings, layout, given = deployment.settings, deployment.layout(role), Start.given()
    start = given or Start.chosen(settings, role, layout.size)
    if start.size != layout.size:
        raise MidspanError(f"WORLD_SIZE is {start.size}, and the {role}'s settings make {layout.size} ranks")
    if layout.size == 1:
        return None
    address, children = _own_address(start, settings), {}
    listener = broker = None
    if start.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        server = listen(address, start.port, "--leader")
        start, listener = start._replace(host=address, port=server.getsockname()[1]), server.detach()
    for offset in () if given else range(1, start.local_size):
        sibling = start._replace(rank=start.rank + offset, local_rank=offset)
        variables = dict(zip(RANK_VARIABLES, map(str, sibling), strict=True))
        children[f"rank {sibling.rank}"] = spawn([*MIDSPAN, role], settings, variables)
    if start.rank == 0:
        broker, children["the ranks' nats-server"] = _start_broker(settings, address)
    watchdog = Watchdog(start.rank, start.local_rank == 0, children)

    from midspan.shared.distributed.mesh import Mesh, Place

    store, attempt = (start.host, start.port), os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    with watchdog.shared():
        place = Place(start.rank, start.local_rank, start.local_size, address, store, listener, broker, attempt)
        return Mesh(layout, place, watchdog)


def _own_address(start: Start, settings: Settings) -> str:
    try:
        address = LOOPBACK if start.local_size == start.size else route_to(start.host)
    except (OSError, UnicodeError) as error:
        raise MidspanError(f"found no way to the leader at {start.host}: {error}") from None
    if not ipaddress.ip_address(address).is_loopback and not settings.allows_unauthenticated("ranks"):
        raise MidspanError(
            f"the ranks would listen on {address} with no authentication; "
            "on a private network, give --allow-unauthenticated ranks"
        )
    return address


def _start_broker(settings: Settings, address: str) -> tuple[RankBroker, "subprocess.Popen[bytes]"]:
    """The ranks have their own, so that no fault of the sites' brokers can put them out of step."""
    broker = RankBroker(address, free_port(), secrets.token_hex(16))
    # Whether a rank is alive is for `Fate` to say, so the broker drops no one.
    options = {"ping_interval": "24h", "ping_max": 1 << 20, "write_deadline": "24h"}
    options |= {"max_payload": 64 << 20, "max_pending": 1 << 30, "log_file": os.devnull}
    options |= {"listen": join_address(*broker[:2]), "authorization": {"token": broker.token}}
    with tempfile.NamedTemporaryFile("w", prefix="midspan-", suffix=".conf") as file:
        print(json.dumps(options, indent=1), file=file, flush=True)
        process = spawn([str(find_nats_server(settings.cache_dir)), "-c", file.name], settings)
        deadline = time.monotonic() + BROKER_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                ControlChannel(broker, "pulses", listens=False).close()
                return broker, process
            time.sleep(0.01)
    raise MidspanError(f"the ranks' nats-server did not start on {join_address(*broker[:2])}")
