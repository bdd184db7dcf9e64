"""Makes sure that a signal to stop is obeyed, wherever it lands.

A KeyboardInterrupt can be lost. Inside an import, torch swallows it or fails later with half of numpy loaded. In a
finalizer or a fork's hook, Python drops it.
"""

import os
import signal
import sys
import threading
import traceback
from types import FrameType

RETRY_SECONDS = 0.02


def hold_interrupt() -> None:
    """Before an exec: SIGINT waits for `die_of_interrupt`, where it would end a starting Python with a traceback."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def die_of_interrupt() -> None:
    """For work with nothing to clean up, as a service has until its event loop takes the signals over."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


def interrupt_once() -> None:
    """SIGTERM and SIGHUP act like Ctrl-C, and a second signal cannot cut the clean-up short."""
    stops, report = [signal.SIGINT, signal.SIGTERM], sys.unraisablehook
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means what it says
        stops.append(signal.SIGHUP)

    def listen() -> None:
        for stop in stops:
            signal.signal(stop, interrupt)

    def interrupt(number: int, frame: FrameType | None) -> None:
        if _is_importing(frame):
            _send_again(number)
            return
        for stop in stops:
            signal.signal(stop, signal.SIG_IGN)
        raise KeyboardInterrupt(number)

    def dropped(lost: "sys.UnraisableHookArgs") -> None:
        if isinstance(lost.exc_value, KeyboardInterrupt):
            listen()
            _send_again(*lost.exc_value.args)
        else:
            report(lost)

    sys.unraisablehook = dropped
    listen()


def _is_importing(frame: FrameType | None) -> bool:
    return any(caller.f_globals.get("__name__") == "importlib._bootstrap" for caller, _ in traceback.walk_stack(frame))


def _send_again(number: int) -> None:
    timer = threading.Timer(RETRY_SECONDS, os.kill, (os.getpid(), number))
    timer.daemon = True
    timer.start()
