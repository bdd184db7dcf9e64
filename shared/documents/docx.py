"""A DOCX's text, as Word shows it with all changes accepted.

We walk the XML ourselves, since python-docx, mammoth and docx2python each drop or misstate a contract's clause
numbers, and each loses or repeats some of its text boxes, headers or tracked changes.
"""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from midspan.shared.documents.document import Document, Unreadable
from midspan.shared.documents.docx_numbering import Numbering
from midspan.shared.documents.docx_package import Package, is_on, value_at

_TRACKED = "It has tracked changes, and is read as if all were accepted."
_PICTURES = "Its pictures are not read."
_HIDDEN = "Its hidden text is left out."
_MISSING = "The file is damaged, and some of its headers, footers, notes or comments are missing."
_FIELD_NUMBERS = "The clause numbers that AUTONUM or LISTNUM fields make are missing."
_EMBEDDED = "The files embedded in it are not read."
_NOTES_BY_TAG = {
    **dict.fromkeys(("ins", "del", "moveFrom", "moveTo"), _TRACKED),
    **dict.fromkeys(("blip", "imagedata"), _PICTURES),
    **dict.fromkeys(("chart", "relIds"), "Its charts and diagrams are not read."),
    **dict.fromkeys(("OLEObject", "objectEmbed", "altChunk", "subDoc"), _EMBEDDED),
    "oMath": "Its equations lose their layout, such as fractions and powers.",
}
_SKIPPED = "del", "moveFrom", "pPr", "rPr", "sdtPr", "rt"
"""Deleted text, settings, and the small letters that give a word's pronunciation."""
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_TICK_BOXES = {"F0FE": "☒", "F0FD": "☒", "F078": "☒", "F0A8": "☐", "F06F": "☐", "F071": "☐", "F0FC": "✓"}
"""As the font Wingdings draws them."""
_REFERENCES = {"footnoteReference": "footnote", "endnoteReference": "endnote", "commentReference": "comment"}


def read_docx(data: bytes) -> Document:
    reader = _Reader(Package(data))
    text = reader.whole_text()
    notes = list(dict.fromkeys(reader.notes))
    if not text:
        if _PICTURES in notes:
            raise Unreadable("it has pictures and no text, as a scan does; run OCR on it first")
        raise Unreadable(" ".join(["it has no text.", *notes]).removesuffix("."))
    return Document("", text, notes=notes)


