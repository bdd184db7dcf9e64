"""Finds nats-server, or gets it: from the system's package manager, else the maker's release."""

import hashlib
import io
import logging
import os
import platform
import shutil
import subprocess
import tarfile
import tempfile
import urllib.request
from pathlib import Path

from midspan.shared.errors import MidspanError

log = logging.getLogger(__name__)

SYSTEM_FOLDERS = ("/usr/sbin", "/usr/local/sbin", "/opt/homebrew/bin")
VERSION = "2.14.5"
RELEASES = "https://github.com/nats-io/nats-server/releases/download"
CHECKSUMS = {
    "linux-amd64": "5e3b603d47c447bda1f77f9ac16dbf91c90aac4ff3681f8fbbc7201e4ed99355",
    "linux-arm64": "673a98d3faa79dde3f9ebf16d6dfac36a5f694e7ad2015e4954dd7939c85cd4c",
    "darwin-amd64": "f95c98d6b6ed2b63c5681b46b092c9585c99767d547cf495730c329234625e96",
    "darwin-arm64": "ddd907854d9a2de834af133fa396915fe6442fe6d8909ae31390d1ea7a0fea50",
}


def installed_nats_server(cache: Path) -> Path | None:
    folders = [os.environ.get("PATH", ""), *SYSTEM_FOLDERS, str(cache / "bin")]
    return Path(found) if (found := shutil.which("nats-server", path=os.pathsep.join(folders))) else None


def find_nats_server(cache: Path) -> Path:
    if found := installed_nats_server(cache):
        return found
    own, problems = cache / "bin" / "nats-server", []
    for source in (from_apt, from_homebrew, from_release):
        try:
            own.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=own.parent) as folder:
                if program := source(Path(folder)):
                    program.chmod(0o755)
                    program.replace(own)
                    log.info("nats-server is now at %s", own)
                    return own
        except (OSError, subprocess.SubprocessError, tarfile.TarError) as error:
            problems.append(str(error))
    raise MidspanError(f"cannot get nats-server ({'; '.join(problems)}); install it and put it on PATH")


def _run(folder: Path, *command: str) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    if done.returncode:
        raise OSError(f"{command[0]}: {done.stderr.strip().splitlines()[-1:]}")
    return done.stdout.strip()


def from_apt(folder: Path) -> Path | None:
    """Unpacks the package rather than installing it, which would need root and start a broker as a service."""
    if not shutil.which("apt-get"):
        return None
    log.info("nats-server is missing: fetching it with apt")
    (folder / "lists" / "partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={folder / 'lists'}", "-o", f"Dir::Cache={folder}"]
    _run(folder, *apt, "update")
    _run(folder, *apt, "download", "nats-server")
    _run(folder, "dpkg-deb", "--extract", *map(str, folder.glob("*.deb")), "unpacked")
    return next(folder.glob("unpacked/**/*bin/nats-server"), None)


def from_homebrew(folder: Path) -> Path | None:
    if not shutil.which("brew"):
        return None
    log.info("nats-server is missing: installing it with Homebrew")
    _run(folder, "brew", "install", "nats-server")
    return Path(shutil.copy(Path(_run(folder, "brew", "--prefix", "nats-server")) / "bin" / "nats-server", folder))


def release_platform() -> str:
    machine = platform.machine()
    return f"{platform.system().lower()}-{ {'x86_64': 'amd64', 'aarch64': 'arm64'}.get(machine, machine) }"


def from_release(folder: Path) -> Path:
    if (target := release_platform()) not in CHECKSUMS:
        raise OSError(f"no release is pinned for {target}")
    name = f"nats-server-v{VERSION}-{target}"
    url = f"{RELEASES}/v{VERSION}/{name}.tar.gz"
    log.info("nats-server is missing: downloading %s", url)
    archive = b""
    with urllib.request.urlopen(url, timeout=30) as response:
        while piece := response.read(2 << 20):
            archive += piece
            log.info("%.1f of %.1f MB", len(archive) / 1e6, int(response.headers.get("Content-Length", 0)) / 1e6)
    if hashlib.sha256(archive).hexdigest() != CHECKSUMS[target]:
        raise OSError(f"{url} does not match its pinned checksum")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        content = files.extractfile(f"{name}/nats-server")
        assert content
        (program := folder / "nats-server").write_bytes(content.read())
    return program
