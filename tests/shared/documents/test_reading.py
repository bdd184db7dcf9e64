"""Which files are read, which are refused and why, and the process that parses them."""

import asyncio
import functools
import random
import struct
import time

import psutil
import pytest
from documents import SCAN, docx_from, docx_of, paragraph, pdf_from, pdf_of, printed, zip_of

from midspan import MidspanError
from midspan.shared.documents import parsers
from midspan.shared.documents.document import MAX_AT_ONCE, MAX_TEXT_CHARACTERS, MAX_UNPACKED_BYTES
from midspan.shared.documents.reading import MAX_DOCUMENT_BYTES, read_document

OFFICE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
LOCK = f"/ID [<00> <00>] /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'11' * 32}> /U <{'22' * 32}> >>"
LEASE = docx_of(["The rent is 90."])


def read(name, data):
    return asyncio.run(read_document(name, data))


def refusal(name, data):
    with pytest.raises(MidspanError) as caught:
        read(name, data)
    assert caught.value.code == "invalid_request"
    assert caught.value.message.startswith(f"cannot read {name}: ")
    return caught.value.message


@functools.cache
def heavy():
    """A small file that takes seconds, and hundreds of megabytes."""
    return docx_from("<w:p/>" * 3_000_000)


def forks():
    """The processes that have a file in hand."""
    servers = [one for one in psutil.Process().children() if one.is_running() and one.status() != "zombie"]
    return [fork for one in servers if "midspan.shared.documents.child" in one.cmdline() for fork in one.children()]


@pytest.mark.parametrize(
    ("data", "pages"),
    [(pdf_of(["Zoë pays €90."]), 1), (docx_of(["Zoë pays €90."]), None), ("Zoë pays €90.".encode(), None)],
)
def test_the_format_comes_from_the_bytes_and_the_name_stays_on_one_line(data, pages):
    document = read("lease\n\x1b2", data)
    assert (document.name, document.text, document.pages, document.notes) == (
        "lease\n\x1b2",
        "Zoë pays €90.",
        pages,
        [],
    )
    assert document.prompt == "<document>\nTitle: lease \\x1b2\nZoë pays €90.\n</document>"


def test_a_text_may_come_from_windows_and_mention_a_pdfs_header():
    assert read("a.txt", b"\xef\xbb\xbfIt starts\r\nwith %PDF-1.7").text == "It starts\nwith %PDF-1.7"


REFUSED = {
    "empty.txt": (b"", "is empty"),
    "blank.txt": (b" \n", "has no text"),
    "latin.txt": ("a\nZoë".encode("cp1252"), "line 2 is not UTF-8"),
    "scan.pdf": (pdf_from([SCAN, SCAN]), "looks like a scan"),
    "blank.pdf": (pdf_from([""]), "has no text"),
    "locked.pdf": (pdf_from([printed("a")], trailer=LOCK), "password"),
    "cut.pdf": (pdf_of(["a"])[:60], "damaged PDF"),
    "page.pdf": (b"<html>Sign in</html>", "not the PDF"),
    "cut.docx": (LEASE[:-40], "damaged DOCX"),
    "blank.docx": (docx_of([""]), "has no text"),
    "scan.docx": (docx_from("<w:p><w:r><w:pict><v:imagedata/></w:pict></w:r></w:p>"), "run OCR"),
    "deep.docx": (docx_from("<w:sdt>" * 2000 + paragraph("a") + "</w:sdt>" * 2000), "nested too deeply"),
    "locked.docx": (OFFICE + "EncryptedPackage".encode("utf-16-le"), "password"),
    "old.doc": (OFFICE + "WordDocument".encode("utf-16-le"), "old .doc"),
    "sums.xlsx": (zip_of({"xl/workbook.xml": ""}), "Excel"),
    "all.zip": (zip_of({"lease.docx": LEASE}), "unpack it"),
    "letter.doc": (rb"{\rtf1 Dear}", "RTF"),
    "photo.jpg": (b"\xff\xd8\xff\xe0", "picture"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(name):
    data, cause = REFUSED[name]
    assert cause in refusal(name, data)


def test_a_file_over_a_limit_of_size_is_refused_and_not_cut():
    assert "64 MiB" in refusal("a.txt", bytes(MAX_DOCUMENT_BYTES + 1))
    assert len(read("a.txt", b"a" * MAX_TEXT_CHARACTERS).text) == MAX_TEXT_CHARACTERS
    assert "10,000,000 characters" in refusal("a.txt", b"a" * (MAX_TEXT_CHARACTERS + 1))


def test_a_zip_bomb_is_refused_by_the_size_that_it_declares_and_one_that_lies_is_not_unpacked():
    def declaring(size):
        data = bytearray(docx_from(paragraph("a" * 100_000)))
        struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, size)
        return bytes(data)

    assert "zip bomb" in refusal("a.docx", declaring(MAX_UNPACKED_BYTES))
    assert "damaged" in refusal("a.docx", declaring(1000))


@pytest.mark.parametrize(
    ("limit", "value", "cause"), [("MAX_SECONDS", 0.05, "0.05 seconds"), ("MAX_MEMORY", 96 << 20, "96 MiB of memory")]
)
def test_a_parser_is_stopped_at_its_limit_and_the_next_file_is_read(monkeypatch, limit, value, cause):
    with monkeypatch.context() as patch:
        patch.setattr(parsers, limit, value)
        assert cause in refusal("a.docx", heavy())
    assert read("a.docx", LEASE).text == "The rent is 90."


def test_only_so_many_are_parsed_at_once_and_a_cancel_kills_them():
    async def scenario():
        data = heavy()
        tasks = [asyncio.create_task(read_document("a.docx", data)) for _ in range(MAX_AT_ONCE)]
        waiting = asyncio.create_task(read_document("b.docx", LEASE))
        while len(busy := forks()) < MAX_AT_ONCE:
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.3)
        assert not waiting.done()
        for task in tasks:
            task.cancel()
        assert (await waiting).text == "The rent is 90."
        return busy

    def is_working(process):
        try:
            return process.status() != "zombie"
        except psutil.NoSuchProcess:
            return False

    busy = asyncio.run(scenario())
    deadline = time.monotonic() + 1
    while any(map(is_working, busy)):
        assert time.monotonic() < deadline


def test_files_read_together_each_get_their_own_text_and_a_damaged_one_harms_no_other():
    chance = random.Random(0)
    texts = ["".join(chance.choices("abcXYZ019é€<&>()\\", k=chance.randint(1, 40))) for _ in range(20)]
    whole = [chance.choice([pdf_of, docx_of])([text]) for text in texts]
    damaged = [bytearray(data) for data in whole]
    for data in damaged:
        for _ in range(3):
            data[chance.randrange(len(data))] = chance.randrange(256)

    async def scenario():
        files = [bytes(data) for pair in zip(whole, damaged, strict=True) for data in pair]
        return await asyncio.gather(*(read_document("a", data) for data in files), return_exceptions=True)

    results = asyncio.run(scenario())
    assert [document.text for document in results[::2]] == texts
    errors = [result for result in results if isinstance(result, Exception)]
    assert {error.code for error in errors} == {"invalid_request"}