class _Reader:
    def __init__(self, package: Package) -> None:
        self.notes: list[str] = []
        self._package = package
        self._main_part = package.main_part()
        self._relations = package.relations(self._main_part)
        self._numbering = Numbering(self._part("numbering"), self._part("styles"), self.notes)
        self._cited: dict[str, dict[str | None, int]] = {kind: {} for kind in _REFERENCES.values()}
        """For each kind of note, the number of each id, in the order that the text cites them."""

    def _part(self, kind: str) -> Element:
        targets = (relation.target for relation in self._relations.values() if relation.kind == kind)
        root = self._package.xml(next(targets, ""))
        return Element(kind) if root is None else root

    def whole_text(self) -> str:
        root = self._package.xml(self._main_part)
        if root is None or root.tag != "document":
            raise Unreadable("it is a damaged DOCX, or another program's file")
        body = self._text(root)
        self._note_unread(root)
        sections = [*self._margins(root, "header"), body, *self._margins(root, "footer")]
        for kind in self._cited:
            sections += self._cited_notes(kind)
        text = "\n\n".join(section.strip("\n") for section in dict.fromkeys(sections))
        return re.sub(r"\n{3,}", "\n\n", text).strip()

    def _note_unread(self, root: Element) -> None:
        for element in root.iter():
            if element.tag in _NOTES_BY_TAG:
                self.notes.append(_NOTES_BY_TAG[element.tag])
            instruction = element.text if element.tag == "instrText" else element.get("instr")
            if instruction and instruction.lstrip().startswith(("AUTONUM", "LISTNUM")):
                self.notes.append(_FIELD_NUMBERS)

    def _margins(self, root: Element, kind: str) -> Iterator[str]:
        """Its headers, or its footers. A picture there is a logo, and gets no note."""
        for id in dict.fromkeys(reference.get("id", "") for reference in root.iter(f"{kind}Reference")):
            part = self._package.xml(self._relations[id].target) if id in self._relations else None
            if part is None:
                self.notes.append(_MISSING)
            elif text := self._text(part).strip():
                yield f"[{kind.title()}] {text}"

    def _cited_notes(self, kind: str) -> Iterator[str]:
        by_id = {note.get("id"): note for note in self._part(f"{kind}s")}
        for id, number in list(self._cited[kind].items()):
            if id not in by_id:
                self.notes.append(_MISSING)
                continue
            note = by_id[id]
            self._note_unread(note)
            author = f"{note.get('author')}: " if note.get("author") else ""
            yield f"[{kind.title()} {number}] {author}{self._text(note).strip()}"

    def _inside(self, element: Element) -> str:
        return "".join(map(self._text, element))

    def _text(self, element: Element) -> str:
        match element.tag:
            case "t":
                return element.text or ""
            case "p":
                return self._paragraph(element)
            case "r":
                return self._run(element)
            case "tbl":
                return f"\n{self._inside(element)}\n"
            case "tr":
                return "" if element.find("trPr/del") is not None else f"|{self._inside(element)}\n"
            case "tc":
                return self._cell(element)
            case "txbxContent":
                text = self._inside(element).strip()
                return f"\n[Text box] {text}\n" if text else ""
            case "textpath":
                return f" {element.get('string', '')} "  # This is WordArt, or a watermark such as DRAFT.
            case "AlternateContent":
                # Each alternative holds the same content, for another version of Word.
                return next(filter(None, map(self._inside, element)), "")
            case "ffData":
                return _form_field(element)
            case "sym":
                return _symbol(element)
            case tag if tag in _REFERENCES:
                kind = _REFERENCES[tag]
                number = self._cited[kind].setdefault(element.get("id"), len(self._cited[kind]) + 1)
                return f"[{kind.title()} {number}]"
            case tag if tag in _CHARACTERS:
                return _CHARACTERS[tag]
            case tag if tag in _SKIPPED:
                return ""
        return self._inside(element)

    def _paragraph(self, paragraph: Element) -> str:
        if any(paragraph.find(f"pPr/rPr/{change}") is not None for change in ("del", "moveFrom")):
            return self._inside(paragraph)  # Its end is deleted, so what is left of it runs on into the next.
        label = self._numbering.next_label(paragraph)
        text = self._inside(paragraph)
        return f"{label} {text}\n" if label else f"{text}\n"

    def _run(self, run: Element) -> str:
        if is_on(run, "rPr/vanish"):
            if run.findtext("t", "").strip():
                self.notes.append(_HIDDEN)
            return ""
        text = self._inside(run)
        if text.strip() and (is_on(run, "rPr/strike") or is_on(run, "rPr/dstrike")):
            return f"~~{text}~~"
        if text[:1].isdigit() and value_at(run, "rPr/vertAlign") == "superscript":
            return f"^{text}"  # Or else ten squared would read as 102.
        return text

    def _cell(self, cell: Element) -> str:
        """A cell that spans columns is followed by empty ones, so that the next stays under its heading."""
        lines = [line.strip() for line in self._inside(cell).splitlines()]
        text = "<br>".join(filter(None, lines)).replace("|", "\\|")
        span = min(int(value_at(cell, "tcPr/gridSpan") or 1), 63)  # Word has no more columns than that.
        return f" {text} " + "|" * max(span, 1)


def _form_field(field: Element) -> str:
    """A tick box or a drop-down list. What is typed in a text field is in the paragraph's own text."""
    if field.find("checkBox") is not None:
        state = "checkBox/checked" if field.find("checkBox/checked") is not None else "checkBox/default"
        return "☒" if is_on(field, state) else "☐"
    entries = [entry.get("val", "") for entry in field.findall("ddList/listEntry")]
    chosen = int(value_at(field, "ddList/result") or value_at(field, "ddList/default") or 0)
    return entries[chosen] if 0 <= chosen < len(entries) else ""


def _symbol(symbol: Element) -> str:
    """A character that only its font gives a meaning to. One that we do not know leaves a mark."""
    if symbol.get("font") == "Wingdings":
        return _TICK_BOXES.get(symbol.get("char", "").upper(), "\ufffd")
    return "\ufffd"
