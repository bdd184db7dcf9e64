"""A Docker engine of a trial's own. It shares no socket, network or data with the machine's, and has no way out."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

SOCKET = "unix:///run/trial.sock"
INSIDE = "TRIAL_NAMESPACES"
"""A variable that is set once this program runs in namespaces of its own."""


def run(*command: object, folder: Path | None = None) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode:
        raise OSError(f"{' '.join(words)} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def wait_for(condition: Callable[[], T | None], what: str, seconds: float = 120) -> T:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if value := condition():
                return value
        time.sleep(0.5)
    raise TimeoutError(f"waited {seconds} s for {what}")


def is_isolated() -> bool:
    return INSIDE in os.environ


def isolate() -> None:
    """Starts this program again, with a network and mounts of its own."""
    os.environ[INSIDE] = "1"
    os.execvp("unshare", ["unshare", "--net", "--mount", *sys.orig_argv])


@contextlib.contextmanager
def engine(work: Path) -> Iterator[None]:
    """Until it ends, `docker` and `docker-compose` talk to this engine. Its images stay in `work / "engine"`."""
    assert is_isolated()
    run("ip", "link", "set", "lo", "up")
    # These hide the sockets and the settings of the machine's own engine.
    for folder in ("/run", "/etc/docker"):
        run("mount", "--types", "tmpfs", "--mkdir", "trial", folder)
    for name in [name for name in os.environ if name.startswith(("DOCKER_", "COMPOSE_", "MIDSPAN_"))]:
        del os.environ[name]
    os.environ["DOCKER_HOST"] = SOCKET
    os.environ["DOCKER_CONFIG"] = str(work / "client")
    # BuildKit needs the buildx plugin, which Debian 12 does not have.
    os.environ["DOCKER_BUILDKIT"] = "0"
    with (work / "dockerd.log").open("w") as log:
        command = ["dockerd", "--host", SOCKET, "--data-root", str(work / "engine")]
        # In a session of its own, so that it outlasts a Ctrl-C for long enough to remove the containers.
        daemon = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        wait_for(lambda: run("docker", "info"), f"dockerd, whose log is {log.name}", 60)
        try:
            yield
        finally:
            remove_containers()
    finally:
        daemon.terminate()
        daemon.wait()


def remove_containers() -> None:
    """With their volumes and networks."""
    for container in run("docker", "ps", "--all", "--quiet").split():
        run("docker", "rm", "--force", container)
    for volume in run("docker", "volume", "ls", "--quiet").split():
        run("docker", "volume", "rm", volume)
    run("docker", "network", "prune", "--force")
