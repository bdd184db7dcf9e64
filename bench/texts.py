"""The requests of the cases whose speed depends on what is said: open chat, editing, and extraction into JSON."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from midspan.bench.cases import Case
from midspan.shared.protocol.jobs import Request


@cache
def _prompts() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text())


def requests(case: Case) -> list[Request]:
    """Each round takes the next prompts in the list, which wraps around."""
    prompts = _prompts()[case.kind]
    first = case.number * case.streams
    options = {"max_tokens": case.new_tokens, "temperature": 0}
    return [
        msgspec.convert(_request(prompts[index % len(prompts)]) | options, Request)
        for index in range(first, first + case.streams)
    ]


def _request(prompt: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"messages": [{"role": "user", "content": prompt}]}
    fields = {name: _field(kind) for name, kind in prompt["fields"].items()}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    question = f"Extract {', '.join(fields)} from this text, as JSON:\n\n{prompt['text']}"
    return _request(question) | {"structured_outputs": {"json": schema}}


def _field(kind: str | list[str]) -> dict[str, Any]:
    if kind == "strings":
        return {"type": "array", "items": {"type": "string"}}
    if isinstance(kind, list):
        return {"enum": kind}
    return {"type": kind}
