"""Checks the broker that the settings name, or one like the broker that `up` would start, and then the cluster."""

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

MIN_VERSION = (2, 9)
MIN_PAYLOAD_BYTES = 64 << 10
ANSWER_SECONDS = 3
START_SECONDS = 10


def check_broker(settings: Settings, services: Sequence[str], program: Path | None) -> Iterator[Finding]:
    address = broker_address(settings.broker_url)
    stores_jobs = "scheduler" in services
    problem = why_unreachable(*address)
    if not problem:
        url = service_url(settings, "scheduler" if stores_jobs else services[0])
        yield from asyncio.run(_check_server(url, f"at {join_address(*address)}", stores_jobs))
    elif settings.nats_url and not settings.nats_config:
        cause = f"nothing answers at {join_address(*address)}: {problem}"
        yield Finding("nats", "failed", cause, "start that broker, or correct --nats-url")
    elif not program:
        remedy = "install it, or run `midspan up` once with the network, which fetches it"
        yield Finding("nats", "failed", "no broker is running, and no nats-server recent enough was found", remedy)
    else:
        yield from _check_program(program, stores_jobs)
        if settings.nats_config:
            yield _check_config(program, settings.nats_config)


def why_unreachable(host: str, port: int) -> str | None:
    """Returns why the port accepts no connection, or None if it does."""
    try:
        socket.create_connection((host, port), ANSWER_SECONDS).close()
    except OSError as error:
        return (error.strerror or cause_of(error)).lower()
    return None


def _check_program(program: Path, stores_jobs: bool) -> list[Finding]:
    """Starts nats-server on a spare port, with no configuration and an empty store, so that it joins no deployment."""
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="midspan-") as folder, (Path(folder) / "log").open("w+") as log:
        command = [str(program), "-a", "127.0.0.1", "-p", str(port), "--jetstream", "--store_dir", folder]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while why_unreachable("127.0.0.1", port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    last = log.read().strip().rpartition("\n")[2] or "it said nothing"
                    return [Finding("nats", "failed", f"{program} did not start: {last}", "install nats-server again")]
                time.sleep(0.02)
            return asyncio.run(_check_server(f"nats://127.0.0.1:{port}", f"started from {program}", stores_jobs))
        finally:
            process.kill()
            process.wait()


def _check_config(program: Path, config: Path) -> Finding:
    remedy = "correct it, or have `midspan init` write it again"
    if not config.is_file():
        return Finding("nats config", "failed", f"{config} is not a file", remedy)
    command = [str(program.absolute()), "-t", "-c", config.name]
    done = subprocess.run(command, cwd=config.parent, capture_output=True, text=True, timeout=START_SECONDS)
    output = (done.stderr + done.stdout).strip().splitlines()
    if done.returncode and output and output[0].endswith("is valid"):  # A mere warning also gives that status.
        return Finding("nats config", "warning", output[-1], remedy)
    if done.returncode:
        return Finding("nats config", "failed", "".join(output[:1]), remedy)
    return Finding("nats config", "ok", f"nats-server accepts {config}")


async def _check_server(url: str, where: str, stores_jobs: bool) -> list[Finding]:
    errors: list[Exception] = []

    async def note(error: Exception) -> None:
        errors.append(error)

    connection = Connection()
    try:
        await connection.connect(
            **caller_options(url, None),
            error_cb=note,
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
        )
        rtt = await _round_trip_seconds(connection)
    except (OSError, nats.errors.Error) as error:
        # The callback gets the real cause, where the exception may only say that no server was left.
        cause = cause_of(errors[0] if errors else error)
        remedy = (
            "check that this port is a broker's; then --nats-credentials, or the user in --nats-url and its permissions"
        )
        return [Finding("nats", "failed", f"no round trip {where}: {cause}", remedy)]
    findings = [_check_version_and_payload(connection, where, rtt)]
    if stores_jobs:
        findings.append(await _check_jetstream(connection))
    await connection.close()
    return findings


async def _round_trip_seconds(connection: Connection) -> float:
    # Even a cloud's user may use this subject, and it belongs to no site, since a site's name has no capitals.
    subject = f"midspan.span.DOCTOR.{secrets.token_hex(8)}"
    inbox = await connection.subscribe(subject)
    times = []
    for _ in range(5):
        began = time.perf_counter()
        await connection.publish(subject, b"")
        await inbox.next_msg(ANSWER_SECONDS)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _check_version_and_payload(connection: Connection, where: str, rtt: float) -> Finding:
    version = connection.connected_server_version
    detail = (
        f"nats-server {version.major}.{version.minor}.{version.patch} {where}; "
        f"payloads of {connection.max_payload:,} bytes; a round trip of {1000 * rtt:.2f} ms"
    )
    if (version.major, version.minor) < MIN_VERSION:
        return Finding("nats", "failed", detail, "upgrade to nats-server {}.{} or later".format(*MIN_VERSION))
    if connection.max_payload < MIN_PAYLOAD_BYTES:
        return Finding("nats", "warning", detail, "raise max_payload to 1MB: no request can be larger")
    return Finding("nats", "ok", detail)


async def _check_jetstream(connection: Connection) -> Finding:
    try:
        await connection.jetstream(timeout=ANSWER_SECONDS).account_info()
    except nats.errors.Error:
        cause = "it is off for this user, so jobs can be run but not submitted"
        return Finding("jetstream", "warning", cause, "start nats-server with --jetstream")
    return Finding("jetstream", "ok", "it is on, so jobs can be submitted")


def check_cluster(settings: Settings) -> Iterator[Finding]:
    try:
        with Client(settings.client_url) as client:
            status = client.status()
    except MidspanError as error:
        if error.code == "unauthorized":
            yield Finding("cluster", "failed", error.message, "give the --api-key that the cluster has")
        else:
            yield Finding("cluster", "skipped", "no scheduler answers")
        return
    if not status["ready"]:
        yield Finding("cluster", "failed", f"not ready: {status['problem']}", "see the services' logs")
        return
    detail = f"ready with {status['model']}"
    measured = status["pipeline"]["measured"] if status["pipeline"] else None
    if measured and measured["rtt_ms"] is not None:
        detail += f"; its link has a round trip of {measured['rtt_ms']:.1f} ms"
        if measured["bandwidth_mbit"]:
            detail += f" and {measured['bandwidth_mbit']:,.0f} Mbit/s"
    yield Finding("cluster", "ok", detail)
