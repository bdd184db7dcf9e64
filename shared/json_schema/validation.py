"""Validates JSON against a caller's schema, off the event loop. This file is also the program of its sandbox."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Any

from midspan.shared.host.sandbox import Sandbox, SandboxError, serve
from midspan.shared.json_schema.reader import read_schema, validator_of
from midspan.shared.protocol.errors import MidspanError

MAX_CHECK_SECONDS = 2
MAX_MESSAGE_CHARACTERS = 600

_sandbox = Sandbox("midspan.shared.json_schema.validation", MAX_CHECK_SECONDS)
_thread = ThreadPoolExecutor(1, "schema-check")


async def check_json(what: str, schema: dict[str, Any], text: str) -> None:
    """Raises `invalid_output` unless the text is known to fit. `what` names it, as in "the call to 'search'"."""
    try:
        violation = await asyncio.wrap_future(_thread.submit(_sandbox.run, "find_violation", schema, text))
    except SandboxError as refusal:
        message = f"{what} could not be checked against its schema: {refusal}"
        raise MidspanError(message[:MAX_MESSAGE_CHARACTERS], "invalid_output") from None
    if violation:
        raise MidspanError(f"{what} breaks its schema {violation}"[:MAX_MESSAGE_CHARACTERS], "invalid_output")


def find_violation(schema: dict[str, Any], text: str) -> str | None:
    """Where and how the JSON breaks the schema, without quoting a value."""
    validator = validator_of(read_schema(schema), mask="the value")
    for error in validator.iter_errors(json.loads(text, parse_float=Decimal)):
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.instance_path)
        keyword = f" ({error.schema_path[-1]})" if error.schema_path else ""
        return f"at ${path}{keyword}: {error.message}"
    return None


if __name__ == "__main__":
    serve(find_violation)
