"""Runs the work on callers' grammars and schemas in a child process, with limits on its time, memory and stack.

A few kilobytes can overflow the compiler's stack or fill the memory, and a short pattern can take years to match.
"""

import contextlib
import json
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

MAX_MEMORY = 2 << 30
STACK_BYTES = 1 << 20
"""An eighth of what the edge has, so that what passes here is safe there."""


class SandboxError(Exception):
    """The child's reason, or the limit that ended it."""


class Sandbox:
    def __init__(self, module: str, seconds: float) -> None:
        """The `module` calls `serve`. A task may take `seconds` of processor time, however busy the machine is."""
        self._module = module
        self._seconds = seconds
        self._lock = threading.Lock()
        self._child: subprocess.Popen[str] | None = None

    def run(self, task: str, *arguments: Any) -> Any:
        """Calls the child's function of that name, and returns its result. Any thread may call it."""
        with self._lock:
            child = self._running_child()
            assert child.stdin and child.stdout
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps([self._seconds, task, arguments]), file=child.stdin, flush=True)
            line = child.stdout.readline()
            if not line.endswith("\n"):
                if child.wait() == -signal.SIGPROF:
                    raise SandboxError(f"it takes more than {self._seconds:g} seconds")
                raise SandboxError("it is too deep or too large")
        result, problem = json.loads(line)
        if problem:
            raise SandboxError(problem)
        return result

    def _running_child(self) -> "subprocess.Popen[str]":
        if not self._child or self._child.poll() is not None:
            command = [sys.executable, "-P", "-m", self._module]
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
            )
        return self._child


def serve(*functions: Callable[..., Any]) -> None:
    """The child's program. A function refuses its task by raising ValueError."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends with its input.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    threading.stack_size(STACK_BYTES)
    by_name = {function.__name__: function for function in functions}
    thread = threading.Thread(target=_answer, args=[by_name])  # Only a new thread gets the small stack.
    thread.start()
    thread.join()


def _answer(functions: dict[str, Callable[..., Any]]) -> None:
    for line in sys.stdin:
        seconds, task, arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            reply = [functions[task](*arguments), None]
        except ValueError as error:
            reply = [None, str(error)]
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)
