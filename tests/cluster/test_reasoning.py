"""Thinking and each family's calls through both dialects, from models that think, speak and then call a tool."""

import json
import re
import shutil
from typing import NamedTuple

import anthropic
import openai
import pytest
from checkpoints import dress, save_noisy_copy, save_reciter
from openai.types.responses import Response
from processes import cluster, eventually, generate_together
from templates import TEMPLATES, deepseek

from midspan import Client
from midspan.cli.answer import print_answer
from midspan.cli.server import Server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

THOUGHT, WORDS, ARGUMENTS = "Rain, or not?", "One moment.", '{"city": "Bern"}'
MIDDLE = ["\nRain, ", "or not?\n"]
SCRIPTS = {
    "qwen3": [
        *("<think>", *MIDDLE, "</think>", WORDS, "<tool_call>"),
        *('\n{"name": "weather", "arguments": ', ARGUMENTS, "}\n", "</tool_call>"),
    ],
    "magistral": [
        *("[THINK]", *MIDDLE, "[/THINK]", WORDS, "[TOOL_CALLS]"),
        *("weather ", "[CALL_ID]", "a1b2c3d4e", "[ARGS]", ARGUMENTS),
    ],
    "deepseek-v3.1": [
        *("<think>", *MIDDLE, "</think>", WORDS, "<|tool_calls_begin|>", "<|tool_call_begin|>"),
        *("weather ", "<|tool_sep|>", ARGUMENTS, "<|tool_call_end|>", "<|tool_calls_end|>"),
    ],
}
SCHEMA = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
SCHEMA |= {"additionalProperties": False}
QUESTION = [{"role": "user", "content": "Weather?"}]
BARE = {"model": "any", "messages": QUESTION, "temperature": 0, "max_tokens": 80, "reasoning_effort": "low"}
CHAT = BARE | {"tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]}
MESSAGE = {"model": "any", "messages": QUESTION, "max_tokens": 80, "extra_body": {"temperature": 0}}
MESSAGE |= {"tools": [{"name": "weather", "input_schema": SCHEMA}], "thinking": {"type": "adaptive"}}


class Served(NamedTuple):
    family: str
    broker_url: str
    openai: openai.OpenAI
    anthropic: anthropic.Anthropic

    def chat(self, request, **changes):
        """The choice, once it is seen that a stream adds up to the same."""
        (whole,) = self.openai.chat.completions.create(**request | changes).choices
        deltas = [one.choices[0].delta for one in self.openai.chat.completions.create(**request | changes, stream=True)]
        for name in ("reasoning_content", "content"):
            assert "".join(getattr(one, name, None) or "" for one in deltas) == (getattr(whole.message, name, "") or "")
        streamed = "".join(call.function.arguments for one in deltas for call in one.tool_calls or ())
        assert streamed == "".join(call.function.arguments for call in whole.message.tool_calls or ())
        return whole


@pytest.fixture(scope="module", params=SCRIPTS)
def served(request, tmp_path_factory):
    model = save_reciter(tmp_path_factory.mktemp("reciter"), {"\n": list(map(deepseek, SCRIPTS[request.param]))})
    with cluster(dress(model, *TEMPLATES[request.param]), gateway=True, unsplit=True, served_model_name="*") as running:
        url, options = running.settings.http_url, {"api_key": "none", "max_retries": 0}
        clients = openai.OpenAI(base_url=f"{url}/v1", **options), anthropic.Anthropic(base_url=url, **options)
        yield Served(request.param, running.settings.broker_url, *clients)


def parts(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", None), message.content, calls, choice.finish_reason


def test_thinking_words_and_a_call_come_apart_and_go_back(served):
    choice = served.chat(CHAT)
    assert parts(choice) == (THOUGHT, WORDS, [("weather", {"city": "Bern"})], "tool_calls")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Sleet"}
    again = served.chat(CHAT, messages=[*QUESTION, choice.message, result], extra_body={"include": ["prompt_text"]})
    expected = {
        "qwen3": r"<think>Rain, or not\?</think>One moment.<tool_call>",
        "magistral": r"\[THINK]Rain, or not\?\[/THINK]One moment.\[TOOL_CALLS]weather\[CALL_ID](\w{9}).*\1Sleet",
        "deepseek-v3.1": deepseek("weather<|tool_sep|>") + ARGUMENTS,
    }
    assert re.search(expected[served.family], again.midspan["prompt_text"])


def test_thinking_is_anthropics_first_block_and_goes_back(served):
    messages = served.anthropic.messages
    with messages.stream(**MESSAGE) as stream:
        streamed = stream.get_final_message()
    for message in (anthropic.types.Message.model_validate(messages.create(**MESSAGE).to_dict()), streamed):
        thought, text, use = message.content
        assert (thought.thinking, text.text, use.name, use.input) == (THOUGHT, WORDS, "weather", {"city": "Bern"})
        assert thought.signature and message.stop_reason == "tool_use"

    def read(blocks):
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "Sleet"}]}
        turns = [*QUESTION, {"role": "assistant", "content": blocks}, result]
        usage = messages.create(**MESSAGE | {"messages": turns}).usage
        return usage.input_tokens + usage.cache_read_input_tokens

    # DeepSeek's templates have no place for earlier thinking.
    assert (read([thought, text, use]) > read([text, use])) == (served.family != "deepseek-v3.1")


