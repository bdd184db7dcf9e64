"""Lists of what to hide or spare: the operator's, which are read again when their files change, and a request's."""

import csv
import io
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import regex

from midspan.services.scheduler.pseudonyms.finding.finds import Find
from midspan.services.scheduler.pseudonyms.reading.generic_words import LEGAL_FORMS
from midspan.services.scheduler.pseudonyms.reading.phrases import Atom, Match, Phrases
from midspan.services.scheduler.pseudonyms.reading.view import View
from midspan.services.scheduler.pseudonyms.reading.words import WORD, fold, key_of
from midspan.shared.host.text import decode_text, with_unix_newlines
from midspan.shared.protocol.errors import MidspanError, invalid

MAX_ENTRIES = 500_000
MAX_PATTERNS = 1000
MAX_ENTRY_CHARACTERS = 300
MAX_PATTERN_SECONDS = 2.0
SETTLE_SECONDS = 0.3
"""A file that is younger than this may still be being written."""
_HEADING = regex.compile(
    r"(?i)(?:(?:full|first|last|given|family|code|case|client|matter|company|customer|project)[ _]?)?"
    r"(?:(?:sur)?name|client|matter|compan(?:y|ie)|organi[sz]ation|customer|project|person|value|term|entry|entries|pattern"
    r"|e-?mail|phone|address|number|no\.?|reference|alias(?:es)?|hide|keep)s?"
)
_REMARKS = regex.compile(r"(?i)(?:note|comment|remark|kind|type|categor(?:y|ie)|status|reason|row|index|#)s?")
"""A column with such a heading is about the entries, and holds none."""
_PATTERN = regex.compile(r"/(.+)/(i?)")


class Entries(NamedTuple):
    phrases: Phrases[tuple[int, ...]]
    """Each with the lengths of its words."""
    patterns: list[tuple[int, regex.Pattern[str]]]
    """Each with its line."""


class OperatorList:
    """Its methods are safe to call from any thread."""

    def __init__(self, file: Path, flag: str) -> None:
        self._file = file
        self._name = f"{flag} {file}"
        self._lock = threading.Lock()
        self._stamp: tuple[int, ...] = ()
        self._read: Entries | str = ""
        """What the file held when it had that stamp, or why it could not be used."""
        self._had_entries = False
        self.entries("setup")

    def entries(self, code: str = "unavailable") -> Entries:
        """Raises while the file is missing or wrong: going on with the old entries would let the new ones out."""
        with self._lock:
            try:
                while (stamp := self._settled_stamp()) != self._stamp:
                    self._read = _parse(self._file.read_bytes(), self._file.suffix.lower())
                    self._stamp = stamp
                    self._refuse_if_emptied()
            except OSError as error:
                raise MidspanError(f"cannot read {self._name}: {error.strerror}", code) from None
            if isinstance(self._read, str):
                raise MidspanError(f"cannot use {self._name}: {self._read}", code)
            return self._read

    def _refuse_if_emptied(self) -> None:
        """An export that fails leaves an empty file."""
        if isinstance(self._read, str):
            return
        if self._read.phrases.values or self._read.patterns:
            self._had_entries = True
        elif self._had_entries:
            self._read = "it has lost all its entries; restore them, or restart to go on with none"

    def _settled_stamp(self) -> tuple[int, ...]:
        status = self._file.stat()
        if 0 <= (age := time.time() - status.st_ctime) < SETTLE_SECONDS:
            time.sleep(SETTLE_SECONDS - age)
            status = self._file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def find(self, text: str, atoms: list[Atom], entries: Entries) -> Iterator[Find]:
        for line, pattern in entries.patterns:
            try:
                spans = [found.span() for found in pattern.finditer(text, timeout=MAX_PATTERN_SECONDS, concurrent=True)]
            except TimeoutError:
                raise MidspanError(f"the pattern on line {line} of {self._name} is too slow", "timeout") from None
            yield from (Find(start, end, "pattern") for start, end in spans if start < end)
        yield from _find_phrases(text, atoms, entries.phrases)


class RequestList:
    """A request's `hide`. It takes no patterns, since a caller's slow one would hold up the others' requests."""

    def __init__(self, terms: Sequence[str]) -> None:
        """An error names a term by its place, and never quotes it."""
        self._phrases: Phrases[tuple[int, ...]] = Phrases()
        for index, term in enumerate(terms):
            if _PATTERN.fullmatch(term.strip()):
                raise invalid("give a word or a phrase; only --always-hide takes a /pattern/", f"hide[{index}]")
            if not _add_phrase(self._phrases, term):
                raise invalid("a term to hide needs a letter, or four digits", f"hide[{index}]")

    def find(self, text: str, atoms: list[Atom]) -> Iterator[Find]:
        return _find_phrases(text, atoms, self._phrases)


