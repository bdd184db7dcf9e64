"""`midspan extract`: fills in a JSON Schema from each document in a folder, and writes a row for each."""

import argparse
import asyncio
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from midspan.cli.document_file import read_document_file, with_documents
from midspan.cli.document_folder import Folder, Found
from midspan.cli.generate import add_option_flags, options_of, system_messages
from midspan.cli.results_table import Row, as_csv, as_jsonl
from midspan.cli.resumable import run_resumably, say
from midspan.cli.server import Server
from midspan.cli.stored_run import PASSING, Request, StoredRun, check_concurrency
from midspan.cli.text_file import read_text_file
from midspan.kernels.whole_file import write_whole
from midspan.shared.clients.client import AsyncClient
from midspan.shared.protocol.errors import MidspanError

INSTRUCTION = (
    "Extract data from the document above. Use only what it says. Where it does not give a value, "
    "write null if the schema allows that. Answer with one JSON object that fits this JSON Schema:"
)
DELIMITERS = ",", ";"
CHECK_MS = 6000
"""Long enough for a schema to compile. On a busy cluster the check then ends, and the run begins."""


def add_extract_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("folder", type=Path, metavar="FOLDER", help="of PDF, DOCX and text files, at any depth")
    command.add_argument("--schema", type=Path, required=True, metavar="FILE", help="a JSON Schema of one row")
    command.add_argument("--out", type=Path, required=True, metavar="FILE", help="the .csv or .jsonl file to write")
    command.add_argument("--delimiter", choices=DELIMITERS, help="of the CSV; ; also writes decimal commas (,)")
    command.add_argument("--concurrency", type=int, default=32, metavar="N", help="documents at once (%(default)s)")
    add_option_flags(command)


def extract(server: Server, flags: dict[str, Any]) -> int:
    """Returns the exit status: 1 if any row has an error."""
    out: Path = flags["out"]
    check_concurrency(flags["concurrency"])
    _check_output(out, "delimiter" in flags)
    schema = _read_schema(flags["schema"])
    folder = Folder(flags["folder"], own_files=[out, flags["schema"]])
    if folder.hidden:
        say(f"hidden and system files and folders, which are left out: {folder.hidden}")
    extraction = _Extraction(folder, schema, flags)
    run_resumably(extraction.run(server, str(out.absolute())))

    rows = extraction.rows
    is_csv = out.suffix.lower() == ".csv"
    content = as_csv(rows, list(schema["properties"]), flags.get("delimiter", ",")) if is_csv else as_jsonl(rows)
    try:
        write_whole(out.resolve(), content, private=True)
    except OSError as error:
        raise MidspanError(f"cannot write {out}: {error.strerror}; the server keeps the results") from None
    failures = sum(row.error is not None for row in rows)
    print(
        f"wrote {len(rows)} row{'s' * (len(rows) != 1)} to {out}, {failures or 'none'} with an error", file=sys.stderr
    )
    return int(failures > 0)


def _check_output(out: Path, has_delimiter: bool) -> None:
    """Now, and not after hours of work."""
    if out.suffix.lower() not in (".csv", ".jsonl"):
        raise MidspanError("--out must end in .csv or .jsonl")
    if has_delimiter and out.suffix.lower() != ".csv":
        raise MidspanError("--delimiter has no effect on a .jsonl file")
    if out.is_dir() or not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
        raise MidspanError(f"cannot write {out}: it must be a file in a folder that exists and that you may write to")


def _read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(read_text_file(path))
    except (ValueError, RecursionError) as error:
        raise MidspanError(f"{path} is not valid JSON: {error}") from None
    has_columns = isinstance(schema, dict) and isinstance(schema.get("properties"), dict) and schema["properties"]
    if not has_columns or schema.get("type", "object") != "object":
        example = '{"type": "object", "properties": {"total": {"type": ["number", "null"]}}}'
        raise MidspanError(f"{path} must be the JSON Schema of an object with a property for each column: {example}")
    return {"type": "object", **schema, "additionalProperties": schema.get("additionalProperties", False)}


class _Extraction:
    def __init__(self, folder: Folder, schema: dict[str, Any], flags: dict[str, Any]) -> None:
        self._folder = folder
        self._schema = schema
        self._flags = flags
        self.rows = [Row(folder.name_of(found)) for found in folder.documents]

    async def run(self, server: Server, name: str) -> None:
        async def work(waiting: Iterator[tuple[Found, Row]]) -> None:
            for found, row in waiting:
                await self._fill(run, found, row)
                if row.error:
                    say(f"{row.file}: {row.error}")
                bar.update()

        async with server.async_client() as client, StoredRun(client, name, say) as run:
            await self._check_request(client)
            waiting = zip(self._folder.documents, self.rows, strict=True)
            with tqdm(total=len(self.rows), unit="document") as bar:
                await asyncio.gather(*(work(waiting) for _ in range(self._flags["concurrency"])))

    async def _check_request(self, client: AsyncClient) -> None:
        """A schema or a flag that no document could pass is one error, and not one in every row."""
        brief: Request = {"max_tokens": 1, "min_tokens": None, "timeout_ms": CHECK_MS}
        try:
            await client.generate(**self._request(self._instruction) | brief)
        except MidspanError as error:
            if error.code not in (*PASSING, "timeout", "worker_lost"):
                raise

    @property
    def _instruction(self) -> str:
        return f"{INSTRUCTION}\n{json.dumps(self._schema, ensure_ascii=False)}"

    def _request(self, message: str) -> Request:
        messages = [*system_messages(self._flags), {"role": "user", "content": message}]
        own = {"temperature": 0, "messages": messages, "structured_outputs": {"json": self._schema}}
        return own | options_of(self._flags)

    async def _fill(self, run: StoredRun, found: Found, row: Row) -> None:
        if found.problem:
            row.error = found.problem
            return
        try:
            document = await read_document_file(found.path)
            row.notes = document.notes
            reply = await run.answer(self._request(with_documents([document], self._instruction)), row.file)
        except MidspanError as error:
            is_too_long = error.code in ("prompt_too_long", "too_large")
            row.error = f"the document is too long: {error.message}" if is_too_long else error.message
            return
        if reply.choices[0].finish_reason == "length":
            row.error = "the answer did not fit in --max-tokens, or in what the document leaves of the context"
            return
        try:
            msgspec.json.decode(reply.text, type=dict[str, msgspec.Raw])
            row.answer = reply.text
        except msgspec.DecodeError:
            row.error = "the answer ended before its JSON did"
