"""A deployment's folders: one for its authority, and one to copy to each cloud and each site."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from midspan.cli import broker_config
from midspan.cli.authority import Authority, broker_user, certificate_in, write_private
from midspan.shared.errors import MidspanError
from midspan.shared.settings import FILE_VERSION, Settings, join_address, read_settings_file, split_address

SETTINGS, BROKER = "midspan.toml", "nats.conf"
AGREED = "model", "revision", "edge_layers", "dtype", "step_tokens"
"""What every holder must have alike."""
FOR_BOTH = *AGREED, "quantize", "kv_cache_dtype", "kv_spill_tokens", "max_running", "recovery_timeout", "drain_timeout"
"""Other settings go to the premises alone, so that no secret of theirs is copied to the cloud."""
_OWN = {"link", "link_host", "link_port", "link_address", "certificates", "nats_config", "services", "site", "sites"}


class Folders:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._authority = Authority(root / "authority")

    def holders(self, kind: str) -> Iterator[tuple[Path, Settings]]:
        """The clouds or the sites that have a certificate in force."""
        for folder in sorted(path.parent for path in self._root.glob(f"{kind}*/{SETTINGS}")):
            if (certificate := certificate_in(folder)) and not self._authority.has_revoked(certificate):
                yield folder, read_settings_file(folder / SETTINGS)

    def revoke(self, name: str) -> None:
        if not (certificate := certificate_in(self._root / name)):
            raise MidspanError(f"--revoke {name}: {self._root} has no such folder with a certificate")
        self._authority.revoke(certificate)

    def add_cloud(self, host: str, port: int, given: Mapping[str, Any], days: float) -> None:
        address, known = join_address(host, port), sorted(self._root.glob(f"cloud*/{SETTINGS}"))
        same = [path.parent for path in known if read_settings_file(path).link_address == address]
        names = (f"cloud-{number}" if number > 1 else "cloud" for number in range(1, len(known) + 2))
        folder = same[0] if same else next(self._root / name for name in names if not (self._root / name).exists())
        everywhere = host if host.startswith("127.") or host == "::1" else "::" if ":" in host else "0.0.0.0"
        own = {
            "services": "cloud",
            "link_host": everywhere,
            "link_port": port,
            "link_address": address,
        }
        own["nats_url"] = f"nats://cloud:{secrets.token_hex(16)}@127.0.0.1:{port - 2}"
        self._add(folder, "cloud", host, {name: given[name] for name in FOR_BOTH if name in given} | own, days)

    def add_site(self, site: str, given: Mapping[str, Any], days: float) -> None:
        own = {"services": "gateway,edge,scheduler", "site": site}
        self._add(
            self._root / f"site-{site}", site, None, {k: v for k, v in given.items() if k not in _OWN} | own, days
        )

    def _add(self, folder: Path, name: str, host: str | None, values: Mapping[str, Any], days: float) -> None:
        """What is there already stays, unless it is a revoked certificate."""
        if not (certificate := certificate_in(folder)) or self._authority.has_revoked(certificate):
            self._authority.issue(folder, name, host, days)
        if not (folder / SETTINGS).exists():
            values = {"version": FILE_VERSION, **values, "link": "tls", "certificates": ".", "nats_config": BROKER}
            lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items())
            write_private(folder / SETTINGS, "".join(lines).encode())

    def introduce(self, quotas: Mapping[str, int | None]) -> None:
        """Tells each holder of all the others. A site keeps its quota unless `quotas` has another."""
        sites, clouds = list(self.holders("site-")), list(self.holders("cloud"))
        users = {
            settings.site: broker_user(certificate.serial_number)
            for folder, settings in sites
            if (certificate := certificate_in(folder))
        }
        earlier = next((settings.quotas for _, settings in clouds if settings.sites), {})
        for folder, settings in clouds:
            self._authority.share(folder)
            listen, password = (
                (settings.link_host or "", settings.link_port - 1),
                urlsplit(settings.broker_url).password,
            )
            write_private(folder / BROKER, broker_config.for_cloud(listen, password or "", users).encode())
            tokens = {
                site: quotas.get(site) or (settings.quotas if settings.sites else earlier).get(site) for site in users
            }
            if entries := ",".join(f"{site}={quota}" if quota else site for site, quota in tokens.items()):
                rest = re.sub(r"(?m)^\s*sites\s*=.*\n?", "", (folder / SETTINGS).read_text("utf-8-sig")).rstrip()
                write_private(folder / SETTINGS, f'{rest}\nsites = "{entries}"\n'.encode())
        brokers = [(host, port - 1) for host, port in (split_address(one.link_address or "") for _, one in clouds)]
        for folder, settings in sites:
            self._authority.share(folder)
            write_private(folder / BROKER, broker_config.for_premises(settings.site, brokers).encode())
