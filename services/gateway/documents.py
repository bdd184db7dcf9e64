"""`/v1/documents`, which gives a file's text, and what a message would hold of it."""

from msgspec import Struct

from midspan.services.gateway.content import decode_file
from midspan.services.gateway.dialect import Json
from midspan.services.gateway.relay import Relay
from midspan.shared.documents.reading import read_document
from midspan.shared.protocol.jobs import decode_body


class DocumentBody(Struct, forbid_unknown_fields=True):
    filename: str
    file_data: str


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
