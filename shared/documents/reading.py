"""Tells a file's format from its bytes, and has it read."""

from midspan.shared.documents.document import MAX_DOCUMENT_BYTES, Document, Unreadable, check_length, one_line
from midspan.shared.documents.parsers import parse
from midspan.shared.host.text import decode_text, with_unix_newlines
from midspan.shared.protocol.errors import invalid

__all__ = ["MAX_DOCUMENT_BYTES", "Document", "read_document"]

_PDF = b"%PDF-"
_ZIP = b"PK\x03\x04", b"PK\x05\x06"
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_PICTURES = b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*"
_STREAMS = {
    "EncryptedPackage": "it is protected by a password; save a copy without one",
    "__substg1.0_": "it is an Outlook message; save it as PDF or text",
    "WordDocument": "it is in Word's old .doc format; save it as DOCX or PDF",
    "PowerPoint Document": "it is a PowerPoint presentation; save it as PDF",
    "Workbook": "it is an Excel workbook; save it as CSV",
}
"""Office's older container names the streams that it holds, and those tell what it is."""


async def read_document(name: str, data: bytes) -> Document:
    """Raises `invalid_request` with the name and the cause. Cancelling it kills the process that parses the file."""
    try:
        document = await _read(name, data)
        check_length(len(document.text))
    except Unreadable as error:
        raise invalid(f"cannot read {one_line(name)[:300]}: {error}") from None
    return document


async def _read(name: str, data: bytes) -> Document:
    if len(data) > MAX_DOCUMENT_BYTES:
        raise Unreadable(f"it is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
    if not data:
        raise Unreadable("it is empty")
    suffix = name.lower().rpartition(".")[2]
    if data.startswith(_ZIP):
        return await parse("docx", name, data)
    # Some programs write a few bytes before a PDF's header, but a text may also just mention one.
    if data.startswith(_PDF) or (suffix == "pdf" and _PDF in data[:1024]):
        return await parse("pdf", name, data)
    _refuse_other_formats(data)
    if suffix in ("pdf", "docx"):
        raise Unreadable(f"it is damaged, or is not the {suffix.upper()} that its name says")
    return Document(name, _plain_text(data))


def _refuse_other_formats(data: bytes) -> None:
    if data.startswith(_COMPOUND_FILE):
        causes = (cause for stream, cause in _STREAMS.items() if stream.encode("utf-16-le") in data)
        raise Unreadable(next(causes, "it is in one of Office's old formats; save it as DOCX or PDF"))
    if data.startswith(b"{\\rtf"):
        raise Unreadable("it is RTF; save it as DOCX or PDF")
    if data.startswith(_PICTURES):
        raise Unreadable("it is a picture; run OCR on it first")


def _plain_text(data: bytes) -> str:
    try:
        text = decode_text(data)
    except ValueError as error:
        raise Unreadable(f"it is not a PDF or a DOCX, and {error}") from None
    if not text.strip():
        raise Unreadable("it has no text")
    return with_unix_newlines(text)