def test_a_cut_leaves_thinking_alone_and_stop_strings_spare_it(served):
    cut = BARE | {"max_tokens": 2, "extra_body": {"thinking_token_budget": 9}}
    assert parts(served.chat(cut))[1:] == ("", [], "length")
    assert served.chat(cut).message.reasoning_content.startswith("Rain, ")
    assert parts(served.chat(BARE, stop=["or not", " moment"])) == (THOUGHT, "One", [], "stop")
    searched = BARE | {"max_tokens": 5, "stop": " moment", "extra_body": {"beam_width": 2, "thinking_token_budget": 9}}
    (beam,) = served.openai.chat.completions.create(**searched).choices
    assert parts(beam) == (THOUGHT, "One", [], "stop")


def test_a_grammar_begins_after_the_thinking(served):
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    assert parts(served.chat(BARE, response_format=form)) == (THOUGHT, '{"city":"Oslo"}', [], "stop")
    forced, call = {"type": "function", "function": {"name": "weather"}}, ("weather", {"city": "Oslo"})
    assert parts(served.chat(CHAT, tool_choice=forced)) == (THOUGHT, None, [call], "tool_calls")
    assert parts(served.chat(CHAT, tool_choice=forced, reasoning_effort="none")) == (None, None, [call], "tool_calls")


def test_a_budget_closes_the_thinking_and_the_answer_follows(served):
    budget = {"thinking_token_budget": 1}
    assert parts(served.chat(CHAT, extra_body=budget)) == (
        "Rain, ",
        WORDS,
        [("weather", {"city": "Bern"})],
        "tool_calls",
    )
    forced = served.chat(CHAT, tool_choice="required", parallel_tool_calls=False, extra_body=budget)
    assert parts(forced) == ("Rain, ", None, [("weather", {"city": "Oslo"})], "tool_calls")
    searched = BARE | {"max_tokens": 5, "stop": " moment", "extra_body": budget | {"beam_width": 2}}
    assert parts(served.openai.chat.completions.create(**searched).choices[0]) == ("Rain, ", "One", [], "stop")
    with Client(served.broker_url) as client:
        id = client.submit(messages=QUESTION, chat_template_kwargs={"thinking": True}, temperature=0, n=2, **budget)
        assert [one.reasoning_content for one in eventually(lambda: client.result(id)).choices] == ["Rain, "] * 2


def test_each_api_has_its_way_to_limit_the_thinking(served):
    """Each effort's share of these few tokens is one."""
    assert parts(served.chat(CHAT, reasoning_effort="minimal", max_tokens=15))[:2] == ("Rain, ", WORDS)
    request = {"model": "any", "input": QUESTION, "temperature": 0, "max_output_tokens": 15}
    response = served.openai.responses.create(**request, reasoning={"effort": "minimal"})
    assert response.output[0].content[0].text == "Rain, " and response.output_text.startswith(WORDS)
    by_budget = {"thinking": {"type": "enabled", "budget_tokens": 1}, "output_config": {"effort": "max"}}
    for limit in (by_budget, {"output_config": {"effort": "low"}, "max_tokens": 7}):
        thought, text, *_ = served.anthropic.messages.create(**MESSAGE | limit).content
        assert thought.thinking == "Rain, " and text.text.startswith(WORDS)


