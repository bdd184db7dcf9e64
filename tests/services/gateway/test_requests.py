"""What each field of a body does to the job."""

import json

import pytest

from midspan import MidspanError
from midspan.services.gateway.anthropic.messages import Messages
from midspan.services.gateway.dialect import field_of
from midspan.services.gateway.openai.chat import Chat
from midspan.services.gateway.openai.completions import Completions
from midspan.shared.protocol.jobs import Message

HI = {"role": "user", "content": "Hi"}
BODIES = {Chat: {"messages": [HI]}, Completions: {"prompt": "Hi"}, Messages: {"messages": [HI], "max_tokens": 9}}
TOOL = {"name": "look", "input_schema": {"type": "object"}}


def jobs(dialect, **fields):
    return dialect(json.dumps(BODIES[dialect] | fields).encode()).jobs


def job(dialect, **fields):
    (only,) = jobs(dialect, **fields)
    return only


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        *((dialect, {name: "7"}) for dialect in (Chat, Completions) for name in ("user", "safety_identifier")),
        (Messages, {"metadata": {"user_id": "7"}}),
        (Messages, {"metadata": {"user_id": 7}}),
        (Chat, {"user": 7}),
    ],
)
def test_every_route_names_the_end_user_and_takes_a_salt(dialect, fields):
    made = job(dialect, cache_salt="salt", **fields)
    assert (made["user"], made["cache_salt"]) == ("7", "salt")


def test_each_of_openais_names_keeps_the_prefix_cache_apart():
    names = {"user": "a", "safety_identifier": "b", "prompt_cache_key": "c", "cache_salt": "d"}
    made = [job(Chat, **names), *(job(Chat, **names | {name: "other"}) for name in names)]
    assert len({(one["user"], one["cache_salt"]) for one in made}) == len(made)


def test_the_prompts_of_one_request_are_one_group():
    first, second = ([one["id"].split("/") for one in jobs(Completions, prompt=["a", "b"])] for _ in range(2))
    assert first == [[first[0][0], "0"], [first[0][0], "1"]] and first[0][0] != second[0][0]


def test_claude_codes_billing_header_is_dropped():
    system = [text("x-anthropic-billing-header: cc_version=2.1; cch=5f3a;"), text("Be brief.")]
    expected = [Message("system", "Be brief."), Message("user", "Hi")]
    assert job(Messages, system=system)["messages"] == expected
    assert job(Messages, system=system[:1])["messages"] == expected[1:]
    assert job(Chat, messages=[{"role": "system", "content": system}, HI])["messages"] == expected


def test_openais_fields_take_effect():
    said = {"role": "assistant", "content": None, "refusal": "No.", "reasoning": "Hm"}
    said |= {"audio": None, "function_call": None, "annotations": [], "provider_specific_fields": {"refusal": None}}
    limits = {"max_tokens": 3, "max_completion_tokens": 5}
    made = job(Chat, messages=[HI, said, HI], verbosity="low", reasoning_effort="high", **limits)
    assert made["messages"][0] == Message("system", "Keep your answers brief.")
    assert made["messages"][2] == Message("assistant", "No.", reasoning_content="Hm")
    assert made["chat_template_kwargs"] == {"enable_thinking": True, "reasoning_effort": "high"}
    assert made["max_tokens"] == 3


def test_anthropics_fields_take_effect():
    failed = {"type": "tool_result", "tool_use_id": "a", "content": "No file", "is_error": True}
    made = job(
        Messages,
        messages=[{"role": "user", "content": [failed | {"cache_control": {"type": "ephemeral"}}]}],
        tools=[TOOL | {"strict": True, "input_examples": [{"key": 1}]}],
        output_config={"effort": "low"},
        thinking={"type": "enabled", "budget_tokens": 2048},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    assert made["messages"] == [Message("tool", "Error: No file", tool_call_id="a")]
    assert made["tools"][0].function.strict and '{"key":1}' in made["tools"][0].function.description
    assert made["chat_template_kwargs"] == {"enable_thinking": True, "reasoning_effort": "low"}


@pytest.mark.parametrize(
    ("dialect", "fields", "name"),
    [
        (Chat, {"messages": [HI | {"function_call": {"name": "a"}}]}, "messages[0].function_call"),
        (Chat, {"messages": [HI, {"role": "assistant", "audio": {"id": "a"}}]}, "messages[1].audio"),
        (Chat, {"messages": [HI | {"images": ["a"]}]}, "messages[0].images"),
        (Chat, {"messages": [HI | {"content": [{"type": "text", "txt": "a"}]}]}, "messages[0].content[0].txt"),
        (Chat, {"reasoning_effort": "off"}, "reasoning_effort"),
        (Chat, {"verbosity": ["low"]}, "verbosity"),
        (Messages, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        (Messages, {"tools": [TOOL | {"allowed_callers": ["code"]}]}, "tools[0].allowed_callers"),
        (Messages, {"tools": [TOOL], "tool_choice": {"type": "auto", "name": "look"}}, "tool_choice.name"),
        (Messages, {"messages": [HI | {"content": [{"type": "thinking"}]}]}, "messages[0].content"),
        (Messages, {"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        (Messages, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        (Messages, {"container": "a"}, "container"),
    ],
)
def test_a_field_that_would_have_no_effect_is_refused_by_name(dialect, fields, name):
    with pytest.raises(MidspanError) as caught:
        job(dialect, **fields)
    assert (caught.value.code, field_of(caught.value)) == ("invalid_request", name)
