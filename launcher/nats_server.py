"""Finds a recent enough nats-server, or gets one without root: its maker's release, else the system's package."""

import hashlib
import http.client
import io
import logging
import os
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

from midspan.shared.protocol.errors import MidspanError

log = logging.getLogger(__name__)

MIN_VERSION = 2, 10, 27
"""2.10 can sync every write. Before 2.10.27, one account could purge another's streams (CVE-2025-30215)."""
UNSAFE_VERSION = 2, 11, 0
"""It is later than MIN_VERSION, but came out before that hole was closed."""
REQUIREMENT = "nats-server {}.{}.{} or later".format(*MIN_VERSION)
MAX_SILENCE_SECONDS = 5
"""Of the release's host. It is short because a firewall that drops packets gives no other sign."""
SYSTEM_FOLDERS = ("/usr/sbin", "/usr/local/sbin")
VERSION = "2.14.5"
RELEASES = "https://github.com/nats-io/nats-server/releases/download"
CHECKSUMS = {
    "linux-amd64": "5e3b603d47c447bda1f77f9ac16dbf91c90aac4ff3681f8fbbc7201e4ed99355",
    "linux-arm64": "673a98d3faa79dde3f9ebf16d6dfac36a5f694e7ad2015e4954dd7939c85cd4c",
    "darwin-amd64": "f95c98d6b6ed2b63c5681b46b092c9585c99767d547cf495730c329234625e96",
    "darwin-arm64": "ddd907854d9a2de834af133fa396915fe6442fe6d8909ae31390d1ea7a0fea50",
}


class Suite(NamedTuple):
    name: str
    component: str
    keyring: str


LATER_SUITES = {
    "Debian": Suite("trixie", "main", "/usr/share/keyrings/debian-archive-keyring.gpg"),
    "Ubuntu": Suite("resolute", "universe", "/usr/share/keyrings/ubuntu-archive-keyring.gpg"),
}
"""By the label of an archive, a long-lived suite with a recent enough nats-server."""


def version_of(program: Path) -> tuple[int, ...]:
    """Returns an empty tuple if the program does not run here, or is no nats-server."""
    try:
        output = _run(str(program), "--version", seconds=10)
    except (OSError, subprocess.SubprocessError):
        return ()
    found = re.search(r"nats-server: v?(\d+)\.(\d+)\.(\d+)", output)
    return tuple(map(int, found.groups())) if found else ()


def is_recent(program: Path) -> bool:
    version = version_of(program)
    return version >= MIN_VERSION and version != UNSAFE_VERSION


def installed_nats_server(cache: Path) -> Path | None:
    """The first that is recent enough. Older ones are passed over."""
    for folder in (*os.get_exec_path(), *SYSTEM_FOLDERS, str(cache / "bin")):
        program = Path(folder, "nats-server").absolute()
        if os.access(program, os.X_OK) and is_recent(program):
            return program
    return None


def find_nats_server(cache: Path) -> Path:
    if found := installed_nats_server(cache):
        return found
    own = cache.absolute() / "bin" / "nats-server"
    problems = []
    for source in (from_release, from_apt):
        try:
            own.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=own.parent) as folder:
                source(Path(folder)).replace(own)
        except (OSError, http.client.HTTPException, subprocess.SubprocessError) as error:
            problems.append(str(error))
        else:
            log.info("nats-server is now at %s", own)
            return own
    raise MidspanError(f"cannot get {REQUIREMENT} ({'; '.join(problems)}); install it and put it on PATH")


def release_platform() -> str:
    machine = platform.machine()
    machine = {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)
    return f"{platform.system().lower()}-{machine}"


