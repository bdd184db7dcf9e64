"""Widens a schema to one that a grammar can hold. Every value that fitted still fits.

A schema under `not`, `if` or `contains` is left out whole, and `oneOf` becomes `anyOf`, since widening a part of those
could narrow the whole.
"""

import json
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from midspan.shared.json_schema.patterns import without_assertions
from midspan.shared.json_schema.reader import DEFINITIONS, NUMBER_KEYWORDS, STRING_KEYWORDS, Schema

_HELD = {
    *("type", "const", "enum", "$ref", "allOf", "anyOf"),
    *("items", "prefixItems", "minItems", "maxItems"),
    *("properties", "patternProperties", "additionalProperties", "required", "maxProperties"),
    *STRING_KEYWORDS,
    *NUMBER_KEYWORDS,
}
_HELD_IN_PART = {"format", "minProperties"}
"""A grammar allows 29 February in any year, and cannot tell that a key is a repeat."""
_COUNTS = ("minProperties", "maxProperties")
DISTINCT = "x-distinct"
"""Stands for `uniqueItems`, which llguidance would refuse."""
_UUID = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"


def problem_with(schema: Schema) -> str:
    """Why llguidance cannot compile it, or nothing."""
    return _problem_with(json.dumps(schema))


@lru_cache(1024)
def _problem_with(schema: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(f'{{"grammars": [{{"json_schema": {schema}}}]}}')
    return messages[0] if failed else ""


def is_unsatisfiable(problem: str) -> bool:
    return "Unsatisfiable schema" in problem


def _can_hold(schema: Schema) -> bool:
    problem = problem_with(schema)
    return not problem or is_unsatisfiable(problem)


class Relaxation:
    def __init__(self, schema: dict[str, Any], keeps_combined: bool) -> None:
        """Takes what `read_schema` gives. Whether `allOf` and `_COUNTS` compile with the rest shows only later."""
        self.is_exact = keeps_combined
        self._keeps_combined = keeps_combined
        self._originals: dict[str, Schema] = schema["$defs"]
        definitions = {name: self._relax(node) for name, node in self._originals.items()}
        self.schema: dict[str, Any] = {"$ref": schema["$ref"], "$defs": definitions}

    def _relax(self, node: Schema) -> Schema:
        if isinstance(node, bool):
            return node
        if node.get("not") in ({}, True):
            return False
        if node.keys() - _HELD or node.keys() & _HELD_IN_PART:
            self.is_exact = False
        relaxed = {keyword: value for keyword, value in node.items() if keyword in _HELD | _HELD_IN_PART}
        if "oneOf" in node and "anyOf" in node:
            relaxed["allOf"] = [*node.get("allOf", []), {"anyOf": node["oneOf"]}]
        elif "oneOf" in node:
            relaxed["anyOf"] = node["oneOf"]
        if not self._keeps_combined:
            for keyword in ("allOf", *_COUNTS):
                relaxed.pop(keyword, None)
        if node.get("uniqueItems"):
            relaxed[DISTINCT] = True
        if "propertyNames" in node and "patternProperties" not in node:
            self._limit_keys(relaxed, node["propertyNames"])
        self._relax_key_patterns(relaxed)
        self._relax_counts(relaxed)
        self._relax_scalars(relaxed, "string", STRING_KEYWORDS)
        self._relax_scalars(relaxed, "number", NUMBER_KEYWORDS)
        for keyword, value in relaxed.items():
            if keyword in ("items", "additionalProperties"):
                relaxed[keyword] = self._relax(value)
            elif keyword in ("allOf", "anyOf", "prefixItems"):
                relaxed[keyword] = [self._relax(one) for one in value]
            elif keyword in ("properties", "patternProperties"):
                relaxed[keyword] = {name: self._relax(one) for name, one in value.items()}
        return relaxed

    def _relax_scalars(self, node: dict[str, Any], kind: str, keywords: tuple[str, ...]) -> None:
        """Keeps each keyword that compiles together with those before it."""
        wanted = {keyword: node[keyword] for keyword in keywords if keyword in node}
        if kind == "number" and node.get("type") == "integer":
            kind = "integer"
        kept: dict[str, Any] = {"type": kind}
        if not wanted or _can_hold(kept | wanted):
            return
        self.is_exact = False
        for keyword, value in wanted.items():
            del node[keyword]
            candidates = [value]
            if keyword == "pattern":
                candidates.append(without_assertions(value))
            for candidate in candidates:
                if _can_hold(kept | {keyword: candidate}):
                    kept[keyword] = candidate
                    node[keyword] = candidate
                    break

    def _relax_counts(self, node: dict[str, Any]) -> None:
        """llguidance counts optional properties only in a few cases."""
        counts = {keyword: node[keyword] for keyword in _COUNTS if keyword in node}
        outline = {
            "properties": dict.fromkeys(node.get("properties", ()), True),
            "required": node.get("required", []),
            "additionalProperties": node.get("additionalProperties") is not False,
        }
        if counts and not _can_hold(outline | counts):
            self.is_exact = False
            for keyword in counts:
                del node[keyword]

    def _limit_keys(self, node: dict[str, Any], names: Schema) -> None:
        """Says what it can of `propertyNames` in keywords that a grammar holds."""
        if isinstance(names, dict) and "$ref" in names:
            names = self._originals[names["$ref"].removeprefix(DEFINITIONS)]
        if isinstance(names, bool):
            return
        values = node.get("additionalProperties", True)
        if "enum" in names or "const" in names:
            listed = names["enum"] if "enum" in names else [names["const"]]
            named = node.get("properties", {})
            node["properties"] = {name: named.get(name, values) for name in listed if isinstance(name, str)}
            node["additionalProperties"] = False
            return
        pattern = _key_pattern(names)
        if pattern and not node.get("properties"):
            node["patternProperties"] = {pattern: values}
            node["additionalProperties"] = False

    def _relax_key_patterns(self, node: dict[str, Any]) -> None:
        """Without its patterns, a key that is not named may have any of the values that some key could have."""
        patterns = node.get("patternProperties")
        if patterns and problem_with({"type": "object", "patternProperties": dict.fromkeys(patterns, True)}):
            self.is_exact = False
            del node["patternProperties"]
            node["additionalProperties"] = {"anyOf": [*patterns.values(), node.get("additionalProperties", True)]}


def _key_pattern(names: dict[str, Any]) -> str | None:
    if "pattern" in names:
        return without_assertions(names["pattern"])
    if names.get("format") == "uuid":
        return _UUID
    if "minLength" in names or "maxLength" in names:
        return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None
