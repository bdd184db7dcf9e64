"""Tries each grammar in a child process, since a few kilobytes can overflow the compiler's stack or fill the memory.

This file is also that child's program. It imports nothing of ours, so that it starts quickly.
"""

import contextlib
import json
import resource
import signal
import subprocess
import sys
import threading

MOST_SECONDS, MOST_MEMORY = 5, 2 << 30
STACK_BYTES = 1 << 20
"""An eighth of what the edge has, so that what passes here is safe there."""
WITH_TOKENS = "lark with tokens"
"""Lark of our own, whose token ids are right though the child has no tokenizer to check them with."""


class Checker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[str] | None = None

    def check(self, form: str, text: str) -> tuple[str, str]:
        """The grammar as llguidance takes it, and what is wrong with it, if anything."""
        with self._lock:
            if not self._child or self._child.poll() is not None:
                pipe, command = subprocess.PIPE, [sys.executable, "-P", __file__]
                self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
            child = self._child
            assert child.stdin and child.stdout
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps([form, text]), file=child.stdin, flush=True)
            if (line := child.stdout.readline()).endswith("\n"):
                source, problem = json.loads(line)
                return source, problem
            if child.wait() == -signal.SIGALRM:
                return "", f"it takes more than {MOST_SECONDS} seconds to compile"
            return "", "it is too deep or too large to compile"


def _answer() -> None:
    from llguidance import LLMatcher, grammar_from

    for line in sys.stdin:
        signal.alarm(MOST_SECONDS)
        form, text = json.loads(line)
        try:
            source = grammar_from("lark" if form == WITH_TOKENS else form, text)
            # A warning counts too, since it means that a part would be ignored.
            _, messages = LLMatcher.validate_grammar_with_warnings(source)
            messages = [one for one in messages if not (form == WITH_TOKENS and one.startswith("no tokenizer"))]
        except ValueError as error:
            source, messages = "", [str(error)]
        signal.alarm(0)
        print(json.dumps([source, messages[0] if messages else ""]), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends with its input.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    threading.stack_size(STACK_BYTES)
    (thread := threading.Thread(target=_answer)).start()
    thread.join()
