"""`midspan init`: writes all that the two sites need, or changes who belongs to a deployment."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from midspan.shared.errors import MidspanError

if TYPE_CHECKING:
    from midspan.shared.settings import Settings


def add_init_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("folder", type=Path, nargs="?", default=Path("deployment"), help="where it all goes (%(default)s)")
    add("--cloud", default="", metavar="HOST[:PORT],...", help="where the edges reach the cloud, and any standby")
    add("--revoke", default="", metavar="FOLDER,...", help="whose certificates to revoke, such as site-default")
    add("--days", type=int, default=730, metavar="N", help="for which a new certificate is valid (%(default)s)")


def init(settings: "Settings", flags: dict[str, Any]) -> None:
    from midspan.cli.authority import AUTHORITY_DAYS
    from midspan.cli.folders import AGREED, SETTINGS, Folders
    from midspan.shared.settings import split_address

    root, days = flags["folder"], flags["days"]
    try:
        clouds = [split_address(one, settings.link_port) for one in flags["cloud"].split(",") if one]
    except ValueError as error:
        raise MidspanError(f"--cloud cannot be {flags['cloud']!r}: each {error}") from None
    if any(port < 3 for _, port in clouds):
        raise MidspanError("--cloud needs a port from 3, since its broker takes the two before")
    if not 1 <= days <= AUTHORITY_DAYS:
        raise MidspanError(f"--days must be from 1 to {AUTHORITY_DAYS}")
    if settings.unsplit or settings.emulates_link or settings.nats_url:
        raise MidspanError("--unsplit, --nats-url and an emulated link have no place in a deployment of two sites")
    if (new := not (root / "authority").is_dir()) and (not clouds or flags["revoke"]):
        raise MidspanError(f"{root} holds no deployment; to start one, give --cloud HOST and no --revoke")
    given = settings.model_dump(mode="json", include=settings.model_fields_set, exclude_none=True)
    quotas = settings.quotas if new or given.keys() & {"site", "sites"} else {}
    try:
        folders = Folders(root)
        for _, first in list(folders.holders("cloud"))[:1]:
            agreed = first.model_dump(mode="json", include=set(AGREED))
            if differing := [name for name in AGREED if given.get(name, agreed[name]) != agreed[name]]:
                raise MidspanError(f"this deployment has another {differing[0]}; change it in each {SETTINGS}")
            given |= {name: agreed[name] for name in AGREED if name in first.model_fields_set}
        for name in filter(None, flags["revoke"].split(",")):
            folders.revoke(name)
        for host, port in clouds:
            folders.add_cloud(host, port, given, days)
        for site in quotas:
            folders.add_site(site, given, days)
        folders.introduce(quotas)
    except OSError as error:
        raise MidspanError(f"cannot write the deployment in {root}: {error}") from None
    print(f"Keep {root / 'authority'} to yourself. Copy each of these folders to its machine, and run there:\n")
    for folder, own in (*folders.holders("cloud"), *folders.holders("site-")):
        ports = (
            f"with TCP ports {own.link_port - 1} and {own.link_port} open" if own.link_address else "on the premises"
        )
        print(f"  midspan up --config {folder.name}/{SETTINGS}    # {ports}")
