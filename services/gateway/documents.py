"""`/v1/documents`, which gives a file's text, and the inline files that it shares with the other routes."""

from msgspec import Struct

from midspan.services.gateway.content import decode_base64, inline_data
from midspan.services.gateway.dialect import Json
from midspan.services.gateway.relay import Relay
from midspan.shared.documents.reading import read_document
from midspan.shared.protocol.errors import invalid
from midspan.shared.protocol.jobs import decode_body

NO_URLS = "this server fetches no URLs; send the file inline, in base64"


class DocumentBody(Struct, forbid_unknown_fields=True):
    filename: str
    file_data: str


def decode_file(file_data: str, path: str) -> bytes:
    """Takes base64, alone or in a data URL."""
    data = inline_data(file_data)
    if data is None and ":" in file_data:
        raise invalid(NO_URLS, path)
    return decode_base64(file_data if data is None else data, path, "file")


async def documents(relay: Relay, body: bytes) -> Json:
    request = decode_body(body, DocumentBody)
    document = await read_document(request.filename, decode_file(request.file_data, "file_data"))
    return {
        "filename": document.name,
        "text": document.text,
        "prompt": document.prompt,
        "pages": document.pages,
        "notes": document.notes,
    }
