"""Installs the last commit as users do, in clean environments outside the checkout, and serves with each.

pip makes the wheel from the sdist, as it does to install one, so that serving from the wheel tries both.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path

from set_up import ROOT, TORCH, TORCH_INDEX

from midspan.shared.transport.ports import free_port

START_SECONDS = 300


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def require(holds: object, what: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {what}")
    print(f"ok: {what}", flush=True)


class Environment:
    def __init__(self, name: str, torch: bool) -> None:
        run(sys.executable, "-m", "venv", "--without-pip", name)
        self.midspan = Path(name, "bin", "midspan").absolute()
        self._python = Path(name, "bin", "python").absolute()
        (self._site,) = Path(name).absolute().glob("lib/*/site-packages")
        if torch:
            self._add_torch()

    def _add_torch(self) -> None:
        own = distribution("torch")
        if own.version.endswith("+cpu"):
            # Unpacking, compiling and deleting a copy is slow. pip still installs what it needs.
            for folder in {file.parts[0] for file in own.files or ()} - {".."}:
                (self._site / folder).symlink_to(str(own.locate_file(folder)))
        elif sys.platform == "linux":
            try:
                self.install("--no-deps", f"torch=={TORCH}+cpu")
            except OSError:
                self.install("--no-deps", f"torch=={TORCH}+cpu", "--index-url", f"{TORCH_INDEX}/cpu")

    def install(self, *arguments: object) -> None:
        self._pip("install", "--no-compile", *arguments)

    def files(self) -> set[str]:
        """Midspan's own."""
        root = self._site / "midspan"
        return {str(file.relative_to(root)) for file in root.rglob("*.*") if file.suffix != ".pyc"}

    def packages(self) -> set[str]:
        return {package["name"].lower() for package in json.loads(self._pip("list", "--format", "json"))}

    def _pip(self, *arguments: object) -> str:
        return run(sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", self._python, *arguments)


@contextlib.contextmanager
def serving(*command: object) -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            yield process
        finally:
            process.terminate()


def serve(label: str, server: Path, client: Path, cloud: Path | None = None) -> None:
    nats_port = free_port()
    broker = "--nats-port", nats_port
    http = free_port()
    with contextlib.ExitStack() as stack:
        services = ("--services", "gateway,edge,scheduler") if cloud else ()
        processes = [stack.enter_context(serving(server, "up", *broker, "--http-port", http, *services))]
        if cloud:
            url = f"nats://127.0.0.1:{nats_port}"
            processes.append(stack.enter_context(serving(cloud, "up", "--services", "cloud", "--nats-url", url)))
        deadline = time.monotonic() + START_SECONDS
        status = None
        while not status and time.monotonic() < deadline and all(one.poll() is None for one in processes):
            time.sleep(0.2)
            with contextlib.suppress(OSError):
                urllib.request.urlopen(f"http://127.0.0.1:{http}/health").close()
                status = json.loads(run(client, "status", "--json", *broker))
        require(status, f"{label} starts")
        assert status
        require(all("native" in one["backend"] for one in status["workers"].values()), f"{label} has native kernels")
        options = "--temperature", 0, "--max-tokens", 12
        answer = run(client, "generate", "What is the capital of France?", *options, *broker)
        require("Paris" in answer, f"{label} answers")
        with urllib.request.urlopen(f"http://127.0.0.1:{http}/") as page:
            require(page.read() == (ROOT / "services/gateway/page/index.html").read_bytes(), f"{label} has the page")
        for name in ("scripts/views/cloud.js", "styles/frame.css", "vendor/purify.es.mjs"):
            with urllib.request.urlopen(f"http://127.0.0.1:{http}/page/{name}") as file:
                require(file.read() == (ROOT / "services/gateway/page" / name).read_bytes(), f"{label} has {name}")


def build_wheel() -> Path:
    run(sys.executable, "-m", "build", "--sdist", "--outdir", "dist", "clone")
    (sdist,) = Path("dist").glob("*.tar.gz")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", "dist", sdist)
    (wheel,) = Path("dist").glob("*.whl")
    return wheel


def main() -> None:
    run("git", "clone", ROOT, "clone")
    with ThreadPoolExecutor() as threads:
        building = threads.submit(build_wheel)
        client = Environment("client", torch=False)
        server = Environment("server", torch=True)
        wheel = building.result()
        installing = threads.submit(client.install, wheel)
        server.install(f"{wheel}[cloud]")
        installing.result()

    require(not client.packages() & {"torch", "numpy", "tokenizers"}, "a client has no torch")
    require(run(client.midspan, "--version").split() == ["midspan", wheel.name.split("-")[1]], "it has a version")
    unwanted = {"tokenizers", "llguidance", "transformers", "starlette", "uvicorn"}
    require(not server.packages() & unwanted, "a cloud has no tokenizer and no web stack")
    serve("a cloud alone", Path(sys.executable).with_name("midspan"), client.midspan, cloud=server.midspan)

    # The model is in the cache by now, so the hub may be out of reach.
    os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{free_port()}"
    server.install(f"{wheel}[all]")
    serve("the sdist's wheel, offline,", server.midspan, client.midspan)

    server.install("--force-reinstall", "--no-deps", "--no-cache-dir", f"git+{Path('clone').absolute().as_uri()}")
    require(client.files() == server.files(), "the git URL gives the wheel's files")
    serve("the git URL", server.midspan, server.midspan)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["XDG_DATA_HOME"] = folder
        # Or every process would compile what it imports of torch anew.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        main()
