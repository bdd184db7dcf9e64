"""The child processes that parse files, as their parent sees them. An idle one is kept for the next file."""

import asyncio
import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
from typing import Literal

import msgspec

from midspan.shared.documents.document import MAX_AT_ONCE, MAX_MEMORY, MAX_SECONDS, Document, Unreadable
from midspan.shared.host.background import in_background
from midspan.shared.protocol.errors import MidspanError

Format = Literal["pdf", "docx"]


class Task(msgspec.Struct):
    format: Format
    data: bytes
    seconds: float
    memory: int


class Parser:
    """It ends by itself when this process does, since its connection then closes."""

    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-P", "-m", "midspan.shared.documents.child"]
        with theirs:
            # In a session of its own it gets no Ctrl-C, and can be killed together with its fork.
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._has_started = False

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, task: Task) -> Document | str:
        """Blocks until it has the document, or the cause why there is none."""
        try:
            if not self._has_started:
                self._connection.recv_bytes()
                self._has_started = True
            self._connection.send_bytes(msgspec.msgpack.encode(task))
            reply: Document | str = msgspec.msgpack.decode(self._connection.recv_bytes(), type=Document | str)
        except (EOFError, OSError):
            status = self._process.wait()
            if not self._has_started:
                message = "the process that reads documents did not start; check that pypdfium2 is installed"
                raise MidspanError(message, "unavailable") from None
            if status in (signal.SIGPROF, signal.SIGALRM):
                return f"reading it takes over the limit of {task.seconds:g} seconds"
            return f"it is damaged, or reading it takes over the limit of {task.memory >> 20} MiB of memory"
        return reply

    def kill(self) -> None:
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)


_idle: list[Parser] = []


@functools.lru_cache(maxsize=8)
def _places(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """A semaphore belongs to one event loop."""
    return asyncio.Semaphore(MAX_AT_ONCE)


def _take_parser() -> Parser:
    while _idle:
        parser = _idle.pop()
        if parser.is_alive:
            return parser
    try:
        return Parser()
    except OSError as error:
        raise MidspanError(f"cannot start a process to read documents: {error.strerror}", "unavailable") from None


async def parse(format: Format, name: str, data: bytes) -> Document:
    task = Task(format, data, MAX_SECONDS, MAX_MEMORY)
    async with _places(asyncio.get_running_loop()):
        parser = _take_parser()
        try:
            reply = await in_background(lambda: parser.run(task))
        except BaseException:
            parser.kill()
            raise
        _idle.append(parser)
    if isinstance(reply, str):
        raise Unreadable(reply)
    reply.name = name
    return reply