def from_release(folder: Path) -> Path:
    target = release_platform()
    if target not in CHECKSUMS:
        raise OSError(f"no release is pinned for {target}")
    name = f"nats-server-v{VERSION}-{target}"
    url = f"{RELEASES}/v{VERSION}/{name}.tar.gz"
    log.info("%s is missing: downloading %s", REQUIREMENT, url)
    archive = b""
    try:
        with urllib.request.urlopen(url, timeout=MAX_SILENCE_SECONDS) as response:
            size = int(response.headers.get("Content-Length", 0))
            while piece := response.read(2 << 20):
                archive += piece
                log.info("%.1f of %.1f MB", len(archive) / 1e6, size / 1e6)
    except OSError as error:
        raise OSError(f"{url}: {error}") from None
    if hashlib.sha256(archive).hexdigest() != CHECKSUMS[target]:
        raise OSError(f"{url} does not match its pinned checksum")
    program = folder / "nats-server"
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        content = files.extractfile(f"{name}/nats-server")
        assert content
        program.write_bytes(content.read())
    program.chmod(0o755)
    return program


def from_apt(folder: Path) -> Path:
    """From the machine's own suite, else from a later one on the same mirror."""
    if not shutil.which("apt-get"):
        raise OSError("there is no apt")
    log.info("fetching nats-server with apt instead")
    own = _Apt(folder / "own")
    try:
        return own.unpack()
    except OSError:
        later = own.later_source()
        if later is None:
            raise
    log.info("this system's packages have no %s: trying a later suite's", REQUIREMENT)
    return _Apt(folder / "later", later).unpack()


class _Apt:
    """apt with the machine's settings and its own lists, so that it needs no root and changes nothing outside."""

    def __init__(self, folder: Path, source: str | None = None) -> None:
        """`source` is a line of a sources.list, to be used in place of the machine's."""
        self._folder = folder
        (folder / "lists" / "partial").mkdir(parents=True)
        self._options = {"Dir::State::Lists": str(folder / "lists"), "Dir::Cache": str(folder)}
        if source:
            (folder / "sources.list").write_text(source)
            self._options["Dir::Etc::SourceList"] = str(folder / "sources.list")
            # The machine's pins and its default release speak of the suites that are left out here.
            for option in ("Dir::Etc::SourceParts", "Dir::Etc::Preferences", "Dir::Etc::PreferencesParts"):
                self._options[option] = os.devnull
            self._options["APT::Default-Release"] = ""

    def unpack(self) -> Path:
        """Installing the package would need root, and would start a broker as a service."""
        problems = []
        try:
            self._get("update", "--error-on=any")
        except OSError as error:
            # The source that failed may be another one. apt keeps no list from it, so nothing unsigned is fetched.
            problems.append(str(error))
        try:
            self._get("download", "nats-server")
        except OSError as error:
            raise OSError("; ".join([*problems, str(error)])) from None
        (package,) = self._folder.glob("*.deb")
        _run("dpkg-deb", "--extract", str(package), str(self._folder / "unpacked"))
        for program in self._folder.glob("unpacked/**/*bin/nats-server"):
            if is_recent(program):
                return program
        raise OSError(f"{package.name} is too old, or does not run here")

    def later_source(self) -> str | None:
        """Once the lists are fetched: a later suite on this machine's mirror of Debian or Ubuntu, if it has one."""
        for line in self._get("indextargets", "--format", "$(REPO_URI) $(LABEL)").splitlines():
            mirror, _, label = line.partition(" ")
            if suite := LATER_SUITES.get(label):
                return f"deb [signed-by={suite.keyring}] {mirror} {suite.name} {suite.component}\n"
        return None

    def _get(self, *arguments: str) -> str:
        options = [f"--option={name}={value}" for name, value in self._options.items()]
        return _run("apt-get", "-qq", *options, *arguments, folder=self._folder)


def _run(*command: str, folder: Path | None = None, seconds: float = 600) -> str:
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=seconds
    )
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
        # apt warns first, and then gives the cause as its first error.
        cause = next((line for line in lines if line.startswith("E: ")), lines[-1])
        raise OSError(f"{command[0]}: {cause.removeprefix('E: ')}")
    return done.stdout
