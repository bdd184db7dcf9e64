"""Builds small PDF and DOCX files."""

import io
import zipfile
from xml.sax.saxutils import escape

SCAN = "q 612 0 0 792 0 0 cm BI /W 1 /H 1 /CS /G /BPC 8 /F /AHx ID 80> EI Q\n"
"""A page's content that is one picture."""
WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_PACKAGE = "http://schemas.openxmlformats.org/package/2006"
_ROOTS = {"header": "hdr", "footer": "ftr"}


def printed(text):
    """A page's content that shows this text, which is in Windows-1252."""
    lines = "".join(f"<{line.encode('cp1252').hex()}> Tj T* " for line in text.splitlines())
    return f"BT /F1 10 Tf 12 TL 40 750 Td {lines}ET\n"


def pdf_of(pages: list[str]) -> bytes:
    """A page whose text is empty is a scan."""
    return pdf_from([printed(text) if text else SCAN for text in pages])


def pdf_from(contents, annotations=(), catalog="", trailer=""):
    """`annotations` go on the first page, and are the objects from number 4 on."""
    first_page = 4 + len(annotations)
    kids = " ".join(f"{first_page + 2 * index} 0 R" for index in range(len(contents)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(contents)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
        *(f"<< /Type /Annot /Rect [40 40 200 60] {annotation} >>" for annotation in annotations),
    ]
    listed = " ".join(f"{number} 0 R" for number in range(4, first_page))
    for content in contents:
        page = "/Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Resources << /Font << /F1 3 0 R >> >>"
        objects.append(f"<< {page} /Annots [{listed}] /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(content)} >>\nstream\n{content}\nendstream")
        listed = ""
    file = "%PDF-1.7\n"
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    ending = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(file)}\n%%EOF\n"
    return (file + table + ending).encode("latin-1")


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{escape(text)}</w:t></w:r>'


def paragraph(text, properties=""):
    return f"<w:p><w:pPr>{properties}</w:pPr>{run(text)}</w:p>"


def docx_of(paragraphs: list[str]) -> bytes:
    return docx_from("".join(map(paragraph, paragraphs)))


def docx_from(body, namespace=WORD, **parts):
    """Each of the `parts`, such as `numbering` or `header`, is the XML inside its root. Its name is also its id."""
    names = f'xmlns:w="{namespace}" xmlns:r="{RELATIONS}" xmlns:v="urn:schemas-microsoft-com:vml"'
    names += ' xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'
    files = {
        "_rels/.rels": _relations({"officeDocument": "word/document.xml"}),
        "word/_rels/document.xml.rels": _relations({kind: f"{kind}.xml" for kind in parts}),
    }
    types = '<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
    for kind, content in {"document": f"<w:body>{body}</w:body>", **parts}.items():
        root = _ROOTS.get(kind, kind)
        files[f"word/{kind}.xml"] = f"<w:{root} {names}>{content}</w:{root}>"
        suffix = "document.main" if kind == "document" else kind
        media_type = f"application/vnd.openxmlformats-officedocument.wordprocessingml.{suffix}+xml"
        types += f'<Override PartName="/word/{kind}.xml" ContentType="{media_type}"/>'
    return zip_of({"[Content_Types].xml": f'<Types xmlns="{_PACKAGE}/content-types">{types}</Types>', **files})


def _relations(targets):
    lines = (f'<Relationship Id="{kind}" Type="{RELATIONS}/{kind}" Target="{to}"/>' for kind, to in targets.items())
    return f'<Relationships xmlns="{_PACKAGE}/relationships">{"".join(lines)}</Relationships>'


def zip_of(files):
    """The same files always give the same bytes."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()
