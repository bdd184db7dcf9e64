"""What people add to a PDF's page, and its own text leaves out: form fields, typed text and comments."""

import ctypes
from collections.abc import Callable
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

_SILENT = raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP
"""A link's words are in the page's text, and a pop-up repeats its comment."""


def annotations_of(pdf: pdfium.PdfDocument, page: pdfium.PdfPage) -> list[str]:
    lines: list[str] = []
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        if line := _describe(pdf, annotation):
            lines.append(line)
        raw.FPDFPage_CloseAnnot(annotation)
    return lines


def _describe(pdf: pdfium.PdfDocument, annotation: Any) -> str | None:
    kind = raw.FPDFAnnot_GetSubtype(annotation)
    if kind == raw.FPDF_ANNOT_WIDGET:
        return _field(pdf.formenv, annotation)
    if kind in _SILENT:
        return None
    contents = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
    if kind == raw.FPDF_ANNOT_FILEATTACHMENT:
        return f"[An attached file, which is not read] {contents}"
    if kind == raw.FPDF_ANNOT_STRIKEOUT:
        return f"[Some of this page's text is struck out] {contents}"
    if kind in (raw.FPDF_ANNOT_STAMP, raw.FPDF_ANNOT_INK):
        return f"[A stamp or handwriting, which is not read] {contents}"
    if not contents:
        return None
    return f"[Typed on the page] {contents}" if kind == raw.FPDF_ANNOT_FREETEXT else f"[Comment] {contents}"


def _field(form: Any, widget: Any) -> str | None:
    """A field that is empty or not ticked gives nothing."""
    name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget)
    name = name or _string(raw.FPDFAnnot_GetFormFieldName, form, widget)
    value = _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget)
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        value = f"ticked ({value})" if raw.FPDFAnnot_IsChecked(form, widget) else ""
    elif kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
        chosen = [option for option in options if raw.FPDFAnnot_IsOptionSelected(form, widget, option)]
        value = ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, widget, option) for option in chosen) or value
    elif kind == raw.FPDF_FORMFIELD_SIGNATURE:
        value = "signed" if raw.FPDFAnnot_HasKey(widget, b"V") else ""
    elif kind < 0:
        # Merging PDFs often drops the list of fields, and keeps their widgets.
        name = _string(raw.FPDFAnnot_GetStringValue, widget, b"T")
        value = _string(raw.FPDFAnnot_GetStringValue, widget, b"V")
    return f"[Form field] {name}: {value}" if value else None


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    """PDFium gives a string's size when asked with no buffer, and the string in UTF-16 when asked again."""
    size = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0").strip()
