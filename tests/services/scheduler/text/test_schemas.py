"""Schemas as real generators write them, and random ones, against Pydantic and the `jsonschema` package."""

import asyncio
import datetime
import decimal
import enum
import functools
import http.server
import ipaddress
import json
import pathlib
import random
import threading
import time
from typing import Annotated, Any, Literal

import jsonschema
import msgspec
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field

from midspan import MidspanError
from midspan.services.scheduler.text.formats.registry import DEFAULT_TOOL_FORMAT, tool_formats
from midspan.services.scheduler.text.grammar.answer_check import AnswerCheck
from midspan.services.scheduler.text.grammar.constraint import constraint_of
from midspan.shared.json_schema.validation import check_json, find_violation
from midspan.shared.protocol.jobs import Choice, Request
from midspan.shared.protocol.messages import Grammar

LAYOUT = DEFAULT_TOOL_FORMAT.layout
BYTES = LLTokenizer("byte")
UUID = "123e4567-e89b-42d3-a456-426614174000"


def request_of(**fields):
    return msgspec.convert(fields, Request)


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def constraint(schema, **fields):
    return constraint_of(request_of(structured_outputs={"json": schema}, **fields), LAYOUT, {})


@functools.lru_cache(1)
def matcher_at_start(source):
    matcher = LLMatcher(BYTES, source, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(held, text):
    matcher = matcher_at_start(held.source).deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def passes(held, schema, value):
    """Whether the value could be returned as a valid answer."""
    text = json.dumps(value, ensure_ascii=False)
    return allows(held, text) and not (held.checked and find_violation(schema, text))


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: set[str]


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []
    parent: "Tree | None" = None


@pytest.mark.parametrize(
    ("annotation", "right", "wrong"),
    [
        (decimal.Decimal, "-12.50", True),
        (Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)], "123.45", None),
        (pathlib.Path, "/tmp/a b", 1),
        (pydantic.UUID4, UUID, UUID.replace("-42", "-12")),
        (pydantic.SecretStr, "hunter2", None),
        (bytes, "abc", []),
        (pydantic.Base64Bytes, "YWI=", "YWI"),
        (set[int], [2, 1], [1, 1]),
        (frozenset[Colour], ["blue", "red"], ["red", "red"]),
        (tuple[int, str], [1, "a"], [1, "a", 2]),
        (tuple[()], [], [1]),
        (dict[Colour, int], {"blue": 1, "red": 2}, {"green": 1}),
        (dict[Annotated[str, Field(max_length=2)], int], {"ab": 1}, {"abc": 1}),
        (dict[Annotated[str, Field(pattern="^a")], int], {"ab": 1}, {"ab": "x"}),
        (dict[pydantic.UUID4, bool], {UUID: True}, {"a": True}),
        (Annotated[dict[str, Any], Field(min_length=1, max_length=2)], {"a": [{"b": None}]}, {}),
        (datetime.datetime, "2024-02-29T10:00:00Z", "2023-02-29T10:00:00Z"),
        (datetime.date, "2024-02-29", "2023-02-29"),
        (datetime.timedelta, "P3DT4H", "3 days"),
        (pydantic.HttpUrl, "https://example.com/a?b=c", "no address"),
        (ipaddress.IPv4Network, "10.0.0.0/8", 10),
        (pydantic.IPvAnyAddress, "::1", {}),
        (Annotated[float, Field(gt=0, multiple_of=0.01)], 19.9, 19.999),
        (Annotated[float, Field(ge=-1e300, le=1e300)], 2.5, "a"),
        (Annotated[int, Field(ge=0, le=100, multiple_of=5)], 35, 36),
        (Literal["a", 1, None], None, "b"),
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "tricks": ["sit"]}, {"kind": "dog"}),
        (Tree, {"name": "a", "parent": {"name": "b"}, "children": [{"name": "c"}]}, {"children": []}),
        (dict[str, pydantic.JsonValue], {"a": [1, {"b": "c"}]}, 1),
    ],
    ids=str,
)
def test_pydantics_types_are_served_as_a_format_and_as_a_tool(annotation, right, wrong):
    model = pydantic.create_model("Model", value=(annotation, ...))
    schema, text = model.model_json_schema(), json.dumps({"value": right})
    model.model_validate_json(text)
    assert passes(constraint(schema), schema, {"value": right})
    assert not passes(constraint(schema), schema, {"value": wrong})
    calls = constraint_of(request_of(tools=[tool("a", None), tool("b", schema)], tool_choice="required"), LAYOUT, {})
    assert allows(calls, LAYOUT.write([("b", text)])) and allows(calls, LAYOUT.write([("a", "{}")]))


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"type": "string", "pattern": r"^(?=.*[A-Z])(?!.*\s)(?<!x).{3,}$"}, "abC", "abc"),
        ({"type": "string", "pattern": r"^(a|b)\1$"}, "bb", "ab"),
        ({"type": "string", "pattern": r"\bcat\b"}, "a cat", "cats"),
        ({"type": "string", "pattern": r"^[\w-.]+[[\]]{a}[^]$"}, "a-.[{a}\n", "+[{a}x"),
        ({"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "z$"}]}, "abz", "ab"),
        ({"type": "string", "required": True, "format": None}, "a", 1),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 0.5, 0),
        ({"type": "array", "items": [{"type": "string"}], "additionalItems": {"type": "null"}}, ["a", None], ["a", 1]),
        ({"type": "object", "propertyNames": {"pattern": "^(?!_)."}}, {"a": 1}, {"_a": 1}),
        ({"patternProperties": {"^(?!a)": {"type": "null"}}, "additionalProperties": False}, {"b": None}, {"a": None}),
        ({"properties": {"a": {"type": "null"}, "b": {"$ref": "#/properties/a"}}}, {"b": None}, {"b": 1}),
        ({"$defs": {"a": {"$anchor": "x", "type": "null"}}, "items": {"$ref": "#x"}}, [None], [1]),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"not": {"type": "array", "uniqueItems": True}}, [1, 1], [1, 2]),
        ({"oneOf": [{"pattern": "^(?=a)"}, {"pattern": "^(?!a)|b"}], "type": "string"}, "a", "ab"),
        ({"not": {"type": "string"}, "x-guidance": {"lenient": True}}, 1, "a"),
    ],
    ids=lambda value: json.dumps(value)[:50],
)
def test_what_zod_and_older_drafts_write_is_served(schema, right, wrong):
    held = constraint(schema)
    assert passes(held, schema, right) and not passes(held, schema, wrong)


