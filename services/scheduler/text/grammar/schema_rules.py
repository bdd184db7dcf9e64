"""Writes a schema as rules in llguidance's Lark.

llguidance's own `%json` holds strings and numbers. Objects and arrays are written here, since it fixes the order of
properties: a model that wrote a later one first would lose the optional ones before it. It also allows whitespace
everywhere or nowhere, and only the whitespace that models write leaves commas and colons to jump-forward.
"""

import contextlib
import json
from typing import Any

from llguidance import LLMatcher

from midspan.services.scheduler.text.grammar.schema_relaxation import (
    DISTINCT,
    Relaxation,
    is_unsatisfiable,
    problem_with,
)
from midspan.shared.json_schema.reader import (
    DEFINITIONS,
    NUMBER_KEYWORDS,
    STRING_KEYWORDS,
    Schema,
    SchemaError,
    read_schema,
    types_of,
)

MAX_INDENT = 80
MAX_FLAGS = 64
"""The bits in a rule's parameter."""
SPACE = rf"[ ]|\r?\n[ \t]{{0,{MAX_INDENT}}}"
SPACE_ON_ONE_LINE = "[ ]"

_SCALAR_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "json_allow_general_unicode_escapes": True,
}
_MEMBER_KEYWORDS = ({"properties", "patternProperties", "additionalProperties"}, {"prefixItems", "items"})
"""The keywords of each set depend on each other, so two schemas that both have some cannot simply be joined."""


def terminals(space: str) -> str:
    """What the rules of every schema in a grammar share."""
    return "\n".join(
        [
            f"SPACE: /{space}/",
            'COMMA: "," SPACE?',
            "COLON: /: ?/",
            r'KEY: /"([^"\\\x00-\x1F\x7F]|\\["\\\/bfnrt]|\\u[0-9a-cA-CeEfF][0-9a-fA-F]{3})*"/',
        ]
    )


def rules_of(schema: dict[str, Any], name: str, space: str) -> tuple[str, bool]:
    """Rules that begin at `name`, and whether they allow only what fits the schema."""
    read = read_schema(schema)
    for keeps_combined in (True, False):
        relaxation = Relaxation(read, keeps_combined)
        relaxed = relaxation.schema
        with contextlib.suppress(_NeedsIntersection):
            rules = _Writer(relaxed["$defs"], name).write(relaxed["$ref"])
            if _compiles(rules, name, space):
                return rules, relaxation.is_exact
        whole = _with_options(relaxed["$defs"]["0"] | {"$defs": relaxed["$defs"]}, space)
        problem = problem_with(whole)
        if not problem:
            return f"{name}: %json {json.dumps(whole)}", False
        # llguidance also says this of a definition that only an optional property uses.
        if is_unsatisfiable(problem) and "while processing" not in problem:
            raise SchemaError("$", " ".join(problem.split()))
    return f"{name}: %json {json.dumps(_with_options({'type': types_of(schema)}, space))}", False


def _with_options(schema: dict[str, Any], space: str) -> dict[str, Any]:
    options = {"whitespace_pattern": space, "json_allow_general_unicode_escapes": True}
    return schema | {"x-guidance": options}


def _compiles(rules: str, name: str, space: str) -> bool:
    failed, _ = LLMatcher.validate_grammar_with_warnings(f"start: {name}\n{rules}\n{terminals(space)}")
    return not failed


class _NeedsIntersection(Exception):
    """Several schemas bear on one object or array. `%json` works that out, so it gets the whole schema."""


def _quoted(text: str) -> str:
    """A terminal for the text as a JSON string."""
    return json.dumps(json.dumps(text, ensure_ascii=False), ensure_ascii=False).replace("\x7f", r"\\u007f")


def _repeated(rule: str, min_count: int, max_count: int | None) -> str:
    if max_count == 0:
        return ""
    upper_bound = "" if max_count is None else max_count
    return f"(COMMA {rule}){{{max(min_count, 0)},{upper_bound}}}"


def _bracketed(opening: str, inner: str, closing: str, may_be_empty: bool) -> str:
    quantifier = "?" if may_be_empty else ""
    return f'"{opening}" SPACE? ({inner} SPACE?){quantifier} "{closing}"'


def _joined(one: Schema, other: Schema) -> Schema:
    """One schema that says what both do."""
    if one is False or other is False:
        return False
    if one is True or other is True:
        return other if one is True else one
    if any(json.dumps(one[keyword]) != json.dumps(other[keyword]) for keyword in one.keys() & other.keys()):
        raise _NeedsIntersection
    if any(keywords & one.keys() and keywords & other.keys() for keywords in _MEMBER_KEYWORDS):
        raise _NeedsIntersection
    return other | one


