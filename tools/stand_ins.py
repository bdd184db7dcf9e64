"""Local stand-ins for the three images that compose.yaml and the Dockerfile pull, for an engine with no network.

All three are Debian 12. `fetch` gathers their parts, once, and `build` gives them the real images' names.
"""

import os
import re
import shutil
import sys
from pathlib import Path

from docker_engine import run
from set_up import ROOT, TORCH, TORCH_INDEX, requirements

from midspan.launcher.nats_server import find_nats_server
from midspan.shared.config.sources import read_settings

BASE = "stand-in-debian"
# By the real image's name, less its tag. Alpine, under the real nats and Jaeger, has BusyBox's wget too.
DOCKERFILES = {
    "python": f"""
        FROM {BASE}
        COPY . /wheels
        ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
    """,
    "nats": f"""
        FROM {BASE}
        RUN ln -s /bin/busybox /usr/local/bin/wget
        COPY nats-server /usr/local/bin/
        CMD ["nats-server"]
    """,
    "jaegertracing/jaeger": f"""
        FROM {BASE}
        RUN ln -s /bin/busybox /usr/local/bin/wget
        COPY . /opt/jaeger
        USER 10001
        CMD ["python", "/opt/jaeger/otlp_to_jaeger.py"]
    """,
}


def fetch(work: Path) -> None:
    _fetch_debian(work)
    _fetch_wheels(work / "python")
    (work / "nats").mkdir(exist_ok=True)
    shutil.copy(find_nats_server(read_settings({}).cache_dir), work / "nats")
    jaeger = work / "jaeger"
    if not jaeger.exists():
        _pip("install", "--target", jaeger, "opentelemetry-proto")
    shutil.copy(shutil.which("jaeger-all-in-one") or "jaeger-all-in-one", jaeger)
    shutil.copy(ROOT / "tools" / "otlp_to_jaeger.py", jaeger)


def _fetch_debian(work: Path) -> None:
    if (work / "debian.tar").exists():
        return
    root = work / "debian"
    packages = "python3-venv,python-is-python3,busybox,ca-certificates"
    run("debootstrap", "--variant=minbase", f"--include={packages}", "bookworm", root)
    # The compiler is left in apt's cache, so that the Dockerfile installs it, and only in the stage that asks.
    run("chroot", root, "sh", "-ec", "apt-get clean; apt-get update; apt-get install -dy --no-install-recommends g++")
    run("tar", "--create", "--file", work / "debian.part", "--directory", root, ".")
    (work / "debian.part").rename(work / "debian.tar")
    shutil.rmtree(root)


def _fetch_wheels(folder: Path) -> None:
    download = ["download", "--dest", folder, "--find-links", folder]
    torch = f"torch=={TORCH}+cpu"
    try:
        _pip(*download, "--no-deps", torch)
    except OSError:
        _pip(*download, "--no-deps", torch, "--index-url", f"{TORCH_INDEX}/cpu")
    _pip(*download, torch, "setuptools>=77", *requirements("all"))


def _pip(*arguments: object) -> None:
    """For Debian 12's Python."""
    run(sys.executable, "-m", "pip", *arguments, "--python-version", "3.11", "--only-binary", ":all:")


def build(work: Path, checkout: Path) -> None:
    """Those that `checkout` names. The engine keeps their layers, so that a second time is quick."""
    if not run("docker", "images", "--quiet", BASE):
        path = os.pathsep.join(["/usr/local/bin", "/usr/sbin", "/usr/bin"])
        run("docker", "import", "--change", f"ENV PATH={path}", work / "debian.tar", BASE)
    text = (checkout / "Dockerfile").read_text() + (checkout / "compose.yaml").read_text()
    for name, tag in sorted(set(re.findall(r"(?:^FROM|image:) (\S+):(\S+)", text, re.MULTILINE))):
        context = work / Path(name).name
        (context / "Dockerfile").write_text(DOCKERFILES[name])
        run("docker", "build", "--tag", f"{name}:{tag}", context)
