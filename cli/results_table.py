"""The file that `midspan extract` writes: a CSV for spreadsheets, or JSONL with every value as it is."""

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import msgspec

OWN_COLUMNS = "file", "notes", "error"
MAX_CELL_UNITS = 32_767
"""Excel's limit, in UTF-16."""
MAX_EXACT_DIGITS = 15
"""Excel turns any further ones into zeros."""

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_FORMULA_WITHIN = {
    delimiter: re.compile(rf'(?<=[{other}\r\n])("*)(?=[=@]|[+\-]\S)') for delimiter, other in (",;", ";,")
}
"""A spreadsheet that expects the other delimiter ignores our quotes, and starts a cell after each of its own."""
_CONVERTED = re.compile(r"(?ai)[\s(]*\d[\d\s.,:/e+\-%)]*")
"""What a spreadsheet may read as a number, a date or a time, and so change: 007, 1E5, 3-4 or 1.10."""
_UNCHANGED = re.compile(r"0|[1-9]\d{0,10}|\d{4}-\d\d-\d\d")
_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")

_decode_exactly = msgspec.json.Decoder(dict[str, Any], float_hook=Decimal).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode


@dataclass
class Row:
    file: str
    answer: str | None = None
    """A JSON object, as the model wrote it."""
    notes: list[str] = field(default_factory=list)
    error: str | None = None

    @property
    def values(self) -> dict[str, Any]:
        return _decode_exactly(self.answer) if self.answer else {}


def as_jsonl(rows: Sequence[Row]) -> bytes:
    lines = (
        {"file": row.file, "values": row.answer and row.values, "notes": row.notes, "error": row.error} for row in rows
    )
    return b"".join(_encode(line) + b"\n" for line in lines)


def as_csv(rows: Sequence[Row], properties: Sequence[str], delimiter: str) -> bytes:
    """A value that is too long for a cell becomes its row's error. The byte order mark tells Excel that it is UTF-8."""
    values = [row.values for row in rows]
    columns = list(dict.fromkeys([*properties, *(name for one in values for name in one)]))
    file, notes, error = (_unused(name, columns) for name in OWN_COLUMNS)
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(_cell(name, delimiter) for name in (file, *columns, notes, error))
    for row, found in zip(rows, values, strict=True):
        cells = {name: _cell(found.get(name), delimiter) for name in columns}
        if too_long := [name for name, cell in cells.items() if len(cell.encode("utf-16-le")) > 2 * MAX_CELL_UNITS]:
            cells |= dict.fromkeys(too_long, "")
            row.error = f"too long for a cell, so write a .jsonl file: {', '.join(too_long)}"
        own = [_cell(one, delimiter) for one in (row.file, " ".join(row.notes), row.error)]
        writer.writerow([own[0], *cells.values(), *own[1:]])
    return text.getvalue().encode("utf-8-sig")


def _unused(name: str, taken: Sequence[str]) -> str:
    return _unused(f"midspan_{name}", taken) if name in taken else name


def _cell(value: Any, delimiter: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | Decimal):
        number = str(value).replace(".", ",") if delimiter == ";" else str(value)
        return f"'{number}" if len(Decimal(value).as_tuple().digits) > MAX_EXACT_DIGITS else number
    text = value if isinstance(value, str) else msgspec.json.format(_encode(value), indent=0).decode()
    return _as_text(text, delimiter)


def _as_text(text: str, delimiter: str) -> str:
    """An apostrophe keeps text from being run or converted."""
    text = _CONTROLS.sub(lambda found: json.dumps(found[0])[1:-1], text)
    text = _FORMULA_WITHIN[delimiter].sub(r"\1'", text)
    is_converted = _CONVERTED.fullmatch(text) and not _UNCHANGED.fullmatch(text)
    return f"'{text}" if is_converted or _FORMULA.match(text) else text
