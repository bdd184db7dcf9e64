"""Tool calls through the job API and both dialects, from a model that recites two of them."""

import json
import time

import anthropic
import openai
import pytest
from checkpoints import save_reciter
from processes import cluster

from midspan import Client, MidspanError

PIECES = [
    "One moment.\n<tool",
    '_call>\n{"name": "wea',
    'ther", "arguments": {"city": ',
    '"Bern"',
    '}}\n</tool_call>\n<tool_call>{"name": "clock", ',
    '"arguments": {}}</tool_call>',
]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
QUESTION = [{"role": "user", "content": "Weather?"}]
CHAT = {
    "model": "any",
    "messages": QUESTION,
    "tools": [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "clock")],
}
MESSAGE = CHAT | {"max_tokens": 20, "tools": [{"name": name, "input_schema": SCHEMA} for name in ("weather", "clock")]}
CALLS = [("weather", {"city": "Bern"}), ("clock", {})]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    model = save_reciter(tmp_path_factory.mktemp("reciter"), {"\n": PIECES})
    with cluster(model, gateway=True, unsplit=True, served_model_name="*") as running:
        yield running.settings


@pytest.fixture
def url(settings):
    return settings.http_url


@pytest.fixture
def client(settings):
    with Client(settings.broker_url) as client:
        yield client


@pytest.fixture
def chat(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0).chat.completions


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


JOB = {"messages": QUESTION, "tools": CHAT["tools"]}


def stored_result(client, **job):
    id = client.submit(**job)
    while not (reply := client.result(id)):
        time.sleep(0.05)
    return reply


WHOLE_REPLIES = {
    "plain": Client.generate,
    "stored": stored_result,
    "beams": lambda client, **job: client.generate(**job, beam_width=2, max_tokens=10),
}


@pytest.mark.parametrize("way", WHOLE_REPLIES)
def test_the_job_api_parses_calls_and_keeps_them_in_the_text(client, way):
    (choice,) = WHOLE_REPLIES[way](client, **JOB).choices
    assert (choice.text, choice.content, choice.finish_reason) == ("".join(PIECES), "One moment.", "stop")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in choice.tool_calls] == CALLS


@pytest.mark.parametrize("way", WHOLE_REPLIES)
def test_the_job_api_checks_strict_calls(client, way):
    def job(kind):
        function = {"name": "weather", "parameters": {"properties": {"city": {"type": kind}}}, "strict": True}
        return JOB | {"tools": [{"type": "function", "function": function}]}

    assert WHOLE_REPLIES[way](client, **job("string")).choices[0].finish_reason == "stop"
    with pytest.raises(MidspanError, match=r"'weather' .*\.city") as caught:
        WHOLE_REPLIES[way](client, **job("integer"))
    assert caught.value.code == "invalid_output"


def test_the_job_api_streams_arguments_as_they_are_written(client):
    choices = [delta.choices[0] for delta in client.stream(**JOB)]
    pieces = [call for choice in choices for call in choice.tool_calls or ()]
    assert [(call.index, call.function.name, call.function.arguments) for call in pieces] == [
        (0, "weather", '{"city": '),
        (0, None, '"Bern"'),
        (0, None, "}"),
        (1, "clock", "{}"),
    ]
    assert "".join(choice.text for choice in choices) == "".join(PIECES)
    assert "".join(choice.content for choice in choices) == "One moment."


def test_parsed_calls_go_back_to_the_job_api_as_they_came(client):
    (choice,) = client.generate(**JOB).choices
    answer = {"role": "assistant", "content": choice.content, "tool_calls": choice.tool_calls}
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in choice.tool_calls]
    reply = client.generate(**JOB | {"messages": [*QUESTION, answer, *results]}, include=["prompt_text"])
    assert '{"name": "weather", "arguments": {"city": "Bern"}}' in reply.prompt_text


def test_calls_are_parsed_and_streamed_as_openai_streams_them(chat):
    (choice,) = chat.create(**CHAT).choices
    assert (choice.message.content, calls_of(choice), choice.finish_reason) == ("One moment.", CALLS, "tool_calls")
    chunks = [chunk.choices[0] for chunk in chat.create(**CHAT, stream=True)]
    deltas = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert [(one.index, bool(one.id), one.type, one.function.name, one.function.arguments) for one in deltas] == [
        (0, True, "function", "weather", ""),
        *((0, False, None, None, part) for part in ('{"city": ', '"Bern"', "}")),
        (1, True, "function", "clock", ""),
        (1, False, None, None, "{}"),
    ]
    assert chunks[-1].finish_reason == "tool_calls" and deltas[0].id != deltas[4].id


def test_results_go_back_with_the_answer_as_the_package_gave_it(chat):
    message = chat.create(**CHAT).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in message.tool_calls]
    extra = {"include": ["prompt_text"]}
    (choice,) = chat.create(**CHAT | {"messages": [*QUESTION, message, *results]}, extra_body=extra).choices
    assert '{"name": "weather", "arguments": {"city": "Bern"}}' in choice.midspan["prompt_text"]
    assert choice.midspan["prompt_text"].count("<tool_response>Rain") == 2


def test_options_limit_the_calls(chat):
    assert chat.create(**CHAT, tool_choice="none").choices[0].message.content == "".join(PIECES)
    assert calls_of(chat.create(**CHAT, parallel_tool_calls=False).choices[0]) == CALLS[:1]
    (cut,) = chat.create(**CHAT, max_tokens=3).choices
    assert (cut.message.tool_calls[0].function.arguments, cut.finish_reason) == ('{"city": ', "length")


def test_calls_are_anthropics_blocks(url):
    messages = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0).messages
    with messages.stream(**MESSAGE) as stream:
        streamed = stream.get_final_message()
    for message in (whole := messages.create(**MESSAGE), streamed):
        text, *uses = message.content
        assert (text.text, [(use.name, use.input) for use in uses], message.stop_reason) == (
            "One moment.",
            CALLS,
            "tool_use",
        )
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "Rain " * 50}]}
        for use in uses
    ]
    turns = [*QUESTION, {"role": "assistant", "content": whole.content}, {"role": "user", "content": results}]
    before, after = (
        m.usage.input_tokens + m.usage.cache_read_input_tokens
        for m in (whole, messages.create(**MESSAGE | {"messages": turns}))
    )
    assert after > before + 100


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_breaks_a_strict_tools_schema_is_an_error(url, chat, stream):
    def offer(kind):
        schema = {"type": "object", "properties": {"city": {"type": kind}}}
        return {"name": "weather", "parameters": schema, "strict": True}

    def ask(kind):
        return list(chat.create(**CHAT | {"tools": [{"type": "function", "function": offer(kind)}]}, stream=stream))

    assert "Bern" in str(ask("string"))
    with pytest.raises(openai.APIError, match=r"'weather' .*\.city") as caught:
        ask("integer")
    assert caught.value.code == "invalid_output"
    tool = offer("integer")
    tool["input_schema"] = tool.pop("parameters")
    messages = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0).messages
    with pytest.raises(anthropic.APIError, match=r"\.city"):
        list(messages.create(**MESSAGE | {"tools": [tool]}, stream=stream))
