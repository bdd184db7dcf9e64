"""`midspan up`, `demo` and `broker`: run a local cluster until it is told to stop, or for one answer; or its broker."""

import contextlib
import logging
import signal
import tempfile
import time
from pathlib import Path

from midspan.cli.answer import print_answer
from midspan.cli.server import Server
from midspan.cli.site_key import check_key
from midspan.cli.usage import access_log_of
from midspan.launcher.broker import Broker
from midspan.launcher.cluster import RESTART_SECONDS, Cluster
from midspan.launcher.interrupts import Interrupt, interruptible
from midspan.launcher.processes import end
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.addresses import broker_address, is_loopback
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.transport.ports import free_port

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
DEMO_QUESTION = "Why is the sky blue? Answer in a short paragraph."


def _with_store(settings: Settings) -> Settings:
    # The stand-ins must not change with the port.
    secret = settings.pseudonym_secret_file
    return settings.model_copy(update={"data_dir": settings.data_folder, "pseudonym_secret": secret})


def up(settings: Settings) -> None:
    check_key(settings)
    settings = settings.model_copy(update={"access_log": access_log_of(settings)})
    try:
        with interruptible(), Cluster(_with_store(settings), gateway=True) as cluster:
            log.info("%s %s; Ctrl-C stops it", "ready" if cluster.is_whole else "started", _whereabouts(cluster))
            _supervise(cluster)
    except KeyboardInterrupt:
        log.info("stopped")


def _whereabouts(cluster: Cluster) -> str:
    settings = cluster.settings
    if settings.host_index:
        return f"as host {settings.host_index}"
    host, port = broker_address(settings.broker_url)
    http = f"{settings.http_url} and " if "gateway" in cluster.services else ""
    return f"on {http}NATS {host}:{port}"


def _supervise(cluster: Cluster) -> None:
    """Restarts what dies, until a signal comes. SIGTERM lets running jobs finish, unless another signal follows."""
    try:
        while True:
            time.sleep(POLL_SECONDS)
            cluster.restart_dead()
    except Interrupt as interrupt:
        for second_signal in (signal.SIGINT, signal.SIGTERM):
            signal.signal(second_signal, lambda *_: cluster.cut_drain_short())
        cluster.stop(drain=interrupt.signal == signal.SIGTERM)
        raise


def run_broker(settings: Settings) -> None:
    try:
        with interruptible(), tempfile.TemporaryDirectory(prefix="midspan-") as scratch:
            _supervise_broker(settings, Path(scratch))
    except KeyboardInterrupt:
        log.info("stopped")


def _supervise_broker(settings: Settings, scratch: Path) -> None:
    host, port = broker_address(settings.broker_url)
    broker = Broker(_with_store(settings), scratch, stores_jobs=True)
    guarded = settings.asks_for_keys or settings.allows_unauthenticated("broker") or not broker.has_accounts
    if not guarded and not is_loopback(host):
        raise MidspanError(
            f"on {host}, whoever reaches the broker could use the model; "
            "give --api-key, or --allow-unauthenticated broker"
        )
    with contextlib.closing(broker):
        broker.open()
        while True:
            status = _run_until_it_stops(broker, f"{host}:{port}")
            log.warning("nats-server stopped with status %d: starting it again", status)
            time.sleep(RESTART_SECONDS)


def _run_until_it_stops(broker: Broker, address: str) -> int:
    process = broker.start()
    try:
        broker.wait_until_ready(process)
        log.info("ready on NATS %s; Ctrl-C stops it", address)
        return process.wait()
    finally:
        end(process, signal.SIGTERM)


def demo(settings: Settings) -> None:
    if "nats_port" not in settings.model_fields_set:
        settings = settings.model_copy(update={"nats_port": free_port()})
    settings = settings.model_copy(update={"keys_file": None, "access_log": None})
    with interruptible(), Cluster(settings):
        print(f"\n> {DEMO_QUESTION}\n", flush=True)
        messages = [{"role": "user", "content": DEMO_QUESTION}]
        print_answer(Server(settings.client_url), None, messages=messages, max_tokens=160, temperature=0)
