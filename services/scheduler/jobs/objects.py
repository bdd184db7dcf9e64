"""What the gateway keeps in the job store for `/v1/files` and `/v1/batches`. The scheduler never looks inside."""

import asyncio

from midspan.services.scheduler.jobs.call import Call
from midspan.services.scheduler.store.job_store import JobStore
from midspan.services.scheduler.store.records import Record, now, object_key
from midspan.shared.protocol import stored
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import DeleteReply

MAX_OBJECTS = 20_000
MAX_BYTES = 4 << 30
"""Both are for each named key, and for all other callers together."""
MICROSECONDS = 1_000_000


class Objects:
    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._writing = asyncio.Lock()

    async def put(self, request: stored.PutObject, call: Call) -> stored.StoredObject:
        expires = now() + self._store.retention + request.extra_seconds * MICROSECONDS
        if request.not_after:
            expires = min(expires, request.not_after * MICROSECONDS)
        record = Record.of_object(request.name, call.owner, expires)
        async with self._writing:
            current = await self._store.get(record.key)
            if (current.serial if current else 0) != request.replaces:
                raise MidspanError(f"{request.name} has changed meanwhile", "duplicate_id")
            if not current:
                self._check_room(call.owner, len(request.data))
            await self._store.put(record, request.data)
        return _described(record)

    def _check_room(self, owner: str, size: int) -> None:
        held = self._store.index.objects(owner)
        if len(held) >= MAX_OBJECTS or size + sum(record.size for record in held) > MAX_BYTES:
            limits = f"{MAX_BYTES >> 30} GiB or {MAX_OBJECTS:,} pieces"
            raise MidspanError(f"this key's files and batches would take over {limits}; delete some", "overloaded")

    async def get(self, request: stored.ObjectRequest, call: Call) -> stored.StoredObject:
        # A record that is replaced while it is read may be erased under the reader.
        async with self._writing:
            record = await self._store.get(object_key(request.name, call.owner))
            if record is None:
                raise MidspanError(f"there is no {request.name}", "not_found")
            return _described(record, await self._store.read(record))

    async def list(self, request: stored.ListObjects, call: Call) -> stored.ObjectNames:
        await self._store.open()
        names = [record.fingerprint for record in self._store.index.objects(call.owner)]
        names = sorted((name for name in names if name.startswith(request.prefix)), reverse=request.descending)
        if after := request.after:
            names = [name for name in names if (name < after if request.descending else name > after)]
        return stored.ObjectNames(names[: request.limit])

    async def delete(self, request: stored.ObjectRequest, call: Call) -> DeleteReply:
        key = object_key(request.name, call.owner)
        async with self._writing:
            if record := await self._store.get(key):
                await self._store.put(Record("deleted", key, expires=1), b"")
        return DeleteReply(request.name, deleted=record is not None)


def _described(record: Record, data: bytes = b"") -> stored.StoredObject:
    return stored.StoredObject(record.serial, record.expires // MICROSECONDS, data)
