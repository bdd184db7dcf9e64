"""Submitted jobs and their results, on JetStream.

Each is one message, on a subject made from the job's id: `{"version": 1, "id": ..., "body": ...}`, in JSON. A write
succeeds only where the subject is empty, so an id has one job and one result, whoever tries again.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import msgspec
import nats
from nats.aio.client import Client as Connection
from nats.js import api
from nats.js.errors import APIError, NoStreamResponseError, NotFoundError, ServiceUnavailableError

from midspan.shared.errors import MidspanError

VERSION = 1
JOBS, RESULTS = "MIDSPAN_JOBS", "MIDSPAN_RESULTS"
MOST_PENDING = 100_000
HEADER_ROOM = 512
"""For the write's headers, and for what surrounds the body when it is handed out."""
_WRONG_SEQUENCE, _STREAM_FULL = 10071, 10077


class Record(msgspec.Struct):
    version: int
    id: str
    body: msgspec.Raw

    def checked(self) -> bytes:
        if self.version != VERSION:
            raise MidspanError(
                f"it was stored in version {self.version}, and this release reads {VERSION}", "unavailable"
            )
        return bytes(self.body)


def _subject(stream: str, key: str) -> str:
    return f"midspan.store.{'job' if stream == JOBS else 'result'}.{key}"


def _key(id: str) -> str:
    """An id is the user's text, so it stays out of subjects."""
    return hashlib.sha256(id.encode()).hexdigest()


@contextlib.contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except APIError as error:
        if error.err_code == _STREAM_FULL and "maximum messages" in str(error.description):
            raise MidspanError(f"{MOST_PENDING} submitted jobs are waiting already", "overloaded") from None
        reason = error.description or "it is not enabled on this broker"
        raise MidspanError(f"submitted jobs need JetStream: {reason}", "unavailable") from None
    except (nats.errors.Error, TimeoutError) as error:
        absent = isinstance(error, NoStreamResponseError | ServiceUnavailableError)
        raise MidspanError(
            f"JetStream {'has no store for jobs' if absent else 'does not answer'}", "unavailable"
        ) from None


class JobStore:
    """Every method raises MidspanError if the broker cannot do it."""

    def __init__(self, connection: Connection, retention_seconds: float) -> None:
        self._connection = connection
        self._streams = connection.jetstream(timeout=4)
        self._retention = retention_seconds

    @property
    def most_bytes(self) -> int:
        return self._connection.max_payload - HEADER_ROOM

    async def open(self, create: bool) -> bool:
        """Whether the streams exist. A broker that is never given a job is left as it was."""
        limits: dict[str, dict[str, Any]] = {
            RESULTS: {"max_age": self._retention, "duplicate_window": min(self._retention, 1.0)},
            JOBS: {"max_msgs": MOST_PENDING, "discard": api.DiscardPolicy.NEW},
        }
        with _reaching():
            for name, own in limits.items():
                try:
                    # The rest is left as its operator may have set it, such as the number of replicas.
                    await self._streams.update_stream((await self._streams.stream_info(name)).config, **own)
                    create = True
                except NotFoundError:
                    if not create:
                        return False
                    await self._streams.add_stream(name=name, subjects=[_subject(name, "*")], **own)
        return True

    async def put(self, stream: str, id: str, body: bytes) -> None:
        """Does nothing if the id has one already."""
        payload = msgspec.json.encode(Record(VERSION, id, msgspec.Raw(body)))
        if len(payload) > self.most_bytes:
            what, code = ("job", "prompt_too_long") if stream == JOBS else ("result", "reply_too_large")
            raise MidspanError(f"the {what} takes {len(payload)} bytes and the broker stores {self.most_bytes}", code)
        with _reaching():
            try:
                headers = {api.Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: "0"}
                await self._streams.publish(_subject(stream, _key(id)), payload, headers=headers)
            except APIError as error:
                if error.err_code != _WRONG_SEQUENCE:
                    raise

    async def get(self, stream: str, id: str) -> Record | None:
        with _reaching(), contextlib.suppress(NotFoundError):
            if record := _read(await self._streams.get_last_msg(stream, _subject(stream, _key(id)))):
                return record
            raise MidspanError("what is stored for this id is damaged", "unavailable")
        return None

    async def job_after(self, position: int) -> tuple[int, Record | None] | None:
        """The next job's position in the order of submission, and the job unless it is damaged."""
        with _reaching(), contextlib.suppress(NotFoundError):
            message = await self._streams.get_msg(JOBS, position + 1, _subject(JOBS, "*"), next=True)
            return message.seq or 0, _read(message)
        return None

    async def drop(self, stream: str, id: str) -> None:
        with _reaching():
            await self._streams.purge_stream(stream, subject=_subject(stream, _key(id)))


def _read(message: api.RawStreamMsg) -> Record | None:
    try:
        return msgspec.json.decode(message.data or b"", type=Record)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
