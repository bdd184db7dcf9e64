"""Starts a process that gets its settings from this one, and does not outlive it."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from midspan.launcher.interrupts import hold_interrupt
from midspan.shared.config.settings import Settings

MIDSPAN = sys.executable, "-P", "-m", "midspan"
RANK_VARIABLES = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
"""As torchrun sets them."""
STOP_SECONDS = 5.0
PR_SET_PDEATHSIG = 1


def spawn(
    command: Sequence[str],
    settings: Settings,
    variables: Mapping[str, str] = {},
    folder: Path | None = None,
    stderr: int | None = None,
    keep: Sequence[int] = (),
) -> "subprocess.Popen[bytes]":
    """Call it from a thread that outlives the process: on Linux, the process ends when the thread does.

    It inherits the descriptors in `keep`.
    """
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

    def prepare() -> None:
        if prctl:
            prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))  # It then ends even if the parent is killed.
        if tuple(command[: len(MIDSPAN)]) == MIDSPAN:
            hold_interrupt()

    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(("MIDSPAN_", "TORCHELASTIC_")) and name not in RANK_VARIABLES
    }
    return subprocess.Popen(
        command,
        cwd=folder,
        env=inherited | settings.as_environment() | dict(variables),
        stdin=subprocess.DEVNULL,
        stderr=stderr,
        pass_fds=keep,
        # Ctrl-C reaches the parent alone, which stops its children in order.
        start_new_session=True,
        preexec_fn=prepare,
    )


def end(process: "subprocess.Popen[bytes]", how: signal.Signals) -> None:
    """Sends the signal, and kills a process that has not obeyed it in time."""
    process.send_signal(how)
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
