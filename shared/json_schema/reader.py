"""Reads a JSON Schema of any draft into one form: draft 2020-12, with no annotations and one flat table of `$defs`."""

from typing import Any, TypeAlias

import jsonschema_rs
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from midspan.shared.json_schema.patterns import in_strict_syntax

Schema: TypeAlias = dict[str, Any] | bool
Resolver: TypeAlias = Any
"""What `Registry.resolver_with_root` returns. referencing has no public name for its class."""

DEFINITIONS = "#/$defs/"
STRING_KEYWORDS = ("minLength", "maxLength", "format", "pattern")
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS_OF_TYPE = {
    "string": STRING_KEYWORDS,
    "number": NUMBER_KEYWORDS,
    "integer": NUMBER_KEYWORDS,
    "array": ("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    "object": ("required", "minProperties", "maxProperties", "dependentRequired"),
}
_SCHEMA_KEYWORDS = (
    *("items", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("not", "if", "then", "else"),
)
_LIST_KEYWORDS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")
_PATH_STEPS = {"items": "[*]", "additionalProperties": ".*"}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")

_HEX = "[0-9a-fA-F]"
FORMAT_PATTERNS = {
    f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
    for version in range(1, 9)
}
"""Formats that Pydantic writes, and that JSON Schema does not define."""
FORMAT_PATTERNS["base64"] = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"

# The process that runs a validator has limits of its own, on time and memory.
_PATTERN_OPTIONS = jsonschema_rs.FancyRegexOptions(backtrack_limit=2**62, size_limit=256 << 20)


class SchemaError(ValueError):
    """The schema is wrong, or no value fits it."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"at {path}: {problem}")


def validator_of(schema: Schema, mask: str | None = None) -> jsonschema_rs.Draft202012Validator:
    return jsonschema_rs.Draft202012Validator(
        schema, validate_formats=True, offline=True, mask=mask, pattern_options=_PATTERN_OPTIONS
    )


def read_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The root is the definition named "0". A `$ref` is looked up in the schema alone, and never fetched."""
    draft = specification_with(str(schema.get("$schema")), default=DRAFT202012)
    reader = _Reader()
    registry: Registry[Any] = Registry()
    try:
        resolver = registry.resolver_with_root(draft.create_resource(schema))
    except (AttributeError, TypeError):
        raise SchemaError("$", "its id is not a string") from None
    root = reader.define(schema, resolver, "$")
    return {"$ref": root, "$defs": reader.definitions}


class _Reader:
    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}
        self._names: dict[int, str] = {}

    def define(self, node: Any, resolver: Resolver, path: str) -> str:
        if id(node) not in self._names:
            name = str(len(self._names))
            self._names[id(node)] = name
            self.definitions[name] = self._read(node, resolver, path)
        return DEFINITIONS + self._names[id(node)]

    def _read_inner(self, node: Any, resolver: Resolver, path: str) -> Schema:
        if isinstance(node, dict) and isinstance(node.get("$id"), str):
            resolver = resolver.in_subresource(DRAFT202012.create_resource(node))
        return self._read(node, resolver, path)

    def _read(self, node: Any, resolver: Resolver, path: str) -> Schema:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            raise SchemaError(path, "a schema must be an object or a boolean")
        node = _in_latest_draft(node)
        read = _assertions(node, path)
        for keyword, value in node.items():
            if keyword in _REFERENCES:
                read["$ref"] = self._follow(value, resolver, path)
            elif keyword in _SCHEMA_KEYWORDS:
                read[keyword] = self._read_inner(value, resolver, path + _PATH_STEPS.get(keyword, ""))
            elif keyword in _LIST_KEYWORDS:
                if not isinstance(value, list):
                    raise SchemaError(path, f"{keyword} must be a list")
                if value:
                    read[keyword] = [self._read_inner(one, resolver, path) for one in value]
                elif keyword in ("anyOf", "oneOf"):
                    read[keyword] = [False]  # With no options, no value fits.
            elif keyword in _MAP_KEYWORDS:
                if not isinstance(value, dict):
                    raise SchemaError(path, f"{keyword} must be an object")
                read[keyword] = {}
                for name, one in value.items():
                    key = _pattern(name, path) if keyword == "patternProperties" else name
                    read[keyword][key] = self._read_inner(one, resolver, f"{path}.{name}")
        return read

    def _follow(self, reference: Any, resolver: Resolver, path: str) -> str:
        try:
            resolved = resolver.lookup(reference)
        except (Unresolvable, AttributeError, TypeError, ValueError):
            raise SchemaError(path, f"the $ref {reference!r} is not in the schema, and nothing is fetched") from None
        return self.define(resolved.contents, resolved.resolver, path)


def _in_latest_draft(node: dict[str, Any]) -> dict[str, Any]:
    """Generators often name one draft and write another, so each old form is known by its shape."""
    # Typed clients write null for a keyword that is not set.
    node = {keyword: value for keyword, value in node.items() if value is not None or keyword == "const"}
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node["items"]
        node["items"] = node.get("additionalItems", True)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool):
            is_exclusive = node.pop(exclusive)
            if is_exclusive and bound in node:
                node[exclusive] = node.pop(bound)
    if isinstance(node.get("dependencies"), dict):
        for name, needs in node["dependencies"].items():
            keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            node[keyword] = node.get(keyword, {}) | {name: needs}
    return node


def types_of(node: dict[str, Any]) -> list[str]:
    named = node.get("type", ["object", "array", "string", "number", "boolean", "null"])
    return named if isinstance(named, list) else [named]


def _assertions(node: dict[str, Any], path: str) -> dict[str, Any]:
    """The keywords that hold no other schema, and that bear on the node's types."""
    keywords = ["type", "const", "enum"]
    for name in types_of(node):
        keywords += _KEYWORDS_OF_TYPE.get(str(name), ())
    own = {keyword: node[keyword] for keyword in keywords if keyword in node}
    for keyword in ("type", "required"):
        if isinstance(own.get(keyword), list) and all(isinstance(name, str) for name in own[keyword]):
            own[keyword] = list(dict.fromkeys(own[keyword]))
    if str(own.get("format")) in FORMAT_PATTERNS:
        own.setdefault("pattern", FORMAT_PATTERNS[own.pop("format")])
    if isinstance(own.get("pattern"), str):
        own["pattern"] = _pattern(own["pattern"], path)
    try:
        validator_of(own)
    except jsonschema_rs.ValidationError as error:
        keyword = str(error.instance_path[0]) if error.instance_path else "a keyword"
        raise SchemaError(path, f"{keyword} cannot be {error.instance!r}") from None
    return own


def _pattern(pattern: str, path: str) -> str:
    for spelling in (pattern, in_strict_syntax(pattern)):
        try:
            validator_of({"pattern": spelling})
        except jsonschema_rs.ValidationError:
            continue
        return spelling
    raise SchemaError(path, f"the pattern {pattern!r} is not a regular expression")
