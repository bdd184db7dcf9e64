"""A local cluster: nats-server and each service as a process of its own."""

import contextlib
import ctypes
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Set
from functools import partial
from http.client import HTTPConnection
from typing import Self

from midspan.cli.nats_server import find_nats_server
from midspan.cli.relay import NO_WIRE, Wire
from midspan.shared.client import Client
from midspan.shared.deployment import Deployment
from midspan.shared.errors import MidspanError
from midspan.shared.ports import free_port, listen
from midspan.shared.settings import Settings

log = logging.getLogger(__name__)

STOP_SECONDS = 5.0
RESTART_SECONDS = 1.0
# gloo picks the end that dials by comparing addresses. The relay changes ports, so the hosts must differ.
EDGE_HOST, CLOUD_HOST = "127.0.0.1", "127.0.0.2"
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
)


class Cluster:
    """Use it from a thread that outlives it: on Linux, its processes end when that thread does."""

    def __init__(self, settings: Settings, cores: Mapping[str, Set[int]] = {}, gateway: bool = False) -> None:
        self.settings = settings
        self._gateway = gateway
        self._cores = cores
        self._changes: dict[str, dict[str, object]] = {}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._commands: dict[str, list[str]] = {}
        self._started: dict[str, float] = {}

    def __enter__(self) -> Self:
        try:
            self._launch()
            self._wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _launch(self) -> None:
        settings = self.settings
        if settings.emulates_link and (settings.nats_url or settings.unsplit):
            flag = "--nats-url" if settings.nats_url else "--unsplit"
            raise MidspanError(f"--rtt-ms, --jitter-ms and --bandwidth-mbit cannot be used with {flag}")
        if not settings.nats_url:
            listen("127.0.0.1", settings.nats_port, "--nats-port").close()
        if self._gateway:
            listen(settings.http_host, settings.http_port, "--http-port").close()
        # Download once, here, where progress shows and a mistake is reported a single time.
        checkpoint = (deployment := Deployment(settings)).checkpoint
        for name in TEXT_FILES:
            checkpoint.find(name)
        for model in filter(None, (deployment, deployment.draft)):
            for name in model.checkpoint.shards():
                model.checkpoint.file(name)
        if not settings.nats_url:
            server = str(find_nats_server(settings.cache_dir))
            self._commands["nats-server"] = [server, "-a", "127.0.0.1", "-p", str(settings.nats_port), "-l", os.devnull]
        if settings.emulates_link:
            port = free_port()
            self._commands["relay"] = Wire.of(settings).command(port, settings.nats_port, nats=True)
            self._changes["edge"] = {"link_host": EDGE_HOST}
            self._changes["cloud"] = {"link_host": CLOUD_HOST, "nats_port": port}
        for service in ["gateway"] * self._gateway + ["cloud"] * (not settings.unsplit) + ["edge", "scheduler"]:
            self._commands[service] = [sys.executable, "-P", "-m", "midspan", service]
        for name in self._commands:
            self._start(name)

    def _start(self, name: str) -> None:
        self._started[name] = time.monotonic()
        # The services get every setting from here, and know nothing of the relay.
        changes = NO_WIRE | self._changes.get(name, {})
        inherited = {key: value for key, value in os.environ.items() if not key.upper().startswith("MIDSPAN_")}
        self.processes[name] = subprocess.Popen(
            self._commands[name],
            env=inherited | self.settings.model_copy(update=changes).as_environment(),
            stdin=subprocess.DEVNULL,
            # Ctrl-C reaches the launcher alone, which stops them in order.
            start_new_session=True,
            # PR_SET_PDEATHSIG: they end even if the launcher is killed.
            preexec_fn=partial(ctypes.CDLL(None).prctl, 1, int(signal.SIGKILL)) if sys.platform == "linux" else None,
        )
        if name in self._cores:
            os.sched_setaffinity(self.processes[name].pid, self._cores[name])

    def _wait_until_ready(self) -> None:
        with Client(self.settings.broker_url) as client:
            while True:
                for name, process in self.processes.items():
                    if process.poll() is not None:
                        raise MidspanError(f"the {name} stopped while starting, with status {process.returncode}")
                with contextlib.suppress(MidspanError, OSError):
                    if self._is_healthy() if self._gateway else client.status()["ready"]:
                        return
                time.sleep(0.05)

    def _is_healthy(self) -> bool:
        with contextlib.closing(HTTPConnection(*self.settings.http_address, timeout=10)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200

    def restart_dead(self) -> None:
        for name, process in self.processes.items():
            if process.poll() is not None and time.monotonic() - self._started[name] > RESTART_SECONDS:
                log.warning("the %s stopped with status %d: starting it again", name, process.returncode)
                self._start(name)

    def stop(self) -> None:
        # The scheduler goes first and the broker last, so that running jobs hear why they end.
        for process in reversed(self.processes.values()):
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
