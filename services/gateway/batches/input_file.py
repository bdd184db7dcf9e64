"""A batch's input: JSONL, with one request on each line."""

from typing import Annotated, Literal

import msgspec

from midspan.services.gateway.dialect import Json
from midspan.shared.host.text import decode_text, with_unix_newlines

MAX_LINES = 50_000
MAX_ERRORS = 100


class Line(msgspec.Struct, forbid_unknown_fields=True):
    custom_id: Annotated[str, msgspec.Meta(min_length=1, max_length=512)]
    method: Literal["POST"]
    url: str
    body: msgspec.Raw


def read_lines(content: bytes, endpoint: str) -> tuple[list[Line], list[Json]]:
    """Also gives what is wrong with the file, in OpenAI's shape. A mistake inside a `body` fails only that line."""
    try:
        text = with_unix_newlines(decode_text(content))
    except ValueError as error:
        return [], [_error("invalid_encoding", str(error))]
    lines: list[Line] = []
    errors: list[Json] = []
    first_uses: dict[str, int] = {}
    for number, written in enumerate(text.split("\n"), 1):
        written = written.lstrip("\ufeff")  # Files that were joined keep their byte order marks.
        if not written.strip():
            continue
        if len(errors) >= MAX_ERRORS:
            break
        if len(lines) == MAX_LINES:
            return [], [_error("too_many_tasks", f"a batch has at most {MAX_LINES:,} requests", number)]
        try:
            line = msgspec.json.decode(written, type=Line)
        except (msgspec.DecodeError, RecursionError) as error:
            errors.append(_error("invalid_json_line", f"a line must be one whole request: {str(error)[:200]}", number))
            continue
        first_use = first_uses.setdefault(line.custom_id, number)
        if first_use != number:
            errors.append(_error("duplicate_custom_id", f"line {first_use} has the same custom_id", number))
        elif line.url != endpoint:
            errors.append(_error("mismatched_url", f"the url must be the batch's endpoint, {endpoint}", number))
        lines.append(line)
    if not lines and not errors:
        errors.append(_error("empty_file", "the file has no requests"))
    return lines, errors


def _error(code: str, message: str, line: int | None = None) -> Json:
    return {"code": code, "message": message, "line": line, "param": None}