def test_the_grammar_still_holds_the_rest_of_a_pattern_with_a_lookahead():
    held = constraint({"type": "string", "pattern": r"^(?!0(a|[)]))\d+$"})
    assert allows(held, '"12"') and not allows(held, '"12 euros"')


def random_schema(chance, depth):
    def inner():
        return random_schema(chance, depth - 1)

    leaves = [
        *({"type": name} for name in ("string", "integer", "null", "array", "object")),
        *({"enum": ["a", "b"]}, {"const": 1}, {"minimum": 1}, {"maxLength": 1}, {"pattern": "^(?!a)"}),
        *({"uniqueItems": True}, {"minItems": 1}, {"maxItems": 1}, {"required": ["a"]}, {"minProperties": 1}),
        *({"propertyNames": {"enum": ["b"]}}, {"propertyNames": {"pattern": "a"}}, {"items": {"$ref": "#"}}, {}),
    ]
    branches = [
        lambda: {chance.choice(["not", "items", "contains", "additionalProperties"]): inner()},
        lambda: {chance.choice(["anyOf", "oneOf", "allOf", "prefixItems"]): [inner(), inner()]},
        lambda: {"properties": {"a": inner(), "b": chance.choice([inner(), False])}},
        lambda: {"patternProperties": {chance.choice(["^a", "^(?!a)"]): inner()}},
        lambda: {"additionalProperties": False},
        lambda: {"if": inner(), "then": inner()},
    ]
    schema = {}
    for _ in range(chance.randint(1, 3)):
        schema |= chance.choice(branches)() if depth and chance.random() < 0.6 else chance.choice(leaves)
    return schema


@pytest.mark.parametrize("seed", range(3))
def test_a_value_passes_exactly_if_it_fits_a_random_schema(seed):
    scalars = [None, 0, 1, "a", "b", "ab"]
    values = [*scalars, [], {}, [[]], [1, 1], [1, "a"], ["b", "a"], ["a", "a", None]]
    values += [wrapped for one in [*scalars, [1], {"a": 1}] for wrapped in ([one], {"a": one}, {"b": one})]
    chance = random.Random(seed)
    for _ in range(40):
        schema = random_schema(chance, 2)
        fitting = [value for value in values if jsonschema.Draft202012Validator(schema).is_valid(value)]
        try:
            held = constraint(schema)
        except MidspanError:
            assert not fitting, schema
        else:
            assert [value for value in values if passes(held, schema, value)] == fitting, schema


