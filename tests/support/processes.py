"""Real clusters and single services, for tests."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nats

from midspan import AsyncClient, MidspanError
from midspan.cli.cluster import Cluster, free_port
from midspan.cli.nats_server import find_nats_server
from midspan.shared.settings import Settings

MIDSPAN = [sys.executable, "-P", "-m", "midspan"]


def own_cache(folder):
    """A fresh cache for weights that still has the broker, so that it is not fetched again."""
    (folder / "bin").mkdir()
    (folder / "bin" / "nats-server").symlink_to(find_nats_server(Settings().cache_dir))
    return folder


def cluster(model, **settings):
    return Cluster(Settings(**{"model": str(model), "nats_port": free_port(), "device": "cpu"} | settings))


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(MidspanError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def raw_request(url, subject, body, headers=None):
    """What `nats request` does."""

    async def ask():
        async with await nats.connect(url) as connection:
            payload = body if isinstance(body, bytes) else json.dumps(body).encode()
            return json.loads((await connection.request(subject, payload, timeout=60, headers=headers)).data)

    return asyncio.run(ask())


def generate_together(url, requests):
    async def generate():
        async with AsyncClient(url) as client:
            return await asyncio.gather(*(client.generate(**request) for request in requests))

    return asyncio.run(generate())


def midspan(*arguments, **environment):
    command = [*MIDSPAN, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | environment)


class Services(contextlib.ExitStack):
    """Processes started one by one, and killed at the end."""

    def __init__(self):
        super().__init__()
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"

    def spawn(self, *command, **environment):
        log = self.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=os.environ | environment)
        process.log = Path(log.name).read_text
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def broker(self, *flags, prefix=()):
        return self.spawn(*prefix, find_nats_server(Settings().cache_dir), "-a", "127.0.0.1", "-p", self.port, *flags)

    def start(self, service, model, *flags, command=MIDSPAN, **environment):
        common = "--model", model, "--nats-url", self.url, "--device", "cpu"
        return self.spawn(*command, service, *common, *flags, **environment)