def _find_phrases(text: str, atoms: list[Atom], phrases: Phrases[tuple[int, ...]]) -> Iterator[Find]:
    for match in phrases.matches(atoms, lambda match: _has_its_words(text, match)):
        yield Find(match.start, match.end, "listed")


def _has_its_words(text: str, match: Match[tuple[int, ...]]) -> bool:
    """ "Acme Ltd" is also "AcmeLtd", but "Therapist" is not "the rapist". A number may be grouped in any way."""
    borders = {sum(match.value[:count]) for count in range(len(match.value))}
    length = 0
    previous_end = match.start
    for atom in match.atoms:
        if atom.start > previous_end and length not in borders and not atom.key.isdecimal():
            return False
        length += len(atom.key)
        previous_end = atom.end
    return True


def _parse(data: bytes, suffix: str) -> Entries | str:
    """A reason names a line and never quotes it, since callers see it."""
    entries = Entries(Phrases(), [])
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return "it is a workbook; save it as CSV UTF-8"
    try:
        text = with_unix_newlines(decode_text(data))
        is_table = suffix in (".csv", ".tsv") or "\t" in text
        cells = _cells(text, suffix) if is_table else enumerate(text.split("\n"), 1)
        for count, (line, cell) in enumerate(((line, cell) for line, cell in cells if cell.strip()), 1):
            if count > MAX_ENTRIES:
                return f"it has more than {MAX_ENTRIES:,} entries"
            if problem := _add(entries, line, cell.strip()):
                return f"line {line} {problem}"
    except (ValueError, csv.Error) as error:
        return str(error)
    return entries


def _cells(text: str, suffix: str) -> Iterator[tuple[int, str]]:
    """Each entry of a table, with its line."""
    unquoted = regex.sub(r'(?m)"[^"]*"|(?<=^|[,;\t])/[^/\n]*/', "", text[:65536])
    delimiter = max("\t;,", key=unquoted.count) if suffix == ".csv" else "\t"
    if not unquoted.count(delimiter) and suffix == ".csv":
        delimiter = ","
    if declared := regex.match(r"sep=(.)\n", text):
        delimiter = declared[1]
        text = text[declared.end() - 1 :]
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    remarks: set[int] | None = None
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            headings = [cell for cell in cells if _HEADING.fullmatch(cell) or _REMARKS.fullmatch(cell)]
            if remarks is None and reader.line_num <= 10 and headings and len(headings) == sum(map(bool, cells)):
                remarks = {column for column, cell in enumerate(cells) if _REMARKS.fullmatch(cell)}
                continue
            for column, cell in enumerate(cells):
                # A comma that was not quoted leaves "Inc." in a cell of its own.
                if column not in (remarks or ()) and not (column and key_of(cell) in LEGAL_FORMS):
                    yield from ((reader.line_num, part) for part in cell.split("\n"))
    except csv.Error:
        raise ValueError(f"a quotation mark on or before line {reader.line_num} does not close a cell") from None


def _add(entries: Entries, line: int, entry: str) -> str | None:
    """Returns what is wrong with the entry, if anything is."""
    if len(entry) > MAX_ENTRY_CHARACTERS:
        return f"has an entry of more than {MAX_ENTRY_CHARACTERS} characters; give one a line"
    if entry.startswith("/"):
        return _add_pattern(entries, line, entry)
    if regex.fullmatch(r"\d[.,]\d+E\+\d+", entry):
        return "has a number that a spreadsheet has rounded; format its column as text, and enter it again"
    if not _add_phrase(entries.phrases, entry):
        return 'has an entry that is too short to look for; delete it, or head its column "notes"'
    return None


def _add_phrase(phrases: Phrases[tuple[int, ...]], entry: str) -> bool:
    """False if it is too short to look for."""
    words = [fold(word) for word in WORD.findall(View(entry).text)]
    key = "".join(words)
    if not key or (key.isdecimal() and len(key) < 4):
        return False
    phrases.add(key, tuple(map(len, words)))
    return True


def _add_pattern(entries: Entries, line: int, entry: str) -> str | None:
    written = _PATTERN.fullmatch(entry)
    if not written:
        return "has a pattern with no closing /; in CSV, put one that holds a comma in quotes"
    if len(entries.patterns) == MAX_PATTERNS:
        return f"has a pattern beyond the first {MAX_PATTERNS}"
    try:
        entries.patterns.append((line, regex.compile(written[1], regex.IGNORECASE if written[2] else 0)))
    except (regex.error, RecursionError) as error:
        return f"has a pattern that is not a regex: {getattr(error, 'msg', 'it is too deep')}"
    return None
