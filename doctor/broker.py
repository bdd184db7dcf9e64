"""The broker that the settings name, or one like that which `up` would start; and the cluster behind it."""

import asyncio
import secrets
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import nats
from nats.aio.client import Client as Connection

from midspan.doctor.finding import Finding, cause_of
from midspan.shared.clients.client import Client
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.addresses import broker_address, join_address
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.transport.logins import caller_options, service_url
from midspan.shared.transport.ports import free_port

OLDEST = 2, 9
SMALL_PAYLOAD = 64 << 10
ANSWER_SECONDS = 3
START_SECONDS = 10


def check_broker(settings: Settings, services: Sequence[str], program: Path | None) -> Iterator[Finding]:
    address, stores_jobs = broker_address(settings.broker_url), "scheduler" in services
    if not (silence := silence_of(*address)):
        url = service_url(settings, "scheduler" if stores_jobs else services[0])
        yield from asyncio.run(_question(url, f"at {join_address(*address)}", stores_jobs))
    elif settings.nats_url and not settings.nats_config:
        cause = f"nothing answers at {join_address(*address)}: {silence}"
        yield Finding("nats", "failed", cause, "start that broker, or correct --nats-url")
    elif not program:
        remedy = "install it, or run `midspan up` once with the network, which fetches it"
        yield Finding("nats", "failed", "no broker is running, and no nats-server recent enough was found", remedy)
    else:
        yield from _try_out(program, stores_jobs)
        if config := settings.nats_config:
            yield _check_config(program, config)


def silence_of(host: str, port: int) -> str | None:
    """Why the port takes no connection, if it does not."""
    try:
        socket.create_connection((host, port), ANSWER_SECONDS).close()
    except OSError as error:
        return (error.strerror or cause_of(error)).lower()
    return None


def _try_out(program: Path, stores_jobs: bool) -> list[Finding]:
    """On another port, with no configuration and an empty store, so that it joins no deployment."""
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="midspan-") as folder, (Path(folder) / "log").open("w+") as log:
        command = [str(program), "-a", "127.0.0.1", "-p", str(port), "--jetstream", "--store_dir", folder]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while silence_of("127.0.0.1", port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    last = log.read().strip().rpartition("\n")[2] or "it said nothing"
                    return [Finding("nats", "failed", f"{program} did not start: {last}", "install nats-server again")]
                time.sleep(0.02)
            return asyncio.run(_question(f"nats://127.0.0.1:{port}", f"started from {program}", stores_jobs))
        finally:
            process.kill()
            process.wait()


def _check_config(program: Path, config: Path) -> Finding:
    remedy = "correct it, or have `midspan init` write it again"
    if not config.is_file():
        return Finding("nats config", "failed", f"{config} is not a file", remedy)
    command = [str(program.absolute()), "-t", "-c", config.name]
    done = subprocess.run(command, cwd=config.parent, capture_output=True, text=True, timeout=START_SECONDS)
    said = (done.stderr + done.stdout).strip().splitlines()
    if done.returncode and said and said[0].endswith("is valid"):  # It exits so for a warning too.
        return Finding("nats config", "warning", said[-1], remedy)
    if done.returncode:
        return Finding("nats config", "failed", "".join(said[:1]), remedy)
    return Finding("nats config", "ok", f"nats-server accepts {config}")


async def _question(url: str, where: str, stores_jobs: bool) -> list[Finding]:
    errors: list[Exception] = []

    async def note(error: Exception) -> None:
        errors.append(error)

    connection, times = Connection(), []
    try:
        await connection.connect(
            **caller_options(url, None),
            error_cb=note,
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
        )
        # Under the subjects that even a cloud's user has, and of no site: a site's name has no capitals.
        inbox = await connection.subscribe(subject := f"midspan.span.DOCTOR.{secrets.token_hex(8)}")
        for _ in range(5):
            began = time.perf_counter()
            await connection.publish(subject, b"")
            await inbox.next_msg(ANSWER_SECONDS)
            times.append(time.perf_counter() - began)
    except (OSError, nats.errors.Error) as error:
        remedy = (
            "check that this port is a broker's; then --nats-credentials, or the user in --nats-url and its permissions"
        )
        return [Finding("nats", "failed", f"no round trip {where}: {cause_of((errors or [error])[0])}", remedy)]
    version, payload = connection.connected_server_version, connection.max_payload
    detail = f"nats-server {version.major}.{version.minor}.{version.patch} {where}; payloads of {payload:,} bytes; "
    detail += f"a round trip of {1000 * statistics.median(times):.2f} ms"
    if (version.major, version.minor) < OLDEST:
        findings = [Finding("nats", "failed", detail, "upgrade to nats-server {}.{} or later".format(*OLDEST))]
    elif payload < SMALL_PAYLOAD:
        findings = [Finding("nats", "warning", detail, "raise max_payload to 1MB: no request can be larger")]
    else:
        findings = [Finding("nats", "ok", detail)]
    if stores_jobs:
        try:
            await connection.jetstream(timeout=ANSWER_SECONDS).account_info()
            findings.append(Finding("jetstream", "ok", "it is on, so jobs can be submitted"))
        except nats.errors.Error:
            cause = "it is off for this user, so jobs can be run but not submitted"
            findings.append(Finding("jetstream", "warning", cause, "start nats-server with --jetstream"))
    await connection.close()
    return findings


def check_cluster(settings: Settings) -> Iterator[Finding]:
    try:
        with Client(settings.client_url) as client:
            status = client.status()
    except MidspanError as error:
        if error.code == "unauthorized":
            yield Finding("cluster", "failed", error.message, "give the --api-key that the cluster has")
            return
        yield Finding("cluster", "skipped", "no scheduler answers")
        return
    if not status["ready"]:
        yield Finding("cluster", "failed", f"not ready: {status['problem']}", "see the services' logs")
        return
    detail, measured = f"ready with {status['model']}", status["pipeline"] and status["pipeline"]["measured"]
    if measured and measured["rtt_ms"] is not None:
        detail += f"; its link has a round trip of {measured['rtt_ms']:.1f} ms"
        detail += f" and {measured['bandwidth_mbit']:,.0f} Mbit/s" if measured["bandwidth_mbit"] else ""
    yield Finding("cluster", "ok", detail)
