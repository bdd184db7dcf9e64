"""A PDF's text, by PDFium, with a note on each page that holds more than its text shows."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

import pypdfium2 as pdfium
from pypdfium2 import raw

from midspan.shared.documents.document import Document, Unreadable, check_length
from midspan.shared.documents.pdf_annotations import annotations_of

LARGE_PICTURE = 0.25
"""The share of a page above which pictures are more than a logo or a signature."""
STAMP_CHARACTERS = 200
"""A scan may carry this much text that was added to it, such as a page number or an envelope's id."""
SAMPLED_CHARACTERS = 50
MAX_LISTED_RANGES = 100

_SCANNED = "No text could be read on {pages}, which may be scanned."
_STAMPED = "Little text could be read on {pages}, which may be scanned."
_ILLUSTRATED = "The pictures on {pages} are not read."
_GARBLED = "The text of {pages} may be garbled, since its fonts do not say which letters they draw."
_DAMAGED = "The file is damaged, and {pages} could not be read."
_LOCKS = {
    raw.FPDF_ERR_PASSWORD: "it is protected by a password; save a copy without one",
    raw.FPDF_ERR_SECURITY: "it is encrypted in a way that cannot be read here; save a copy that is not",
}
_LINE_END_HYPHEN = re.compile("[\x02\ufffe](?=(.?))")
_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")


def read_pdf(data: bytes) -> Document:
    pdf = _open(data)
    texts = []
    length = 0
    pages_by_note = defaultdict(list)
    for number in range(1, len(pdf) + 1):
        text, note = _read_page(pdf, number)
        texts.append(text)
        length += len(text)
        check_length(length)
        if note:
            pages_by_note[note].append(number)
    notes = [note.format(pages=_page_list(pages)) for note, pages in pages_by_note.items()]
    notes += _notes_on_file(pdf)
    if not length:
        if _SCANNED in pages_by_note:
            raise Unreadable("it has no text, and looks like a scan; run OCR on it first")
        raise Unreadable(" ".join(["it has no text.", *notes]).removesuffix("."))
    if len(texts) > 1:
        texts = [f"[Page {number}]\n{text}".rstrip() for number, text in enumerate(texts, 1)]
    return Document("", "\n\n".join(texts), len(pdf), notes)


def _open(data: bytes) -> pdfium.PdfDocument:
    try:
        pdf = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        raise Unreadable(_LOCKS.get(error.err_code, "it is a damaged PDF")) from None
    pdf.init_forms()
    return pdf


def _notes_on_file(pdf: pdfium.PdfDocument) -> Iterator[str]:
    if not raw.FPDF_DocumentHasValidCrossReferenceTable(pdf):
        yield "The file is damaged and was repaired, so parts may be missing."
    if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
        yield "It is an XFA form, whose content is not read. Print it to a new PDF."
    if pdf.count_attachments():
        yield "The files attached to it are not read."


def _read_page(pdf: pdfium.PdfDocument, number: int) -> tuple[str, str | None]:
    """Its text, and the note that it needs."""
    try:
        page = pdf[number - 1]
        characters = page.get_textpage()
    except pdfium.PdfiumError:
        return "", _DAMAGED
    printed = _tidy(characters.get_text_range(errors="replace"))
    note = _note_on_pictures(page, printed)
    if printed and note != _STAMPED and _is_garbled(characters):
        note = _GARBLED
    text = "\n".join([printed, *map(_tidy, annotations_of(pdf, page))]).strip()
    page.close()
    return text, note


def _tidy(text: str) -> str:
    """PDFium joins a word that is split across lines, and marks the place. Before a capital, the hyphen was meant."""
    text = _LINE_END_HYPHEN.sub(lambda found: "" if found[1].islower() else "-", text)
    text = re.sub("\r\n?", "\n", text)
    return _CONTROLS.sub("\ufffd", text).strip()


def _note_on_pictures(page: pdfium.PdfPage, text: str) -> str | None:
    if not text:
        # Drawings count too, since some printers turn letters into outlines.
        drawn = page.get_objects([raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH])
        return _SCANNED if next(drawn, None) else None
    width, height = page.get_size()
    if sum(map(_area, page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))) < LARGE_PICTURE * width * height:
        return None
    # OCR lays invisible text over the picture that it has read.
    modes = map(raw.FPDFTextObj_GetTextRenderMode, page.get_objects([raw.FPDF_PAGEOBJ_TEXT]))
    if raw.FPDF_TEXTRENDERMODE_INVISIBLE in modes:
        return None
    return _STAMPED if len(text) < STAMP_CHARACTERS else _ILLUSTRATED


def _area(picture: pdfium.PdfObject) -> float:
    """A picture is a unit square, which its own matrix scales, and then that of each group that it is in."""
    area = 1.0
    while picture:
        matrix = picture.get_matrix()
        area *= abs(matrix.a * matrix.d - matrix.b * matrix.c)
        picture = picture.container
    return area


def _is_garbled(characters: pdfium.PdfTextPage) -> bool:
    count = characters.count_chars()
    sample = range(0, count, max(1, count // SAMPLED_CHARACTERS))
    unmapped = sum(raw.FPDFText_HasUnicodeMapError(characters, index) == 1 for index in sample)
    return unmapped > len(sample) / 10


def _page_list(pages: list[int]) -> str:
    """As in `page 2`, or `pages 2-4, 7`."""
    ranges = []
    for _, pairs in groupby(enumerate(pages), lambda pair: pair[1] - pair[0]):
        run = [page for _, page in pairs]
        ranges.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    listed = ", ".join(ranges[:MAX_LISTED_RANGES])
    if len(ranges) > MAX_LISTED_RANGES:
        listed += f" and later ones, {len(pages)} in all"
    return f"pages {listed}" if len(pages) > 1 else f"page {listed}"
