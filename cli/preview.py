"""`midspan preview`: a text as the cloud would read it, and what was replaced in it."""

import argparse
import json
from pathlib import Path
from typing import Any

import msgspec

from midspan.cli.document_file import read_attachment
from midspan.cli.server import Server
from midspan.cli.text_file import read_text_file
from midspan.shared.host.text import printable


def add_preview_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", type=Path, metavar="FILE", help="a text, a PDF or a DOCX, or - for standard input")
    command.add_argument("--text", action="store_true", default=False, help="print the text alone, in place of JSON")


def print_preview(server: Server, flags: dict[str, Any]) -> None:
    if flags["file"].suffix.lower() in (".pdf", ".docx"):
        text = read_attachment(flags["file"]).prompt
    else:
        # Line ends stay as they are, so that the offsets are those of the file.
        text = read_text_file(flags["file"], keeps_line_ends=True)
    with server.client() as client:
        preview = client.preview(text)
    if flags["text"]:
        for line in preview.text.splitlines():
            print("\t".join(map(printable, line.split("\t"))))
    else:
        print(json.dumps(msgspec.to_builtins(preview), indent=2))  # It escapes all that a terminal might obey.
