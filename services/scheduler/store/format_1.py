"""Reads a job store of format 1, whose two streams count as segments until their records have been moved.

Each job or result is one message, `{"version": 1, "id": ..., "body": ...}`, on a subject that ends in the id's SHA-256.
"""

from collections.abc import Mapping

import msgspec
from nats.js import api

from midspan.services.scheduler.store.records import Piece, Record, Segment
from midspan.services.scheduler.store.streams import Streams
from midspan.shared.protocol.jobs import Request

JOBS = "MIDSPAN_JOBS"
RESULTS = "MIDSPAN_RESULTS"
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)


class _Message(msgspec.Struct):
    version: int
    id: str
    body: dict[str, msgspec.Raw]


def _body(data: bytes) -> bytes | None:
    try:
        message = msgspec.json.decode(data, type=_Message)
    except _UNREADABLE:
        return None
    if message.version != 1:
        return None
    # A request whose id was chosen for it does not have that in its body.
    return msgspec.json.encode({**message.body, "id": message.id})


def content(data: bytes) -> bytes:
    """A message that is damaged, or of another version, is kept as it is."""
    return _body(data) or data


def _job(key: str, body: bytes, retention: int) -> Record:
    try:
        return Record.of_job(key, msgspec.json.decode(body, type=Request), retention)
    except _UNREADABLE:
        return Record("job", key, retention=retention)


async def scan(
    streams: Streams, infos: Mapping[str, api.StreamInfo], segments: Mapping[str, Segment], retention: int
) -> list[tuple[Record, Piece]]:
    """The retention that was promised is the age limit of the results' stream. `retention` is for a store with none."""
    max_age = round(1e6 * (infos[RESULTS].config.max_age or 0)) if RESULTS in infos else 0
    found = []
    finished: dict[str, int] = {}
    for name in (RESULTS, JOBS):
        if name not in infos:
            continue
        position = 0
        while message := await streams.read_after(name, position):
            assert message.seq and message.subject and message.time
            position = message.seq
            key = message.subject.rpartition(".")[2][:32]
            stored_at = round(1e6 * message.time.timestamp())
            body = _body(message.data or b"")
            if name == RESULTS:
                expires = stored_at + max_age if max_age else 0
                record = Record("result" if body else "damaged", key, expires=expires)
                record.serial = stored_at
                finished[key] = stored_at
            else:
                record = _job(key, body, max_age or retention) if body else Record("damaged", key)
                # In format 1 a result stands, even if its job was written again after it.
                record.serial = min(stored_at, finished[key] - 1) if key in finished else stored_at
            record.size = len(body or message.data or b"")
            found.append((record, Piece(0, record.size, segments[name], message.subject)))
    return found
