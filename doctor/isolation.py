"""Runs checks in a process of their own, so that a driver that hangs or a kernel that crashes is just a finding."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from midspan.doctor.finding import Finding, cause_of
from midspan.shared.protocol.errors import MidspanError

Checks = Callable[[], Iterable[Finding]]
DONE = b""


def isolated(name: str, checks: Checks, seconds: float, remedy: str) -> Iterator[Finding]:
    """Waits up to `seconds` for each finding. The caller must not have used a device, which a fork cannot share."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(name, checks, remedy, writer))
    process.start()
    writer.close()
    assert process.pid
    after = ""
    try:
        while reader.poll(seconds):
            try:
                message = reader.recv_bytes()
            except EOFError:
                process.join(1)
                yield Finding(name, "failed", f"the check crashed{after}: {_describe_exit(process.exitcode)}", remedy)
                return
            if message == DONE:
                return
            finding = msgspec.json.decode(message, type=Finding)
            yield finding
            after = f" after {finding.name!r}"
        yield Finding(name, "failed", f"nothing came for {seconds:g} s{after}", remedy)
    finally:
        # Killing the process group also ends whatever the checks have started.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join(1)
        reader.close()


def _describe_exit(code: int | None) -> str | None:
    if code and code < 0:
        return signal.strsignal(-code)
    return f"status {code or 0}"


def _run(name: str, checks: Checks, remedy: str, writer: "Connection[Any, Any]") -> None:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(2, 1)  # Drivers print, and standard output may be JSON.
    try:
        for finding in checks():
            writer.send_bytes(msgspec.json.encode(finding))
    except Exception as error:
        cause = error.message if isinstance(error, MidspanError) else cause_of(error)
        writer.send_bytes(msgspec.json.encode(Finding(name, "failed", cause, remedy)))
    writer.send_bytes(DONE)