@pytest.mark.slow
def test_a_budget_gives_the_same_tokens_with_draft_trees_and_preemption(tiny, tmp_path):
    """Sampling is seeded by position, so each part of an answer can be asked for again with no budget."""
    model = shutil.copytree(tiny, tmp_path / "model")
    for file in model.glob("*.json"):
        file.write_text(file.read_text().replace("<repo_name>", "<think>").replace("<reponame>", "</think>"))
    dress(model, "{{ messages[0].content }}<think>")
    closing = [198, 4]
    draft = save_noisy_copy(model, tmp_path / "draft")
    tight = {"kv_cache_tokens": 192, "step_tokens": 9, "rtt_ms": 4, "dtype": "float32"}
    with cluster(model, speculate="draft", draft_model=draft, **tight) as running:
        url = running.settings.broker_url
        options = [{"seed": budget, "temperature": 0.5, "top_k": 4, "n": 2} for budget in (0, 7, 30, 45)]
        chat = {"messages": QUESTION, "max_tokens": 70, "include": ["prompt_token_ids"]}
        replies = generate_together(url, [chat | one | {"thinking_token_budget": one["seed"]} for one in options])
        assert any(reply.stats.preemptions for reply in replies) and all(one.stats.accepted_tokens for one in replies)
        with Client(url) as client:
            for reply, one in zip(replies, options, strict=True):
                budget, prompt, tokens = one["seed"], reply.prompt_token_ids, reply.choices[1].token_ids
                free = client.generate(prompt_token_ids=prompt, max_tokens=budget + 1, **one)
                thought = free.choices[1].token_ids[:budget] + closing
                rest = client.generate(prompt_token_ids=prompt + thought, max_tokens=70 - len(thought), **one)
                assert tokens == thought + rest.choices[1].token_ids


def test_thinking_is_switched_off(served):
    off = served.chat(CHAT, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert parts(off)[:2] == (None, WORDS)
    message = served.anthropic.messages.create(**MESSAGE | {"thinking": {"type": "disabled"}})
    assert [block.type for block in message.content] == ["text", "tool_use"]


def test_a_plain_completion_stays_raw(served):
    (choice,) = served.openai.completions.create(model="any", prompt="a\n", max_tokens=5, temperature=0).choices
    special = TEMPLATES[served.family].special
    assert choice.text == "".join(piece for piece in SCRIPTS[served.family][:5] if piece not in special)


def test_a_stored_job_keeps_its_thinking(served):
    with Client(served.broker_url) as client:
        id = client.submit(messages=QUESTION, chat_template_kwargs={"thinking": True}, temperature=0, stop=" moment")
        (choice,) = eventually(lambda: client.result(id)).choices
    assert (choice.reasoning_content, choice.text) == (THOUGHT, "One")


def test_the_terminal_gets_thinking_on_stderr(served, capsys):
    options = {"chat_template_kwargs": {"thinking": True}, "temperature": 0, "stop": " moment"}
    print_answer(Server(served.broker_url), None, messages=QUESTION, **options)
    printed = capsys.readouterr()
    assert printed.out == "One\n" and printed.err.startswith(f"{THOUGHT}\n\n")


def test_a_response_has_reasoning_words_and_a_call_and_goes_back_as_the_chat_that_it_was(served):
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    request = {"model": "any", "tools": tools, "temperature": 0, "reasoning": {"effort": "low"}}
    request |= {"max_output_tokens": 80}
    raw = served.openai.responses.with_raw_response.create(input=QUESTION, **request)
    whole = Response.model_validate_json(raw.text)
    with served.openai.responses.stream(input=QUESTION, **request) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        reasoning, message, call = response.output
        assert (reasoning.content[0].text, message.content[0].text) == (THOUGHT, WORDS)
        assert (call.name, json.loads(call.arguments)) == ("weather", json.loads(ARGUMENTS))
        assert 2 <= response.usage.output_tokens_details.reasoning_tokens <= 4

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    again = served.openai.responses.create(input=[*QUESTION, *streamed.output, result], **request)
    made = {"id": call.call_id, "type": "function", "function": {"name": "weather", "arguments": call.arguments}}
    answer = {"role": "assistant", "content": WORDS, "reasoning_content": THOUGHT, "tool_calls": [made]}
    history = [*QUESTION, answer, {"role": "tool", "tool_call_id": call.call_id, "content": "Rain."}]
    usage = served.openai.chat.completions.create(**CHAT | {"messages": history}).usage
    assert usage.prompt_tokens == again.usage.input_tokens
