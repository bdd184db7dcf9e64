"""Qwen3-Coder writes each argument as bare text, so only the tool's schema tells the number 1 from the string."""

import json
from typing import Any

from midspan.services.gateway.dialect import Json

_PYTHON = {"True": "true", "False": "false", "None": "null"}
"""Its template writes these as Python does, and so the model does too."""


def strict_json(value: object) -> str:
    """Raises ValueError for NaN and for half of a surrogate pair, which Python reads and no client would."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def member(schema: Json | None, name: str, text: str) -> str:
    """One argument, as a member of a JSON object."""
    kinds, written = _kinds(_part(_part(schema, "properties"), name)), _PYTHON.get(text.strip(), text.strip())
    try:
        is_text = "string" in kinds and not (written == "null" and "null" in kinds)
        value = strict_json(text if is_text else json.loads(written))
    except (ValueError, RecursionError):
        value = strict_json(text)
    return f"{strict_json(name)}: {value}"


def _part(schema: object, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _kinds(schema: object) -> list[Any]:
    options = [schema, *_listed(_part(schema, "anyOf")), *_listed(_part(schema, "oneOf"))]
    named = [kind for option in options for kind in _listed(_part(option, "type"))]
    return named + ["string" for option in options for one in _listed(_part(option, "enum")) if isinstance(one, str)]
