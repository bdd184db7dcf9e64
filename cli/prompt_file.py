"""Answers a JSONL file: a line out for each line in, in the same order. A bad line fails alone."""

import asyncio
import re
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from midspan.shared.client import AsyncClient
from midspan.shared.errors import MidspanError
from midspan.shared.jobs import Failure, Reply
from midspan.shared.text import decode_text

Request = dict[str, Any]
MOST_CONCURRENCY = 1024
AHEAD = 8
"""Times the concurrency: how many answers may wait for an earlier line's."""


def _lines(path: Path) -> list[tuple[int, str]]:
    try:
        text = decode_text(sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes())
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise MidspanError(f"cannot read {path}: line {line} is not UTF-8") from None
    except OSError as error:
        raise MidspanError(f"cannot read {path}: {error.strerror}") from None
    # Not splitlines, which also cuts at separators that JSON allows in a string. Joined files keep their marks.
    numbered = enumerate((line.lstrip("\ufeff") for line in re.split("\r\n|\r|\n", text)), 1)
    if not (lines := [(number, line) for number, line in numbered if line.strip()]):
        raise MidspanError(f"{path} has no requests")
    return lines


def answer_file(url: str, path: Path, concurrency: int, options: Request, asking: Callable[[str], Request]) -> int:
    """Returns the exit status: 1 if any line failed."""
    if not 1 <= concurrency <= MOST_CONCURRENCY:
        raise MidspanError(f"--concurrency must be from 1 to {MOST_CONCURRENCY}")
    lines, client, places = _lines(path), AsyncClient(url), asyncio.Semaphore(concurrency)
    failures = 0

    async def answer(number: int, line: str, bar: "tqdm[Any]") -> bytes:
        nonlocal failures
        label: Request = {"line": number}
        try:
            request = _request(line, asking)
            # It only labels the answer, so it may be a number and need not be unique.
            label |= {"id": request.pop("id")} if "id" in request else {}
            async with places:
                reply = await client.generate(**options | request | {"stream": None})
        except MidspanError as error:
            failures += 1
            bar.write(f"line {number}: {error.message}", sys.stderr)
            reply = Reply(finished=True, error=Failure(error.code, error.message))
        bar.update()
        reply.id = None
        return msgspec.json.encode(label | msgspec.to_builtins(reply)) + b"\n"

    async def answer_all() -> None:
        async with client:
            if not (status := await client.status())["ready"]:
                raise MidspanError(f"the cluster is not ready: {status['problem']}")
            pending: deque[asyncio.Task[bytes]] = deque()
            with tqdm(total=len(lines), unit="request") as bar:
                for index, line in enumerate(lines, 1):
                    pending.append(asyncio.create_task(answer(*line, bar)))
                    while len(pending) > (AHEAD * concurrency if index < len(lines) else 0):
                        # On a thread, so that a slow pipe does not silence the jobs' acknowledgements.
                        await asyncio.to_thread(_write, await pending.popleft())

    asyncio.run(answer_all())
    if failures:
        print(f"{failures} of {len(lines)} requests failed", file=sys.stderr)
    return int(failures > 0)


def _write(line: bytes) -> None:
    with tqdm.external_write_mode():
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()


def _request(line: str, asking: Callable[[str], Request]) -> Request:
    try:
        content: str | Request = msgspec.json.decode(line, type=str | Request)
    except (msgspec.DecodeError, RecursionError) as error:
        raise MidspanError(f"a line must be one JSON object or string: {error}", "invalid_request") from None
    if isinstance(content, str):
        return asking(content)
    if "self" in content:  # The one name that the client cannot pass on for the scheduler to refuse.
        raise MidspanError("Object contains unknown field `self`", "invalid_request")
    # A table's empty cells are exported as nulls, which must not take the place of the flags.
    return {name: value for name, value in content.items() if value is not None or name == "id"}
