"""Cuts a file of requests into its entries. It is JSONL, one JSON array, or JSON values that span lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from midspan.cli.text_file import read_text_file
from midspan.shared.protocol.errors import MidspanError

# Files that were joined keep their byte order marks.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_OPENS_MANY_LINES = re.compile(r"\[|\{[ \t]*\n")
_CLOSES_MANY_LINES = re.compile(r"^[ \t]*[\]}]", re.MULTILINE)


class Entry(NamedTuple):
    text: str
    line: int
    """Where it begins, from 1."""
    item: int | None = None
    """Its place in the file's array, from 1."""


def read_entries(path: Path) -> list[Entry]:
    text = read_text_file(path)
    start = _skip(_BETWEEN_VALUES, text, 0)
    try:
        entries = list(_values(text, start, _BETWEEN_VALUES))
        if len(entries) == 1 and text.startswith("[", start):
            closing_bracket = start + len(entries[0].text) - 1
            items = _values(text[:closing_bracket], start + 1, _BETWEEN_ITEMS)
            entries = [entry._replace(item=item) for item, entry in enumerate(items, 1)]
    except (ValueError, RecursionError) as error:
        # A line of a broken array or object may be a string by itself, and must not go out as a prompt.
        if _spans_lines(text, start):
            raise MidspanError(f"{path} is not valid JSON: {error}") from None
        lines = (line.lstrip("\ufeff") for line in text.split("\n"))
        entries = [Entry(line, number) for number, line in enumerate(lines, 1) if line.strip()]
    if not entries:
        raise MidspanError(f"{path} has no requests")
    return entries


def _skip(filler: re.Pattern[str], text: str, position: int) -> int:
    found = filler.match(text, position)
    return found.end() if found else position


def _values(text: str, position: int, filler: re.Pattern[str]) -> Iterator[Entry]:
    decoder = json.JSONDecoder()
    line = 1
    counted = 0
    while (position := _skip(filler, text, position)) < len(text):
        _, end = decoder.raw_decode(text, position)
        line += text.count("\n", counted, position)
        counted = position
        yield Entry(text[position:end], line)
        position = end


def _spans_lines(text: str, start: int) -> bool:
    """Tells a broken JSON document from JSONL with a bad line."""
    if _CLOSES_MANY_LINES.search(text):
        return True
    try:
        json.loads(text[start:].partition("\n")[0])
    except (ValueError, RecursionError):
        return bool(_OPENS_MANY_LINES.match(text, start))
    return False
