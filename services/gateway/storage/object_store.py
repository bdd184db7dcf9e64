"""One caller's objects in the job store. The gateway keeps nothing itself, so any gateway can serve them."""

import re
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, NamedTuple, TypeVar

import msgspec

from midspan.shared.clients.transport import Transport, answer_in
from midspan.shared.protocol import stored
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.stored import StoredObject

Content = TypeVar("Content", bound=msgspec.Struct)

VERSION = 1
"""Of the JSON that describes a file or a batch."""
PIECE_BYTES = 384 << 10
"""In base64 it is half of a broker's default payload."""


class Keeping(NamedTuple):
    """By default, an object is kept for as long as a job's result."""

    extra_seconds: int = 0
    not_after: int | None = None


class Blob(msgspec.Struct):
    """Bytes of any length, in objects that are numbered from 0."""

    name: str
    pieces: int = 0
    size: int = 0
    expires_at: int | None = None


class _Versioned(msgspec.Struct):
    version: int


def new_name(prefix: str) -> str:
    """Names sort by age, and cannot be guessed."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(12)}"


def is_name(name: str, prefix: str) -> bool:
    return bool(re.fullmatch(f"{prefix}[0-9a-f]{{38}}", name))


class ObjectStore:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def _ask(self, subject: str, **body: Any) -> dict[str, Any]:
        return answer_in(await self._transport.ask(subject, body))

    async def _put(self, name: str, data: bytes, keeping: Keeping, replaces: int = 0) -> StoredObject:
        answer = await self._ask(stored.PUT_OBJECT, name=name, data=data, replaces=replaces, **keeping._asdict())
        return msgspec.convert(answer, StoredObject)

    async def _get(self, name: str) -> StoredObject:
        return msgspec.convert(await self._ask(stored.GET_OBJECT, name=name), StoredObject)

    async def save(self, name: str, content: msgspec.Struct, keeping: Keeping, replaces: int = 0) -> StoredObject:
        """Raises `duplicate_id` unless the object has the revision that it `replaces`."""
        data = msgspec.json.encode({"version": VERSION} | msgspec.to_builtins(content))
        return await self._put(name, data, keeping, replaces)

    async def load(self, name: str, kind: type[Content]) -> tuple[Content, StoredObject]:
        found = await self._get(name)
        if msgspec.json.decode(found.data, type=_Versioned).version != VERSION:
            raise MidspanError(f"{name} was stored by a later release", "unavailable")
        return msgspec.json.decode(found.data, type=kind), found

    async def names(self, prefix: str, limit: int, after: str | None, descending: bool) -> list[str]:
        answer = await self._ask(stored.LIST_OBJECTS, prefix=prefix, limit=limit, after=after, descending=descending)
        return list(answer["names"])

    async def delete(self, name: str) -> None:
        await self._ask(stored.DELETE_OBJECT, name=name)

    async def write(self, content: bytes | AsyncIterable[bytes], keeping: Keeping) -> Blob:
        """All its pieces expire together. If it fails, it takes back what it can."""
        blob = Blob(new_name("blob-"))
        try:
            async for piece in _in_pieces(content):
                blob.pieces += 1
                written = await self._put(f"{blob.name}-{blob.pieces - 1}", piece, keeping)
                keeping = keeping._replace(not_after=written.expires_at)
                blob.expires_at = written.expires_at
                blob.size += len(piece)
        except MidspanError:
            await self.erase(blob)
            raise
        return blob

    async def read(self, blob: Blob) -> AsyncIterator[bytes]:
        for number in range(blob.pieces):
            yield (await self._get(f"{blob.name}-{number}")).data

    async def read_whole(self, blob: Blob) -> bytes:
        return b"".join([piece async for piece in self.read(blob)])

    async def erase(self, blob: Blob) -> None:
        for number in range(blob.pieces):
            await self.delete(f"{blob.name}-{number}")


async def _in_pieces(content: bytes | AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    if isinstance(content, bytes):
        for start in range(0, len(content), PIECE_BYTES):
            yield content[start : start + PIECE_BYTES]
        return
    waiting = bytearray()
    async for more in content:
        waiting += more
        while len(waiting) >= PIECE_BYTES:
            yield bytes(waiting[:PIECE_BYTES])
            del waiting[:PIECE_BYTES]
    if waiting:
        yield bytes(waiting)
