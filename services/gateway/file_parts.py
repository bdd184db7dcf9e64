"""Puts the text of each file in a request's body in the file's place, before a dialect reads that body.

So all that follows, pseudonyms included, treats a file as it does any text. Nothing is cached here: an agent's next
turn has its files read again, and since they give the same text, the prefix cache spares the model.
"""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeAlias

import msgspec

from midspan.services.gateway.anthropic.request import CountRequest
from midspan.services.gateway.content import NO_FILE_URLS, decode_file
from midspan.services.gateway.dialect import Json
from midspan.services.gateway.lenient import Lenient, read_object
from midspan.services.gateway.openai.responses_request import ResponsesRequest
from midspan.shared.documents.document import MAX_TEXT_CHARACTERS, one_line
from midspan.shared.documents.reading import Document, read_document
from midspan.shared.protocol.errors import MidspanError, invalid
from midspan.shared.protocol.jobs import decode_body

LoadFile: TypeAlias = Callable[[str], Awaitable[tuple[str, bytes]]]
"""Gives the name and the bytes of a `file_id`."""

MAX_FILES = 100
UNNAMED = "document"


class File(Lenient):
    # The format is read from the data, and only the text is, so there is no detail to choose.
    ignored = "type", "format", "detail", "cache_control", "prompt_cache_breakpoint", "id", "index"

    filename: str | None = None
    file_data: str | None = None
    file_id: str | None = None
    file_url: str | None = None


class ChatFilePart(Lenient):
    ignored = "type", "cache_control", "prompt_cache_breakpoint", "id", "index"

    file: File


class FileSource(Lenient):
    ignored = "type", "media_type"

    data: str | None = None
    file_id: str | None = None
    url: str | None = None


class FileParts:
    """Those of one request. They are read in turn, so a request never has more than one parser."""

    def __init__(self, request_type: type, load_file: LoadFile) -> None:
        self._load_file = load_file
        self._documents: list[Document] = []
        self._list_name = "messages"
        self._part_type = "file"
        self._replace: Callable[[Json, str], Awaitable[None]] = self._replace_chat_part
        if issubclass(request_type, ResponsesRequest):
            self._list_name = "input"
            self._part_type = "input_file"
            self._replace = self._replace_responses_part
        elif issubclass(request_type, CountRequest):
            self._part_type = "document"
            self._replace = self._replace_source

    @property
    def notes(self) -> list[str]:
        """A file goes by its number in the request, since these may end up in a proxy's log."""
        return [f"File {number}: {note}" for number, one in enumerate(self._documents, 1) for note in one.notes]

    async def as_text(self, body: bytes) -> bytes:
        """What is wrong with a body outside its files is left for the dialect to name."""
        try:
            request = decode_body(body, Json)
        except MidspanError:
            return body
        parts = [(part, path) for part, path in _parts(request, self._list_name) if self._has_file(part)]
        if not parts:
            return body
        if len(parts) > MAX_FILES:
            raise invalid(f"a request may have {MAX_FILES} files, and this has {len(parts)}", self._list_name)
        for part, path in parts:
            await self._replace(part, path)
        try:
            return msgspec.json.encode(request)
        except RecursionError:
            raise invalid("the request is nested too deeply") from None

    def _has_file(self, part: Json) -> bool:
        if part.get("type") != self._part_type:
            return False
        if self._part_type != "document":
            return True
        source = part.get("source")
        return isinstance(source, dict) and source.get("type") in ("base64", "file", "url")

    async def _replace_chat_part(self, part: Json, path: str) -> None:
        document = await self._read(read_object(part, ChatFilePart, path).file, path)
        part.clear()
        part.update(type="text", text=document.prompt)

    async def _replace_responses_part(self, part: Json, path: str) -> None:
        document = await self._read(read_object(part, File, path), path)
        part.clear()
        part.update(type="input_text", text=document.prompt)

    async def _replace_source(self, part: Json, path: str) -> None:
        """Anthropic's block stays a document, and so keeps its context."""
        source = read_object(part["source"], FileSource, f"{path}.source")
        title = part.get("title")
        if not isinstance(title, str | None):
            raise invalid("a title is a string", f"{path}.title")
        document = await self._read(File(title, source.data, source.file_id, source.url), path)
        part["title"] = one_line(document.name)
        part["source"] = {"type": "text", "data": document.noted_text}

    async def _read(self, file: File, path: str) -> Document:
        name, data = await self._contents(file, path)
        try:
            document = await read_document(file.filename or name, data)
        except MidspanError as error:
            if error.code == "invalid_request":
                raise invalid(error.message, path) from None
            raise
        self._documents.append(document)
        if sum(len(one.text) for one in self._documents) > MAX_TEXT_CHARACTERS:
            raise MidspanError(f"the files hold over {MAX_TEXT_CHARACTERS:,} characters in all", "prompt_too_long")
        return document

    async def _contents(self, file: File, path: str) -> tuple[str, bytes]:
        if file.file_url or "://" in (file.file_id or ""):
            raise invalid(NO_FILE_URLS, path)
        if file.file_id and not file.file_data:
            return await self._load_file(file.file_id)
        if file.file_id or file.file_data is None:
            raise invalid("a file has either its data or a file_id", path)
        return UNNAMED, decode_file(file.file_data, path)


class _Blanked(FileParts):
    async def _read(self, file: File, path: str) -> Document:
        return Document(UNNAMED, "")


async def without_files(request_type: type, body: bytes) -> bytes:
    """For a request that has been answered already, and is read again only to shape the answer."""

    async def load_nothing(_: str) -> tuple[str, bytes]:
        return UNNAMED, b""

    return await _Blanked(request_type, load_nothing).as_text(body)


def _parts(request: Json, list_name: str) -> Iterator[tuple[Json, str]]:
    """Each part of each message or tool's result, with its path."""
    for message, message_path in _objects(request.get(list_name), list_name):
        for field in "content", "output":
            for part, path in _objects(message.get(field), f"{message_path}.{field}"):
                yield part, path
                if part.get("type") == "tool_result":
                    yield from _objects(part.get("content"), f"{path}.content")


def _objects(items: Any, path: str) -> Iterator[tuple[Json, str]]:
    if isinstance(items, list):
        for index, item in enumerate(items):
            if isinstance(item, dict):
                yield item, f"{path}[{index}]"
