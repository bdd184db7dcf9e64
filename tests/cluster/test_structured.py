"""Structured output and jump-forward: real SmolLM2 in float32, checked by jsonschema and the tokenizer."""

import json
import re
import time

import anthropic
import jsonschema
import openai
import pytest
from checkpoints import SMOL
from processes import cluster, eventually, generate_together

from midspan import Client, MidspanError

BOOK = {
    "type": "object",
    "properties": {
        "title_of_the_book": {"type": "string", "maxLength": 24},
        "year_first_published": {"type": "integer", "minimum": 1000, "maximum": 2100},
        "kind": {"enum": ["novel", "poetry", "handbook"]},
        "tags": {"type": "array", "items": {"type": "string", "pattern": "^[a-zé]{2,8}$"}, "maxItems": 2},
    },
    "required": ["title_of_the_book", "year_first_published", "kind", "tags"],
    "additionalProperties": False,
}
QUESTION = [{"role": "user", "content": "Describe a book about the sea, in JSON."}]
ASK = {"messages": QUESTION, "response_format": {"type": "json_schema", "json_schema": {"name": "b", "schema": BOOK}}}


@pytest.fixture(scope="module")
def settings():
    with cluster(
        SMOL, gateway=True, dtype="float32", kv_cache_tokens=320, speculate="ngram", served_model_name="*"
    ) as running:
        yield running.settings


@pytest.fixture
def client(settings):
    with Client(settings.broker_url) as client:
        yield client
        eventually(lambda: (s := client.status())["kv_free_tokens"] == 320 and not s["running"] + s["waiting"], 20)


@pytest.mark.slow
def test_wild_sampling_validates_and_preemption_changes_no_token(settings, client, tokenizer):
    requests = [ASK | {"temperature": 3, "seed": seed, "cache_salt": str(seed)} for seed in range(5)]
    replies = generate_together(settings.broker_url, requests)
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), BOOK)
        assert (
            reply.choices[0].finish_reason == "stop"
            and reply.text == tokenizer.decode(reply.choices[0].token_ids).lstrip()
        )
    victim = max(range(5), key=lambda seed: replies[seed].stats.preemptions)
    assert replies[victim].stats.preemptions and client.generate(**requests[victim]).choices == replies[victim].choices


@pytest.mark.slow
def test_forced_text_takes_no_step_and_is_spelt_as_the_tokenizer_would(client, tokenizer):
    jumped, plain = (client.generate(**ASK, temperature=0, jump_forward=on) for on in (None, False))
    assert jumped.text == plain.text and jumped.choices[0].token_ids == [*tokenizer.encode(jumped.text).ids, 2]
    assert jumped.stats.forced_tokens >= 20 and jumped.stats.steps <= plain.stats.steps - 12
    deltas = list(client.stream(**ASK, temperature=0))
    assert [token for delta in deltas for token in delta.choices[0].token_ids] == jumped.choices[0].token_ids
    scored = client.generate(**ASK, temperature=0, logprobs=0)
    assert plain.stats.forced_tokens == 0 and scored.stats.forced_tokens == jumped.stats.forced_tokens
    assert len(scored.choices[0].logprobs) == scored.usage.completion_tokens and scored.text == plain.text


def test_a_token_that_was_computed_is_rolled_back_on_both_sites_when_forced_text_joins_it(client, tokenizer):
    pieces = {tokenizer.token_to_id(piece): 100 for piece in ("t", "h")}
    options = {"temperature": 0, "max_tokens": 8}
    reply = client.generate(
        "On\n", structured_outputs={"regex": "[tw][ho]e capital of [A-Za-z ]{40}"}, logit_bias=pieces | {}, **options
    )
    spelt = tokenizer.encode("the capital").ids
    assert reply.choices[0].token_ids[: len(spelt)] == spelt and tokenizer.token_to_id("t") not in spelt
    # Had the old token's KV stayed anywhere, the next block's cached logits would differ from a fresh prompt's.
    long = {"structured_outputs": {"regex": "[tw][ho]e( very){40} [a-z]{30}"}, "logit_bias": pieces, "max_tokens": 43}
    tokens = tokenizer.encode("On\n").ids + client.generate("On\n", temperature=0, **long).choices[0].token_ids
    cached, fresh = (
        client.generate(prompt_token_ids=tokens, max_tokens=1, temperature=0, logprobs=3, cache_salt=salt)
        for salt in (None, "new")
    )
    assert (cached.usage.cached_tokens, fresh.usage.cached_tokens) == (32, 0) and cached.choices == fresh.choices