def test_whitespace_is_free_enough_for_any_usual_layout_and_bounded():
    value = {"a": [1, {"b": [], "c": "é"}]}
    for _ in range(8):
        value = {"a": [value]}
    for schema in ({"type": "object"}, {"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}):
        held = constraint(schema).after_prompt("")
        for layout in ({}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}):
            assert allows(held, json.dumps(value, **layout)) and allows(held, " \n" + json.dumps(value, **layout))
        assert allows(held, '{\r\n  "a": 1\r\n}')
        assert not any(allows(held, text) for text in ("\n\n\n{}", "{\n\n\n}", "{\n" + " " * 81 + "}", "{}\n"))


def test_a_stop_at_a_line_break_keeps_the_json_on_one_line():
    assert not allows(constraint({"type": "array"}, stop="\n"), "[\n1]")
    assert allows(constraint({"type": "array"}, stop=["\n\n", "\nUser:"]), "[\n1]")


@pytest.mark.parametrize("is_open", [False, True])
def test_optional_properties_go_anywhere_once_and_required_ones_keep_their_order(is_open):
    schema = {"properties": dict.fromkeys("abcd", True), "required": ["b", "d"], "additionalProperties": is_open}
    held = constraint(schema)

    def has(keys):
        return allows(held, "{" + ", ".join(f'"{key}": 1' for key in keys) + "}")

    assert all(map(has, ["abcd", "bd", "cbda", "bdca"])) and not any(map(has, ["db", "abad", "abc", "bdb", "xbd"]))
    assert has("bdxya") == is_open and not allows(held, '{"b": 1, "d": 1, }') and not held.checked


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ({"type": "text"}, "type cannot be 'text'"),
        ({"type": "string", "pattern": "(a"}, "not a regular expression"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "minimum"),
    ],
)
def test_a_wrong_schema_is_refused_with_its_tool_and_its_property(broken, cause):
    parameters = {"properties": {"when": broken}, "required": ["when"]}
    tools = [tool("fine", None), tool("odd", parameters)]
    with pytest.raises(MidspanError, match=rf"the tool 'odd', at \$\.when: .*{cause}"):
        constraint_of(request_of(tools=tools, tool_choice="required"), LAYOUT, {})
    named = {"type": "function", "function": {"name": "fine"}}
    assert allows(
        constraint_of(request_of(tools=tools, tool_choice=named), LAYOUT, {}),
        LAYOUT.write([("fine", "{}")]),
    )


def test_a_remote_ref_is_never_fetched():
    visits = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            visits.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}/a.json"
        try:
            with pytest.raises(MidspanError, match="nothing is fetched"):
                constraint({"not": {"$ref": address}})
            asyncio.run(check_json("it", {"$schema": address, "$id": address, "uniqueItems": True}, "[]"))
        finally:
            server.shutdown()
    assert not visits


@pytest.mark.parametrize("layout", [pytest.param(one.layout, id=one.name) for one in tool_formats()])
def test_every_call_is_checked_against_its_own_tool(layout):
    distinct = {"properties": {"tags": {"uniqueItems": True}}}
    request = request_of(tools=[tool("tag", {"properties": {}}), tool("tag_all", distinct)], tool_choice="required")

    def check(*calls, cut=None):
        answer_check = AnswerCheck(request, layout, Grammar("", [], jumps=True, checked=True))
        asyncio.run(answer_check.run(Choice(0, layout.write(calls)[:cut], [], "stop")))

    twice = '{\n  "tags": ["secret", "secret"]\n}'
    check(("tag", twice), ("tag_all", json.dumps({"tags": [layout.ending + layout.between]})))
    check(("tag", twice), ("tag_all", twice), cut=-len(layout.ending + layout.last) - 3)
    with pytest.raises(MidspanError, match=r"the call to 'tag_all' breaks its schema at \$\.tags") as error:
        check(("tag", "{}"), ("tag_all", "{}"), ("tag_all", twice))
    assert error.value.code == "invalid_output" and "secret" not in error.value.message


def test_a_catastrophic_pattern_is_given_up_without_holding_up_the_loop():
    schema = {"not": {"pattern": r"^((?=a)a+)+$"}}

    async def longest_pause():
        check = asyncio.create_task(check_json("it", schema, json.dumps("a" * 200 + "!")))
        longest = 0
        while not check.done():
            began = time.monotonic()
            await asyncio.sleep(0.01)
            longest = max(longest, time.monotonic() - began)
        assert "could not be checked" in check.exception().message
        await check_json("it", schema, '"b"')
        return longest

    assert asyncio.run(longest_pause()) < 1
