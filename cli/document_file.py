"""Reads a PDF, a DOCX or a text file that a command is given."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

from midspan.shared.documents.reading import MAX_DOCUMENT_BYTES, Document, read_document
from midspan.shared.host.text import printable
from midspan.shared.protocol.errors import invalid

log = logging.getLogger(__name__)


async def read_document_file(path: Path) -> Document:
    """The model is told the file's name, and not its folder."""
    try:
        data = await asyncio.to_thread(_read, path)
    except OSError as error:
        raise invalid(f"cannot read {printable(str(path))}: {error.strerror}") from None
    return await read_document(path.name, data)


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_DOCUMENT_BYTES + 1)


def read_attachment(path: Path) -> Document:
    """Warns of what the file holds and its text does not."""
    document = asyncio.run(read_document_file(path))
    for note in document.notes:
        log.warning("%s: %s", printable(str(path)), note)
    return document


def with_documents(documents: Sequence[Document], message: str) -> str:
    return "\n\n".join([*(document.prompt for document in documents), message])
