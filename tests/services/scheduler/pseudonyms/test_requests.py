"""Every part of a request that reaches the model gets its stand-ins."""

import asyncio
import re

import msgspec
import pytest
from pseudonyms import pseudonymiser

from midspan.services.scheduler.text.disguise import disguise
from midspan.shared.protocol.jobs import Request

SCHEMA = {
    "type": "object",
    "description": "About Adaeze Okafor",
    "properties": {
        "okafor": {"$ref": "#/$defs/Okafor"},
        "type": {"enum": ["Okafor", 4111111111111111, None], "default": "Okafor", "x-okafor": ["Okafor"]},
        "list": {"items": {"anyOf": [{"const": {"Okafor": "Okafor"}}, {"pattern": r"^\bOkafor\.[A-Z]{2}$"}]}},
    },
    "patternProperties": {"^Okafor": True},
    "required": ["okafor"],
    "$defs": {"Okafor": {"type": "string", "maxLength": 9}},
}
CALL = {"id": "okafor-1", "function": {"name": "call_okafor", "arguments": {"to": "Okafor", "card": 4111111111111111}}}
EVERYTHING = {
    "messages": [
        {"role": "system", "content": "Our client is Adaeze Okafor."},
        {"role": "Okafor", "content": "Hello", "name": "okafor"},
        {"role": "assistant", "content": None, "reasoning_content": "Okafor?", "tool_calls": [CALL]},
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": '"\\nokafor"'}}]},
        {"role": "tool", "content": '{"name": "OKAFOR"}', "tool_call_id": "okafor-1"},
    ],
    "prompt": "Okafor",
    "tools": [{"type": "function", "function": {"name": "call_okafor", "description": "Okafor", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "call_okafor"}},
    "chat_template_kwargs": {"documents": [{"title": "Okafor"}]},
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA, "description": "Okafor"}},
    "structured_outputs": {
        "json": SCHEMA,
        "regex": "Okafor|x",
        "choice": ["Okafor"],
        "grammar": 'start: "Okafor" /Okafor/',
    },
    "prediction": {"type": "content", "content": [{"text": "Oka"}, {"text": "for"}]},
}
NEVER_REACH_THE_MODEL = {"id", "model", "user", "cache_salt", "stop", "hide"}


def disguised(body):
    return asyncio.run(disguise(msgspec.convert(body, Request), pseudonymiser()))


def test_no_part_of_a_request_keeps_a_value_and_all_else_stays():
    result = disguised(EVERYTHING)
    sent = msgspec.json.encode(result.request).decode()
    assert not re.search("(?i)okafor|adaeze|4111111111111111", sent)
    whole = EVERYTHING | {"prediction": {"type": "content", "content": "Okafor"}}
    assert msgspec.json.decode(result.restorer.restored(sent), type=Request) == msgspec.convert(whole, Request)
    assert result.counts["card"] == 4


def test_an_answer_that_is_sent_back_reads_as_the_model_wrote_it():
    question = {"role": "user", "content": "Margaret Young lives at 412 Larkhill Road, London. Where is that?"}
    first = disguised({"messages": [question]})
    given_name, family, _, _, number, street, kind, town = re.findall(r"\w+", first.request.messages[0].content)[:8]
    written = f"{town} is home to {family}. {given_name} has number {number}, on {street} {kind}."
    answer = first.restorer.restored(written)
    assert answer == "London is home to Young. Margaret has number 412, on Larkhill Road."
    second = disguised({"messages": [question, {"role": "assistant", "content": answer}]})
    assert [message.content for message in second.request.messages] == [first.request.messages[0].content, written]


def test_a_new_field_that_can_hold_text_must_be_covered():
    def holds_text(kind):
        return re.search("StrType|AnyType|StructType", repr(kind))

    fields = {field.name for field in msgspec.inspect.type_info(Request).fields if holds_text(field.type)}
    assert fields == EVERYTHING.keys() | NEVER_REACH_THE_MODEL


@pytest.mark.parametrize("name", ["Max", "Type", "Start"])
def test_a_name_that_is_a_keyword_too_leaves_the_syntax_alone(name):
    schema = {"type": "string", "maxLength": 20}
    outputs = {"json": schema, "grammar": f'{name.upper()}: "a"\nstart: {name.upper()}'}
    result = disguised({"prompt": f"Dear Mr {name} Okafor", "structured_outputs": outputs})
    assert result.counts and msgspec.to_builtins(result.request.structured_outputs) == outputs
