"""One caller's files: those that it uploaded, and its batches' output."""

import time

import msgspec

from midspan.services.gateway.dialect import Json
from midspan.services.gateway.storage.object_store import Blob, Keeping, ObjectStore, is_name, new_name
from midspan.shared.protocol.errors import MidspanError, invalid

PREFIX = "file-"
OUTPUT = "batch_output"


class File(msgspec.Struct):
    id: str
    filename: str
    purpose: str
    created_at: int
    blob: Blob

    def described(self) -> Json:
        return {
            "id": self.id,
            "object": "file",
            "filename": self.filename,
            "purpose": self.purpose,
            "bytes": self.blob.size,
            "created_at": self.created_at,
            "expires_at": self.blob.expires_at,
            "status": "processed",
        }


class Files:
    def __init__(self, objects: ObjectStore) -> None:
        self._objects = objects

    async def add(self, filename: str, purpose: str, blob: Blob) -> File:
        """The file appears only now that its content is whole."""
        file = File(new_name(PREFIX), filename, purpose, int(time.time()), blob)
        try:
            await self._objects.save(file.id, file, Keeping(not_after=blob.expires_at))
        except MidspanError:
            await self._objects.erase(blob)
            raise
        return file

    async def get(self, id: str) -> File:
        try:
            if is_name(id, PREFIX):
                file, _ = await self._objects.load(id, File)
                return file
        except MidspanError as error:
            if error.code != "not_found":
                raise
        raise MidspanError(f"there is no file {id[:100]!r}, or it has expired or been deleted", "not_found")

    async def content(self, file: File) -> bytes:
        """Of an upload, which fitted in a request and so fits in memory."""
        if file.purpose == OUTPUT:
            raise invalid(f"{file.id} is a batch's output, which can only be downloaded")
        return await self._objects.read_whole(file.blob)

    async def delete(self, id: str) -> None:
        """The content goes first, so a deletion that fails halfway can be repeated."""
        file = await self.get(id)
        await self._objects.erase(file.blob)
        await self._objects.delete(id)