class _Writer:
    """Each method returns Lark for a value, or raises SchemaError if no value fits."""

    def __init__(self, definitions: dict[str, Schema], name: str) -> None:
        self._definitions = definitions
        self._name = name
        self._lines: list[str] = []
        self._rules: dict[str, str] = {}
        self._count = 0

    def write(self, reference: str) -> str:
        root = self._rule({"$ref": reference}, "$")
        return "\n".join([f"{self._name}: {root}", *self._lines])

    def _new_name(self) -> str:
        self._count += 1
        return f"{self._name}_{self._count}"

    def _add(self, body: str) -> str:
        name = self._new_name()
        self._lines.append(f"{name}: {body}")
        return name

    def _rule(self, node: Schema, path: str) -> str:
        """A schema that comes again, as within itself, has the same rule."""
        if node is False:
            raise SchemaError(path, "the schema allows no value")
        node = {} if node is True else node
        key = json.dumps(node)
        if key not in self._rules:
            name = self._new_name()
            self._rules[key] = name
            try:
                body = self._body(node, path)
            except SchemaError:
                del self._rules[key]
                raise
            self._lines.append(f"{name}: {body}")
        return self._rules[key]

    def _rule_if_any(self, node: Schema, path: str) -> str | None:
        try:
            return self._rule(node, path)
        except SchemaError:
            return None

    def _target(self, reference: str) -> Schema:
        return self._definitions[reference.removeprefix(DEFINITIONS)]

    def _body(self, node: dict[str, Any], path: str) -> str:
        types = types_of(node)
        scalars = [name for name in types if name not in ("object", "array")]
        if scalars == types and not problem_with(node):
            return self._scalar(node, path)
        rest = dict(node)
        if "$ref" in node:
            target = self._target(rest.pop("$ref"))
            return self._rule(_joined(rest, target), path)
        if "allOf" in node:
            parts = rest.pop("allOf")
            joined: Schema = rest
            for part in parts:
                joined = _joined(joined, part)
            return self._rule(joined, path)
        if "anyOf" in node:
            options = rest.pop("anyOf")
            return self._either([_joined(rest, option) for option in options], path)
        if "const" in node or "enum" in node:
            return self._scalar(node, path)
        if types == ["object"]:
            return self._object(node, path)
        if types == ["array"]:
            return self._array(node, path)
        keywords = {keyword: node[keyword] for keyword in STRING_KEYWORDS + NUMBER_KEYWORDS if keyword in node}
        if scalars == types:
            return self._scalar({"type": types} | keywords, path)
        options = [node | {"type": name} for name in types if name not in scalars]
        if scalars:
            options.append({"type": scalars} | keywords)
        return self._either(options, path)

    def _either(self, options: list[Schema], path: str) -> str:
        rules = [self._rule_if_any(option, path) for option in options]
        if not any(rules):
            return self._rule(options[0], path)  # This raises, with the reason.
        return " | ".join(filter(None, rules))

    def _scalar(self, node: dict[str, Any], path: str) -> str:
        leaf = node | {"x-guidance": _SCALAR_OPTIONS}
        problem = problem_with(leaf)
        if is_unsatisfiable(problem):
            raise SchemaError(path, " ".join(problem.split()))
        if problem:
            raise _NeedsIntersection
        return f"%json {json.dumps(leaf)}"

    def _array(self, node: dict[str, Any], path: str) -> str:
        min_count = int(node.get("minItems", 0))
        max_count = int(node["maxItems"]) if "maxItems" in node else None
        prefix = node.get("prefixItems", [])
        items = node.get("items", True)
        if min_count > len(prefix):
            self._rule(items, f"{path}[*]")
        rules = [self._rule_if_any(one, f"{path}[*]") for one in [*prefix, items]]
        if None in rules:
            first_impossible = rules.index(None)
            max_count = first_impossible if max_count is None else min(max_count, first_impossible)
        if max_count is not None and min_count > max_count:
            raise SchemaError(path, f"minItems is {min_count}, and there can be at most {max_count}")
        if max_count == 0:
            return '"[" SPACE? "]"'
        values = self._enum_of(items) if node.get(DISTINCT) and not prefix else []
        if values and min_count <= len(values) <= MAX_FLAGS:
            inner = self._distinct(values, min_count, max_count, path)
        else:
            inner = self._items(rules[:-1], rules[-1], min_count, max_count)
        return _bracketed("[", inner, "]", may_be_empty=not min_count)

    def _items(self, prefix: list[str | None], rest: str | None, min_count: int, max_count: int | None) -> str:
        """Takes the rules of the leading items, and of all later ones. One that is None lies beyond `max_count`."""
        leading = prefix[:max_count] or [rest]
        more = None if max_count is None else max_count - len(leading)
        tail = _repeated(str(rest), min_count - len(leading), more)
        for index in range(len(leading) - 1, 0, -1):
            tail = self._add(f"COMMA {leading[index]} {tail}")
            if index >= min_count:
                tail += "?"
        return f"{leading[0]} {tail}"

    def _enum_of(self, node: Schema) -> list[str]:
        """The strings of a schema that only lists some."""
        if isinstance(node, dict) and node.keys() == {"$ref"}:
            node = self._target(node["$ref"])
        if isinstance(node, bool) or not node.keys() <= {"type", "enum"} or "string" not in types_of(node):
            return []
        values = node.get("enum", [])
        return list(dict.fromkeys(values)) if all(isinstance(value, str) for value in values) else []

    def _distinct(self, values: list[str], min_count: int, max_count: int | None, path: str) -> str:
        """The parameter has a bit for each value that has been written."""
        item = self._new_name()
        after = self._new_name()
        max_count = len(values) if max_count is None else min(max_count, len(values))
        options = [
            f"{self._rule({'const': value}, path)} {after}::set_bit({bit}) %if bit_clear({bit})"
            for bit, value in enumerate(values)
        ]
        self._lines.append(f"{item}::_: " + "\n | ".join(options))
        self._lines.append(f'{after}::_: "" %if bit_count_ge(_, {min_count})')
        self._lines.append(f" | COMMA {item}::_ %if bit_count_lt(_, {max_count})")
        return f"{item}::0x0"

    def _object(self, node: dict[str, Any], path: str) -> str:
        required = node.get("required", [])
        others = node.get("additionalProperties", True)
        properties = node.get("properties", {})
        properties = properties | {name: others for name in required if name not in properties}
        if not properties:
            return self._map(node, path)
        if node.keys() & {"patternProperties", "minProperties", "maxProperties"}:
            raise _NeedsIntersection
        members = []
        for name, schema in properties.items():
            rule_for = self._rule if name in required else self._rule_if_any
            if rule := rule_for(schema, f"{path}.{name}"):
                members.append((f"{_quoted(name)} COLON {rule}", name in required))
        other = None
        if rule := self._rule_if_any(others, f"{path}.*"):
            key = self._new_name().upper()
            self._lines.append(f"{key}: KEY & ~({' | '.join(map(_quoted, properties))})")
            other = self._add(f"{key} COLON {rule}")
        if not members:
            inner = f"{other} (COMMA {other})*" if other else '""'
        elif all(is_required for _, is_required in members):
            inner = " COMMA ".join(member for member, _ in members)
            if other:
                inner += f" (COMMA {other})*"
        else:
            inner = self._members(members, other)
        return _bracketed("{", inner, "}", may_be_empty=not required)

    def _members(self, members: list[tuple[str, bool]], other: str | None) -> str:
        """Required members keep their order, optional ones go anywhere, and other keys follow the last required one.

        The parameter has a bit for each member that has been written.
        """
        if len(members) > MAX_FLAGS:
            raise _NeedsIntersection
        member = self._new_name()
        after = self._new_name()
        end = self._new_name()
        options = []
        required_so_far = "true"
        for bit, (text, is_required) in enumerate(members):
            condition = f"and(bit_clear({bit}), {required_so_far})" if is_required else f"bit_clear({bit})"
            options.append(f"{self._add(text)} {after}::set_bit({bit}) %if {condition}")
            if is_required:
                required_so_far = f"bit_set({bit})"
        self._lines.append(f"{member}::_: " + "\n | ".join(options))
        self._lines.append(f'{end}::_: "" %if {required_so_far}')
        self._lines.append(f" | COMMA {member}::_ %if not(is_ones([0:{len(members)}]))")
        self._lines.append(f"{after}::_: {end}::_")
        if other is None:
            return f"{member}::0x0"
        others = self._new_name()
        self._lines.append(f" | COMMA {others} {end}::_ %if {required_so_far}")
        self._lines.append(f"{others}: {other} (COMMA {other})*")
        return f"({member}::0x0 | {others} {end}::0x0)" if required_so_far == "true" else f"{member}::0x0"

    def _map(self, node: dict[str, Any], path: str) -> str:
        """An object with no named properties."""
        min_count = int(node.get("minProperties", 0))
        max_count = int(node["maxProperties"]) if "maxProperties" in node else None
        keys: dict[str, Any] = {"type": "string"}
        values = node.get("additionalProperties", True)
        if patterns := node.get("patternProperties"):
            if len(patterns) > 1 or values is not False:
                raise _NeedsIntersection
            ((pattern, values),) = patterns.items()
            keys["pattern"] = pattern
        if max_count is not None and min_count > max_count:
            raise SchemaError(path, f"minProperties is {min_count}, and maxProperties is {max_count}")
        rule_for = self._rule if min_count else self._rule_if_any
        key = rule_for(keys, path)
        value = rule_for(values, f"{path}.*")
        if max_count == 0 or not key or not value:
            return '"{" SPACE? "}"'
        member = self._add(f"{key} COLON {value}")
        more = _repeated(member, min_count - 1, None if max_count is None else max_count - 1)
        return _bracketed("{", f"{member} {more}", "}", may_be_empty=not min_count)
