"""A local cluster, or one site's part of one: nats-server and each service as a process of its own."""

import contextlib
import logging
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Set
from http.client import HTTPConnection
from pathlib import Path
from typing import Self

from midspan.launcher.broker import Broker
from midspan.launcher.interrupts import interrupts_postponed
from midspan.launcher.processes import MIDSPAN, end, spawn
from midspan.launcher.relay import NO_WIRE, Wire
from midspan.shared.clients.client import Client
from midspan.shared.config.settings import Settings
from midspan.shared.config.sites import SERVICES
from midspan.shared.protocol.addresses import broker_address
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.split.deployment import Deployment
from midspan.shared.transport.logins import service_url
from midspan.shared.transport.ports import free_port, listen_for_http

log = logging.getLogger(__name__)

RESTART_SECONDS = 1.0
FAREWELL_SECONDS = 0.5
"""After a drain, for a service to tell its readers why their jobs end."""
BROKER = "nats-server"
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
        left_out = ["gateway"] * (not gateway) + ["cloud"] * settings.unsplit
        if settings.host_index:  # It only follows the cloud's leader.
            left_out = [name for name in SERVICES if name != "cloud"]
        self.services = [name for name in SERVICES if name in settings.services.split(",") and name not in left_out]
        self.is_whole = {"scheduler", "edge", "edge" if settings.unsplit else "cloud"} <= set(self.services)
        self._cores = cores
        self._changes: dict[str, dict[str, object]] = {name: {} for name in SERVICES}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._commands: dict[str, list[str]] = {}
        self._started: dict[str, float] = {}
        self._scratch = tempfile.TemporaryDirectory(prefix="midspan-")
        self._broker: Broker | None = None
        self._relay_url: str | None = None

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
        if settings.emulates_link and (settings.nats_url or settings.unsplit or not self.is_whole):
            flag = "--nats-url" if settings.nats_url else "--unsplit" if settings.unsplit else "--services"
            raise MidspanError(f"--rtt-ms, --jitter-ms and --bandwidth-mbit cannot be used with {flag}")
        if (settings.nats_config or not settings.nats_url) and not settings.host_index:
            self._open_broker()
        elif settings.api_key and not settings.nats_credentials and "scheduler" in self.services:
            log.warning("--api-key guards the job API only if the broker at --nats-url asks for it")
        if "gateway" in self.services:
            listen_for_http(settings).close()
        if self.is_whole:
            self._download()
        if settings.link == "tls" and self.is_whole and not settings.unsplit:
            self._certify()
        if settings.emulates_link:
            self._emulate_link()
        for service in self.services:
            self._commands[service] = [*MIDSPAN, service]
        if self._broker:
            self._start(BROKER)
        for name in self._commands:
            self._start(name)
        if self._broker:
            self._broker.wait_until_ready(self.processes[BROKER])

    def _open_broker(self) -> None:
        settings = self.settings
        if broker_address(settings.broker_url)[0] not in ("127.0.0.1", "localhost"):
            raise MidspanError("--nats-config is for a broker on 127.0.0.1, and --nats-url names another")
        self._broker = Broker(settings, Path(self._scratch.name), stores_jobs="scheduler" in self.services)
        self._broker.open()

    def url_for(self, service: str) -> str:
        """Where a service connects, with its own login and no other's."""
        if not self._broker:
            return self.settings.broker_url
        return self._broker.url_for(service, self._relay_url if service == "cloud" else None)

    def _download(self) -> None:
        """Once, here, where progress shows and a mistake is reported a single time."""
        checkpoint = (deployment := Deployment(self.settings)).checkpoint
        deployment.layout("edge"), deployment.layout("cloud")
        checkpoint.file("tokenizer.json")
        for name in TEXT_FILES:
            checkpoint.find(name)
        for model in filter(None, (deployment, deployment.draft)):
            for name in model.checkpoint.shards():
                model.checkpoint.file(name)
        if self.settings.edge_model or self.settings.edge_adapter:
            with interrupts_postponed():
                from midspan.shared.split.private_layers import edge_weights

            edge_weights(deployment)

    def _certify(self) -> None:
        """With both ends here, an authority that lasts as long as they do is enough."""
        from midspan.launcher.authority import AUTHORITY_DAYS, Authority

        settings, folder = self.settings, Path(self._scratch.name)
        if settings.certificates:
            raise MidspanError("--certificates is for one site; give --services too")
        authority = Authority(folder / "authority")
        for role, name, host in ("edge", settings.site, None), ("cloud", "cloud", EDGE_HOST):
            authority.issue(folder / role, name, host, AUTHORITY_DAYS)
            authority.share(folder / role)
            self._changes[role]["certificates"] = folder / role
        self._link_port = settings.link_port if "link_port" in settings.model_fields_set else free_port()
        self._changes["cloud"] |= {"link_port": self._link_port, "link_host": EDGE_HOST}

    def _emulate_link(self) -> None:
        settings, wire, port = self.settings, Wire.of(self.settings), free_port()
        self._commands["relay"] = wire.command(port, settings.nats_port, nats=True)
        self._relay_url = f"nats://127.0.0.1:{port}"
        if settings.link == "tls":
            self._commands["link's relay"] = wire.command(port := free_port(), self._link_port)
            self._changes["cloud"]["link_address"] = f"{EDGE_HOST}:{port}"
        else:
            self._changes["edge"]["link_host"], self._changes["cloud"]["link_host"] = EDGE_HOST, CLOUD_HOST

    def _start(self, name: str) -> None:
        self._started[name] = time.monotonic()
        if self._broker and name == BROKER:
            self.processes[name] = self._broker.start()
        else:
            self.processes[name] = spawn(self._commands[name], self._settings_of(name))
        if name in self._cores:
            os.sched_setaffinity(self.processes[name].pid, self._cores[name])

    def _settings_of(self, name: str) -> Settings:
        """The services get every setting from here, and know nothing of the relay or of each other's secrets."""
        changes = NO_WIRE | self._changes.get(name, {})
        changes["nats_url"] = self.url_for(name) if name in SERVICES else None
        if name != "gateway":
            changes["api_key"] = None
        return self.settings.model_copy(update=changes)

    def _wait_until_ready(self) -> None:
        """One site does not wait for the other."""
        if not self.is_whole:
            return
        with Client(service_url(self._settings_of("scheduler"), "scheduler")) as client:
            while True:
                for name, process in self.processes.items():
                    if process.poll() is not None:
                        raise MidspanError(f"the {name} stopped while starting, with status {process.returncode}")
                with contextlib.suppress(MidspanError, OSError):
                    if self._is_healthy() if "gateway" in self.services else client.status()["ready"]:
                        return
                time.sleep(0.05)

    def _is_healthy(self) -> bool:
        with contextlib.closing(HTTPConnection(*self.settings.http_address, timeout=10)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200

    def restart_dead(self) -> None:
        for name, process in self.processes.items():
            if process.poll() == 2 and name in SERVICES and not self.is_whole:
                raise MidspanError(f"the {name} cannot run, for the reason above")
            if process.poll() is not None and time.monotonic() - self._started[name] > RESTART_SECONDS:
                log.warning("the %s stopped with status %d: starting it again", name, process.returncode)
                self._start(name)

    def stop(self, drain: bool = False) -> None:
        """All the services share one --drain-timeout."""
        self._drained_by = time.monotonic() + (self.settings.drain_timeout if drain else 0)
        # The scheduler goes first and the broker last, so that running jobs finish, or hear why they end.
        for name, process in reversed(self.processes.items()):
            # Once the scheduler has gone, no one would read what a worker finishes.
            has_readers = name in ("scheduler", "gateway") or "scheduler" not in self.services
            if drain and name in SERVICES and has_readers:
                self._drain(process)
            end(process, signal.SIGINT if name in SERVICES else signal.SIGTERM)
        if self._broker:
            self._broker.close()
        self._scratch.cleanup()

    def cut_drain_short(self) -> None:
        """A signal handler may call it."""
        self._drained_by = 0.0

    def _drain(self, process: "subprocess.Popen[bytes]") -> None:
        process.send_signal(signal.SIGTERM)
        earliest = time.monotonic() + FAREWELL_SECONDS
        while process.poll() is None and time.monotonic() < max(earliest, self._drained_by + FAREWELL_SECONDS):
            time.sleep(0.01)
