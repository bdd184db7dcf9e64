"""`midspan up` and `midspan demo`: run a local cluster until it is told to stop, or for one answer."""

import logging
import os
import signal
import time
from pathlib import Path

from midspan.cli.answer import print_answer
from midspan.cli.cluster import Cluster
from midspan.cli.interrupts import interrupt_once
from midspan.shared.bus import broker_address
from midspan.shared.ports import free_port
from midspan.shared.settings import Settings

log = logging.getLogger(__name__)

DEMO_QUESTION = "Why is the sky blue? Answer in a short paragraph."


def up(settings: Settings) -> None:
    interrupt_once()
    host, port = broker_address(settings.broker_url)
    # By the port, so that two clusters on one machine never share a store.
    store = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "midspan" / f"jobs-{port}"
    try:
        with Cluster(settings.model_copy(update={"data_dir": settings.data_dir or store}), gateway=True) as cluster:
            http = f"{settings.http_url} and " if "gateway" in cluster.services else ""
            where = f"as host {settings.host_index}" if settings.host_index else f"on {http}NATS {host}:{port}"
            log.info("%s %s; Ctrl-C stops it", "ready" if cluster.is_whole else "started", where)
            try:
                while True:
                    time.sleep(0.2)
                    cluster.restart_dead()
            except KeyboardInterrupt as interrupt:
                cluster.stop(drain=interrupt.args == (signal.SIGTERM,))
                raise
    except KeyboardInterrupt:
        log.info("stopped")


def demo(settings: Settings) -> None:
    interrupt_once()
    if "nats_port" not in settings.model_fields_set:
        settings = settings.model_copy(update={"nats_port": free_port()})
    with Cluster(settings):
        print(f"\n> {DEMO_QUESTION}\n", flush=True)
        messages = [{"role": "user", "content": DEMO_QUESTION}]
        print_answer(settings.client_url, None, messages=messages, max_tokens=160, temperature=0)
