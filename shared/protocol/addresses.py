"""Network addresses, and a broker's URL.

Midspan's own processes say in that URL's query how they log in: with an `api_key`, or the path of a `login`.
"""

import ipaddress
import re
from urllib.parse import SplitResult, parse_qsl, urlencode, urlsplit

from midspan.shared.protocol.errors import MidspanError

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<name>\w[\w.-]*))(?::(?P<port>\d{1,5}))?", re.ASCII)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str, default_port: int | None = None) -> tuple[str, int]:
    """Raises ValueError unless it is HOST:PORT, or a host alone where there is a default."""
    if found := _ADDRESS.fullmatch(address):
        port = int(found["port"] or default_port or 0)
        if 0 < port < 65536:
            return found["ipv6"] or found["name"], port
    raise ValueError("must look like HOST:PORT")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def reachable_host(listening_host: str) -> str:
    """A server that listens on every address is reached from its own machine on loopback."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listening_host, listening_host)


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def gateway_url(url: str, allow_plain_http: bool) -> str:
    """Without the /v1 that OpenAI's clients want at its end. A proxy may add a path before that."""
    try:
        parts = urlsplit(url.strip())
        is_valid = is_http(url) and parts.hostname and parts.port != 0 and not (parts.query or parts.fragment)
    except ValueError:
        is_valid = False
    if not is_valid or parts.username or not _ADDRESS.fullmatch(parts.netloc) or not parts.path.isprintable():
        raise MidspanError("the gateway's address must look like https://HOST or https://HOST:PORT")
    if parts.scheme == "http" and not is_loopback(parts.hostname or "") and not allow_plain_http:
        remedy = "use https://, or give --allow-plain-http"
        raise MidspanError(f"http://{parts.netloc} would send your text and your key in clear; {remedy}")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def http_path(subject: str) -> str:
    """Where a gateway serves a subject of the job API."""
    return "/" + subject.replace(".", "/")


def _split(url: str) -> SplitResult:
    try:
        parts = urlsplit(url if "://" in url else f"nats://{url}")
        if parts.hostname and parts.scheme in ("nats", "tls") and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise MidspanError("the broker's address must look like nats://HOST:PORT")


def broker_address(url: str) -> tuple[str, int]:
    """The host and port, without any password."""
    parts = _split(url)
    return parts.hostname or "", parts.port or 4222


def names_user(url: str) -> bool:
    """Whether it has a user or a token before the host."""
    return bool(_split(url).username)


def with_user(url: str, user: str, password: str) -> str:
    return f"{_split(url).scheme}://{user}:{password}@{join_address(*broker_address(url))}"


def split_parameters(url: str) -> tuple[str, dict[str, str]]:
    """The URL as any NATS client takes it, and its query."""
    parts = _split(url)
    return f"{parts.scheme}://{parts.netloc}", dict(parse_qsl(parts.query))


def with_parameter(url: str, name: str, value: str) -> str:
    plain, parameters = split_parameters(url)
    return f"{plain}?{urlencode(parameters | {name: value})}"
