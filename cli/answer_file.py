"""Answers a file of requests: a line out for each entry, in the same order. A bad entry fails alone."""

import asyncio
import re
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from midspan.cli.request_file import Entry, read_entries
from midspan.cli.resumable import own_name, run_resumably, say
from midspan.cli.server import Server
from midspan.cli.stored_run import Request, StoredRun, check_concurrency
from midspan.shared.clients.client import AsyncClient
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Failure, Reply

PENDING_PER_RUNNING = 8
"""Times the concurrency, it bounds the answers that wait in memory for an earlier line's."""
MAX_EXACT_FLOAT = 2**53
_C1_CONTROLS = re.compile(rb"\xc2([\x80-\x9f])")


def answer_file(
    server: Server, path: Path, concurrency: int, options: Request, to_request: Callable[[str | Request], Request]
) -> int:
    """Returns the exit status: 1 if any entry failed."""
    check_concurrency(concurrency)
    entries = read_entries(path)
    with own_name(msgspec.json.encode([entry.text for entry in entries])) as name:
        run = _Run(server.async_client(), name, concurrency, options, to_request)
        run_resumably(run.answer_all(entries))
    if run.failures:
        print(f"{run.failures} of {len(entries)} requests failed", file=sys.stderr)
    return int(run.failures > 0)


class _Run:
    def __init__(
        self,
        client: AsyncClient,
        name: str,
        concurrency: int,
        options: Request,
        to_request: Callable[[str | Request], Request],
    ) -> None:
        self._client = client
        self._jobs = StoredRun(client, name, say)
        self._options = options
        self._to_request = to_request
        self._running = asyncio.Semaphore(concurrency)
        self._max_pending = PENDING_PER_RUNNING * concurrency
        self.failures = 0

    async def answer_all(self, entries: list[Entry]) -> None:
        pending: deque[asyncio.Task[bytes]] = deque()
        async with self._client, self._jobs:
            try:
                with tqdm(total=len(entries), unit="request") as bar:
                    for number, entry in enumerate(entries, 1):
                        pending.append(asyncio.create_task(self._answer(number, entry, bar)))
                        if len(pending) > self._max_pending:
                            await _write_next(pending)
                    while pending:
                        await _write_next(pending)
            finally:
                for task in pending:
                    task.cancel()
                await asyncio.gather(*pending, return_exceptions=True)
            await self._jobs.forget()

    async def _answer(self, number: int, entry: Entry, bar: "tqdm[Any]") -> bytes:
        """Returns the line to write."""
        label: Request = {"line": entry.line}
        if entry.item:
            label["item"] = entry.item
        where = ", ".join(f"{name} {value}" for name, value in label.items())
        try:
            content = _decoded(entry.text)
            # An entry's id only labels the answer, so it may be a number and need not be unique.
            if isinstance(content, dict) and "id" in content:
                label["id"] = content.pop("id")
            request: Request = self._options | self._to_request(content)
            if "model" in self._options and request["model"] != self._options["model"]:
                raise MidspanError("the request's `model` is not that of --model", "invalid_request")
            request |= {"stream": None, "ack": None}
            async with self._running:
                reply = await self._jobs.answer(request, str(number))
        except MidspanError as error:
            self.failures += 1
            say(f"{where}: {error.message}")
            reply = Reply(finished=True, error=Failure(error.code, error.message))
        bar.update()
        reply.id = None
        encoded = msgspec.json.encode(label | msgspec.to_builtins(reply))
        # JSON lets these through, and a terminal would obey them.
        return _C1_CONTROLS.sub(lambda found: b"\\u%04x" % found[1][0], encoded) + b"\n"


async def _write_next(pending: deque[asyncio.Task[bytes]]) -> None:
    line = await pending.popleft()
    # A slow pipe must not block the loop, which keeps the connection alive.
    await asyncio.to_thread(_write, line)


def _write(line: bytes) -> None:
    with tqdm.external_write_mode():
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()


def _decoded(text: str) -> str | Request:
    try:
        content: str | Request = msgspec.json.decode(text, type=str | Request)
    except (msgspec.DecodeError, RecursionError) as error:
        raise MidspanError(f"a request must be one JSON object or string: {error}", "invalid_request") from None
    if isinstance(content, str):
        return content
    if "self" in content:  # The one name that the client cannot pass on for the scheduler to refuse.
        raise MidspanError("Object contains unknown field `self`", "invalid_request")
    # A table's empty cells are exported as nulls, which must not take the place of the flags.
    given = {name: value for name, value in content.items() if value is not None or name == "id"}
    return {name: _integral(value) for name, value in given.items()}


def _integral(value: Any) -> Any:
    """A table writes 2 as 2.0 in a column with gaps. Numbers inside objects, such as schemas, stay as they are."""
    if isinstance(value, list):
        return [_integral(item) if isinstance(item, float) else item for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) <= MAX_EXACT_FLOAT:
        return int(value)
    return value
