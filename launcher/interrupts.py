"""Makes sure that a signal to stop is obeyed, wherever it lands.

A KeyboardInterrupt can be lost: Python drops one that is raised in a finalizer or a fork's hook, and a library may
swallow one. Inside torch's import it can also leave numpy half loaded.
"""

import contextlib
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

RETRY_SECONDS = 0.02


class Interrupt(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.signal = number


def hold_interrupt() -> None:
    """Call it before an exec. SIGINT then waits for `die_of_interrupt`, so a starting Python prints no traceback."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def die_of_interrupt() -> None:
    """For work with nothing to clean up, as a service has until its event loop takes the signals over."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """SIGINT, SIGTERM and SIGHUP raise one `Interrupt` in this block. A second signal cannot cut the clean-up short."""
    stops = _stop_signals()
    has_ended = False
    report_unraisable = sys.unraisablehook

    def interrupt(number: int, _: object) -> None:
        _handle(stops, signal.SIG_IGN)
        raise watched(Interrupt(number))

    def watched(error: Interrupt) -> Interrupt:
        # An exception that is freed before it has ended the block was swallowed.
        weakref.finalize(error, send_again, error.signal)
        return error

    def send_again(number: int) -> None:
        if not has_ended:
            _handle(stops, interrupt)
            timer = threading.Timer(RETRY_SECONDS, os.kill, (os.getpid(), number))
            timer.daemon = True
            timer.start()

    def report_all_but_interrupts(lost: "sys.UnraisableHookArgs") -> None:
        if lost.exc_type is not Interrupt:
            report_unraisable(lost)

    sys.unraisablehook = report_all_but_interrupts
    _handle(stops, interrupt)
    try:
        yield
    finally:
        has_ended = True


@contextlib.contextmanager
def interrupts_postponed() -> Iterator[None]:
    """A signal to stop takes effect at the end of this block. Import torch in one."""
    is_main = threading.current_thread() is threading.main_thread()
    stops = _stop_signals() if is_main else []  # Python runs handlers on the main thread alone.
    received: list[int] = []
    handlers = {stop: signal.signal(stop, lambda number, _: received.append(number)) for stop in stops}
    try:
        yield
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
        if received:
            signal.raise_signal(received[0])


def _stop_signals() -> list[signal.Signals]:
    stops = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, a hang-up stays ignored.
        stops.append(signal.SIGHUP)
    return stops


def _handle(stops: list[signal.Signals], handler: Callable[[int, Any], None] | signal.Handlers) -> None:
    for stop in stops:
        signal.signal(stop, handler)
