import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from processes import eventually

from midspan.launcher import processes
from midspan.shared.config.settings import Settings
from midspan.shared.transport.ports import free_port

pytestmark = pytest.mark.slow

IN_AN_IMPORT = """
def swallow(event, arguments):
    if event == "import" and arguments[0] == "numpy":
        with contextlib.suppress(BaseException):
            stop()

sys.addaudithook(swallow)
"""
"""As torch does with an interrupt that comes while it imports numpy."""
IN_A_FORK = "os.register_at_fork(after_in_parent=stop)"
PROGRAM = """
import contextlib, os, sys, time
from midspan.cli.main import main

once = iter([True])

def stop():
    if next(once, False):
        os.kill(os.getpid(), {number})
        time.sleep(0.1)

{where}
main()
"""


@pytest.mark.parametrize(
    ("command", "where", "stop", "status"),
    [
        ("cloud", IN_AN_IMPORT, signal.SIGINT, -signal.SIGINT),
        ("plan", IN_AN_IMPORT, signal.SIGINT, -signal.SIGINT),
        ("bench", IN_AN_IMPORT, signal.SIGTERM, 130),
        ("demo", IN_A_FORK, signal.SIGTERM, 130),
    ],
    ids=["cloud", "plan", "bench", "demo"],
)
def test_a_signal_to_stop_is_obeyed_where_exceptions_are_swallowed(tiny, command, where, stop, status):
    program = PROGRAM.format(number=int(stop), where=where)
    done = subprocess.run(
        [sys.executable, "-P", "-c", program, command, "--model", tiny],
        env=os.environ | {"MIDSPAN_NATS_PORT": str(free_port())},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_service_that_is_stopped_in_its_first_imports_ends_quietly(tiny, capfd, monkeypatch):
    monkeypatch.setattr(processes, "subprocess", subprocess)  # A new interpreter, and not the tests' fork.
    service = processes.spawn([*processes.MIDSPAN, "cloud"], Settings(model=str(tiny), nats_port=free_port()))
    try:
        maps = Path(f"/proc/{service.pid}/maps")
        eventually(lambda: "msgspec" in maps.read_text())
        service.send_signal(signal.SIGINT)
        assert service.wait(60) == -signal.SIGINT and capfd.readouterr().err == ""
    finally:
        service.kill()


SWALLOWING = """
import signal, time
from midspan.launcher.interrupts import Interrupt, interruptible

class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

def in_a_library():
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        pass

try:
    with interruptible():
        try:
            {swallower}()
            time.sleep(30)
        finally:
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.1)
            print("cleaned up")
except Interrupt as interrupt:
    print(signal.Signals(interrupt.signal).name)
time.sleep(0.1)
"""


@pytest.mark.parametrize("swallower", ["Finalized", "in_a_library"])
def test_a_swallowed_interrupt_comes_again_and_a_second_signal_spares_the_clean_up(swallower):
    command = [sys.executable, "-P", "-c", SWALLOWING.format(swallower=swallower)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "cleaned up\nSIGTERM\n", "")
