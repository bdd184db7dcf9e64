"""A TLS link: this machine's certificates, and from the premises a handshake with each cloud."""

import re
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
from cryptography import x509
from cryptography.exceptions import InvalidSignature

from midspan.doctor.broker import silence_of
from midspan.doctor.finding import Finding, cause_of
from midspan.shared.config.settings import Settings
from midspan.shared.link.credentials import AUTHORITY, CERTIFICATE, REVOKED, Credentials
from midspan.shared.link.dialling import Refused, dial
from midspan.shared.protocol.addresses import join_address, split_address
from midspan.shared.protocol.messages import Connect, Heartbeat, Role
from midspan.shared.split.deployment import Deployment

SOON = timedelta(days=30)
AGREED = "config", "split", "dtype", "step_tokens"


def check_tls(settings: Settings, deployment: Deployment | None, roles: Sequence[Role]) -> Iterator[Finding]:
    if len(roles) == 2 and not settings.certificates:
        yield Finding("link", "skipped", "both ends are here, so `up` makes certificates for them")
        return
    credentials = Credentials(settings.certificates, listens="cloud" in roles)
    assert settings.certificates
    yield _check_certificate(settings.certificates, "cloud" if "cloud" in roles else settings.site)
    if "cloud" in roles:
        yield Finding("link", "skipped", "the premises dial the cloud, so run the doctor there too")
        return
    brokers = _clouds_brokers(settings.nats_config)
    # `init` puts each cloud's broker on the port before its link.
    links = [settings.link_address] if settings.link_address else [join_address(h, p + 1) for h, p in brokers]
    if not links:
        yield Finding("link", "skipped", "no cloud is named by --nats-config or --link-address")
    for address in links:
        yield _shake_hands(credentials, settings.site, address, deployment)
    for host, port in brokers:
        name = f"cloud's broker at {join_address(host, port)}"
        if silence := silence_of(host, port):
            yield Finding(name, "failed", silence, f"start the cloud, and open port {port}")
        else:
            yield Finding(name, "ok", "its port is open")


def _clouds_brokers(config: Path | None) -> list[tuple[str, int]]:
    text = config.read_text("utf-8", "replace") if config and config.is_file() else ""
    return [split_address(address) for address in re.findall(r'(?m)^[^#\n]*\burl: "tls://([^"@]+:\d+)"', text)]


def _check_certificate(folder: Path, holder: str) -> Finding:
    own, authority = (x509.load_pem_x509_certificate((folder / name).read_bytes()) for name in (CERTIFICATE, AUTHORITY))
    revoked, now = x509.load_pem_x509_crl((folder / REVOKED).read_bytes()), datetime.now(UTC)
    end = min(own.not_valid_after_utc, authority.not_valid_after_utc)
    name, path = own.subject.rfc4514_string().removeprefix("CN="), folder / CERTIFICATE
    renew = "renew it with `midspan init --revoke`, and copy the folders again"

    def failed(cause: str, remedy: str) -> Finding:
        return Finding("certificate", "failed", f"{path} {cause}", remedy)

    try:
        own.verify_directly_issued_by(authority)
    except (ValueError, InvalidSignature):
        return failed(f"was not issued by the authority in {AUTHORITY}", "copy this machine's folder again, whole")
    if revoked.get_revoked_certificate_by_serial_number(own.serial_number) is not None:
        return failed("has been revoked", "have `midspan init` issue another, and copy the folders again")
    if now < own.not_valid_before_utc:
        return failed(f"is not valid before {own.not_valid_before_utc:%Y-%m-%d}", "set this machine's clock")
    if end < now:
        return failed(f"expired on {end:%Y-%m-%d}", renew)
    if name != holder:
        return failed(f"is for {name!r}, not {holder!r}", "check --certificates, --site and --services")
    detail = f"for {name!r}, with {(end - now).days} days left"
    return (
        Finding("certificate", "warning", detail, renew) if end - now < SOON else Finding("certificate", "ok", detail)
    )


def _shake_hands(credentials: Credentials, site: str, address: str, deployment: Deployment | None) -> Finding:
    """The order names no worker. A cloud that accepts the site answers with its heartbeat, and keeps its link."""
    name, began = f"link to {address}", time.perf_counter()
    try:
        for connection in dial(credentials, site, Connect(0, [], address=address)):
            connection.close()
        return Finding(name, "failed", "it took an order that was for no worker", "run the same Midspan on both sites")
    except OSError as error:
        if not isinstance(error, Refused) or not error.heartbeat:
            remedy = "check that the cloud is up, that its port is open, and that both folders are from the last `init`"
            return Finding(name, "failed", cause_of(error).removeprefix(f"dialling {address}: "), remedy)
        taken, theirs = time.perf_counter() - began, msgspec.msgpack.decode(error.heartbeat, type=Heartbeat).identity
    ours = deployment.identity() if deployment else theirs
    # One checkpoint may be in a different folder on each site.
    agreed = ("model", "revision", *AGREED) if ours.revision and theirs.revision else AGREED
    pairs = {key: (getattr(theirs, key), getattr(ours, key)) for key in agreed}
    if differences := [f"{key} is {one!r}, not {other!r}" for key, (one, other) in pairs.items() if one != other]:
        return Finding(name, "failed", f"the cloud's {'; '.join(differences)}", "give both sites the same settings")
    return Finding(name, "ok", f"the cloud accepts the site {site!r}; the handshake took {1000 * taken:.0f} ms")