def test_forced_text_respects_max_tokens_and_stop_strings(client):
    sentence = {"structured_outputs": {"choice": ["one two three four five six seven"]}}
    whole, short, stopped = (
        client.generate("Count:", **sentence, **more) for more in ({}, {"max_tokens": 3}, {"stop": "four"})
    )
    assert (whole.text, whole.stats.steps) == ("one two three four five six seven", 1)
    assert (short.text, short.usage.completion_tokens, short.choices[0].finish_reason) == ("one two three", 3, "length")
    assert (stopped.text, stopped.usage.completion_tokens) == ("one two three ", 4)
    endless = client.generate("a", structured_outputs={"regex": "( la){1000}"})
    assert (endless.usage.completion_tokens, endless.choices[0].finish_reason) == (319, "length")


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"regex": r"\d{3}-[äö]{2}"}, r"\d{3}-[äö]{2}"),
        ({"choice": ["yes", "yes indeed", '🙂 "no"\n']}, 'yes|yes indeed|🙂 "no"\n'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "a" [0-9] "b"'}, "a[0-9]b"),
    ],
)
def test_each_kind_of_grammar_holds_for_every_choice(client, wanted, pattern):
    reply = client.generate("Say:", structured_outputs=wanted, n=4, temperature=4, seed=1, min_tokens=30)
    assert all(re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop" for choice in reply.choices)


def schema(**keywords):
    return {"structured_outputs": {"json": keywords}}


def asking(question):
    return {"messages": [{"role": "user", "content": question}], "temperature": 0}


@pytest.mark.parametrize("jumps", [True, False])
def test_a_constraint_keeps_what_the_model_knows(client, jumps):
    items = {"items": {"type": "array", "items": {"type": "string"}}}
    held = schema(type="object", properties=items, required=["items"], additionalProperties=False)
    fruits = client.generate(**asking("List three fruits as JSON."), **held, jump_forward=jumps, max_tokens=60)
    assert {"apple", "banana"} <= {item.lower() for item in json.loads(fruits.text)["items"]}
    cities = {"structured_outputs": {"choice": ["Lisbon", "Madrid", "Oslo"]}, "stop": " "}
    assert client.generate("The capital of Spain is", **cities, temperature=0, jump_forward=jumps).text == "Madrid"
    literal = {"structured_outputs": {"choice": ["a<|im_end|>b"]}}
    assert client.generate(**asking("Hi"), **literal, jump_forward=jumps).text == "a<|im_end|>b"


def pair(*values):
    """No grammar holds `uniqueItems` here, and each item is forced."""
    tags = {"type": "array", "prefixItems": [{"const": one} for one in values], "minItems": 2, "maxItems": 2}
    properties = {"tags": tags | {"uniqueItems": True}}
    return {"type": "object", "properties": properties, "required": ["tags"], "additionalProperties": False}


def test_a_breach_is_never_passed_as_valid(client):
    good, bad = (asking("Two tags, as JSON.") | schema(**pair("a", second)) for second in "ba")
    assert [json.loads(choice.text) for choice in client.generate(**good, n=2).choices] == [{"tags": ["a", "b"]}] * 2
    assert [delta.choices[0].finish_reason for delta in client.stream(**good)][-1] == "stop"

    def streamed():
        for delta in client.stream(**bad):
            assert not delta.choices[0].finish_reason

    def stored():
        id, deadline = client.submit(**bad), time.monotonic() + 90
        while not client.result(id) and time.monotonic() < deadline:
            time.sleep(0.05)

    for ask in (lambda: client.generate(**bad, n=2), streamed, stored):
        with pytest.raises(MidspanError, match=r"breaks its schema at \$\.tags \(uniqueItems\)") as error:
            ask()
        assert error.value.code == "invalid_output"
    assert client.generate(**bad, max_tokens=6).choices[0].finish_reason == "length"
    assert client.generate(**bad, stop="]").choices[0].stop_reason == "]"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (schema(type="text"), "type"),
        (schema(type="integer", minimum=5, maximum=1), "minimum"),
        (schema(**{"$ref": "#/$defs/absent"}), "absent"),
        (schema(description="x" * 200_000), "the limit is 131072"),
        (schema(const=json.loads("[" * 300 + "]" * 300)), "Recursion|deep"),
        ({"structured_outputs": {"regex": "(a"}}, "the regex cannot be used"),
        ({"structured_outputs": {"grammar": "start: absent"}}, "absent"),
        ({"structured_outputs": {"grammar": "start: " + "(" * 50_000}}, "the grammar cannot be used"),
        (
            {"structured_outputs": {"grammar": "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(8000))}},
            "too deep",
        ),
        (schema(**{"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(3000)}}), "too deep"),
        ({"structured_outputs": {"grammar": "start: <|im_end|>"}}, "names a token"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one of"),
        ({"response_format": {"type": "json_schema"}}, "needs json_schema"),
        ({"tool_choice": "required"}, "tool_choice needs tools"),
        (schema(type="object") | {"beam_width": 2}, "beam_width cannot"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_grammar_is_refused_by_name(client, fields, cause):
    with pytest.raises(MidspanError, match=cause) as error:
        client.generate("a", max_tokens=4, **fields)
    assert error.value.code == "invalid_request"


def test_the_gateway_forces_a_format_or_a_call(settings):
    chat = openai.OpenAI(base_url=f"{settings.http_url}/v1", api_key="none", max_retries=0).chat.completions
    odd = [{"type": "function", "function": {"name": "tag", "parameters": pair("a", "a")}}]
    with pytest.raises(openai.UnprocessableEntityError, match="the call to 'tag' breaks its schema"):
        chat.create(model="m", messages=QUESTION, tools=odd, tool_choice="required", parallel_tool_calls=False)
    jsonschema.validate(json.loads(chat.create(model="m", **ASK, seed=1).choices[0].message.content), BOOK)
    loose = chat.create(model="m", messages=QUESTION, response_format={"type": "json_object"}, max_tokens=6)
    assert loose.choices[0].message.content.startswith("{")
    number = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
    tools = [{"type": "function", "function": one} for one in ({"name": "now"}, {"name": "pick", "parameters": number})]
    for choice, names in (("required", {"now", "pick"}), ({"type": "function", "function": {"name": "now"}}, {"now"})):
        (answer,) = chat.create(
            model="m", messages=QUESTION, tools=tools, tool_choice=choice, parallel_tool_calls=False
        ).choices
        (call,) = answer.message.tool_calls
        assert call.function.name in names and answer.finish_reason == "tool_calls" and answer.message.content is None
        jsonschema.validate(
            json.loads(call.function.arguments), number if call.function.name == "pick" else {"const": {}}
        )
    messages = anthropic.Anthropic(base_url=settings.http_url, api_key="none", max_retries=0).messages
    forced = {"tools": [{"name": "pick", "input_schema": number}], "tool_choice": {"type": "tool", "name": "pick"}}
    (use,) = messages.create(model="m", messages=QUESTION, max_tokens=60, **forced).content
    assert use.name == "pick" and use.input["n"] in (1, 2)
