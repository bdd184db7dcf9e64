"""The ZIP archive that a DOCX is, and the XML parts in it."""

import io
import posixpath
import zipfile
from typing import NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from midspan.shared.documents.document import MAX_UNPACKED_BYTES, Unreadable

_OTHER_FORMATS = {
    "xl/": "it is an Excel workbook; save it as CSV",
    "ppt/": "it is a PowerPoint presentation; save it as PDF",
    "content.xml": "it is an OpenDocument file; save it as DOCX or PDF",
}
_ENCRYPTED_FLAG = 1


class Relation(NamedTuple):
    kind: str
    target: str


class Package:
    def __init__(self, data: bytes) -> None:
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._entries = {entry.filename.lower().replace("\\", "/"): entry for entry in self._archive.infolist()}
        self._unpacked = 0

    def main_part(self) -> str:
        """Refuses an archive that is not Word's, by what it is."""
        if any(entry.flag_bits & _ENCRYPTED_FLAG for entry in self._entries.values()):
            raise Unreadable("it is a ZIP archive that is protected by a password")
        for prefix, cause in _OTHER_FORMATS.items():
            if any(name.startswith(prefix) for name in self._entries):
                raise Unreadable(cause)
        for relation in self.relations("").values():
            if relation.kind == "officeDocument":
                return relation.target
        raise Unreadable("it is a ZIP archive, and not a DOCX; unpack it first")

    def relations(self, part: str) -> dict[str, Relation]:
        """The parts and the addresses that a part refers to, by their ids."""
        folder, name = posixpath.split(part)
        listing = self.xml(posixpath.join(folder, "_rels", f"{name}.rels"))
        if listing is None:
            return {}
        relations = {}
        for one in listing:
            target = one.get("Target", "")
            if one.get("TargetMode") != "External":
                target = posixpath.normpath(posixpath.join("/", folder, target)).lstrip("/")
            relations[one.get("Id", "")] = Relation(posixpath.basename(one.get("Type", "")), target)
        return relations

    def xml(self, part: str) -> Element | None:
        """Names lose their namespaces, which are all that sets Strict Open XML apart from the usual kind."""
        entry = self._entries.get(part.lower()) or self._entries.get(unquote(part).lower())
        if not entry:
            return None
        self._unpacked += entry.file_size
        if self._unpacked > MAX_UNPACKED_BYTES:
            raise Unreadable(f"it unpacks to over the limit of {MAX_UNPACKED_BYTES >> 20} MiB, as a zip bomb would")
        with self._archive.open(entry) as file:  # It gives no more than the size that the entry declares.
            root = ElementTree.parse(file).getroot()
        for element in root.iter():
            element.tag = _local(element.tag)
            if element.keys():
                element.attrib = {_local(name): value for name, value in element.items()}
        return root


def _local(name: str) -> str:
    return name.rpartition("}")[2]


def value_at(element: Element, path: str) -> str | None:
    found = element.find(path)
    return None if found is None else found.get("val")


def is_on(element: Element, path: str) -> bool:
    """A switch is on by being there, unless its value says otherwise."""
    found = element.find(path)
    return found is not None and found.get("val") not in ("0", "false", "off")
