"""The gateway on real SmolLM2, through the openai and anthropic packages."""

import base64
import itertools
import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from checkpoints import SMOL
from documents import pdf_of
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from processes import cluster

from midspan import Client

# The package marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CHAT = {"model": SMOL, "messages": QUESTION, "temperature": 0}
MESSAGE = {"model": SMOL, "messages": QUESTION, "max_tokens": 40, "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def settings():
    with cluster(SMOL, gateway=True, api_key="sesame", served_model_name="small, tiny") as running:
        yield running.settings


@pytest.fixture(scope="module")
def jobs(settings):
    with Client(settings.client_url) as client:
        yield client


@pytest.fixture(scope="module")
def client(settings):
    return openai.OpenAI(base_url=f"{settings.http_url}/v1", api_key="sesame", max_retries=0)


@pytest.fixture(scope="module")
def claude(settings):
    return anthropic.Anthropic(base_url=settings.http_url, api_key="sesame", max_retries=0)


def test_a_chat_completion_says_what_the_job_api_does(client, jobs):
    own = jobs.generate(messages=QUESTION, temperature=0)
    # The package builds its objects without checking them.
    answer = ChatCompletion.model_validate_json(client.chat.completions.with_raw_response.create(**CHAT).text)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason, answer.model) == (
        own.text,
        "stop",
        SMOL,
    ) and "Paris" in own.text
    assert answer.usage.total_tokens == own.usage.prompt_tokens + own.usage.completion_tokens
    assert answer.usage.prompt_tokens_details.cached_tokens == 32


def test_a_stream_adds_up_to_the_whole_with_usage_last(client):
    request = CHAT | {
        "temperature": 1,
        "seed": 4,
        "n": 3,
        "max_completion_tokens": 12,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in chunks}) == 1 and not any(chunk.usage for chunk in chunks)
    for choice in whole.choices:
        checked = (ChatCompletionChunk.model_validate(chunk.to_dict()).choices[0] for chunk in chunks)
        parts = [part for part in checked if part.index == choice.index]
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        assert [one for part in parts if part.logprobs for one in part.logprobs.content] == choice.logprobs.content
        assert {len(one.top_logprobs) for one in choice.logprobs.content} == {2}


def test_the_bytes_of_logprobs_join_into_characters_and_no_chunk_is_empty(client):
    begun = [*QUESTION, {"role": "assistant", "content": "🙂" * 8}]
    request = CHAT | {
        "messages": begun,
        "max_tokens": 12,
        "extra_body": {"continue_final_message": True, "min_tokens": 12},
    }
    (choice,) = client.chat.completions.create(**request, logprobs=True).choices
    joined = b"".join(bytes(one.bytes) for one in choice.logprobs.content).decode(errors="replace")
    assert joined.removesuffix("<|im_end|>") == choice.message.content and "🙂" in joined
    _, *chunks, _ = client.chat.completions.create(**request, stream=True)
    assert all(chunk.choices[0].delta.content for chunk in chunks)


def test_parts_and_fields_that_change_nothing_give_the_same_answer(client):
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a\nfruit."}]
    parts = [{"type": "text", "text": "Name a"}, {"type": "text", "text": "fruit."}]
    fancy = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    idle = {"user": "u", "store": False, "metadata": {"a": "b"}, "service_tier": "auto", "reasoning_effort": "low"}
    idle |= {"response_format": {"type": "text"}, "modalities": ["text"], "parallel_tool_calls": True, "stop": None}
    idle |= {"tools": [], "tool_choice": "none", "logit_bias": {}, "top_logprobs": 0, "model": "tiny", "audio": None}
    one, other = (
        client.chat.completions.create(**CHAT | changes, max_tokens=8).choices[0].message
        for changes in ({"messages": plain}, {"messages": fancy, **idle})
    )
    assert one == other


def test_the_job_apis_own_options_pass_through(client, jobs):
    extra = {"beam_width": 3, "include": ["cumulative_logprob", "perplexity"], "repetition_penalty": 1.2}
    (choice,) = client.chat.completions.create(**CHAT, max_tokens=6, extra_body=extra).choices
    own = jobs.generate(messages=QUESTION, max_tokens=6, **extra)
    assert (choice.message.content, choice.midspan["perplexity"]) == (own.text, own.perplexity)
    assert choice.midspan["beam_score"] == own.choices[0].beam_score and choice.midspan["stats"]["steps"] >= 6


@pytest.mark.slow
@pytest.mark.parametrize("as_tokens", [False, True])
def test_completions_take_several_prompts_and_echo_them_with_logprobs(client, jobs, tokenizer, as_tokens):
    texts = ["Once upon a time", "1, 2, 3,"]
    prompts = [tokenizer.encode(text).ids for text in texts] if as_tokens else texts
    request = {"model": SMOL, "prompt": prompts, "n": 2, "seed": 1, "echo": True, "logprobs": 2}
    whole, chunks = client.completions.create(**request), list(client.completions.create(**request, stream=True))
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3] and whole.usage.completion_tokens == 64
    for choice in whole.choices:
        prompt, logprobs = texts[choice.index // 2], choice.logprobs
        own = jobs.generate(prompt, max_tokens=16, n=2, seed=1, logprobs=0, prompt_logprobs=0)
        assert choice.text == prompt + own.choices[choice.index % 2].text == "".join(logprobs.tokens)
        entries = own.prompt_logprobs + own.choices[choice.index % 2].logprobs
        assert logprobs.token_logprobs == [entry.logprob for entry in entries] and logprobs.top_logprobs[0] is None
        assert all(choice.text.startswith(*pair) for pair in zip(logprobs.tokens, logprobs.text_offset, strict=True))
        assert all(token in top for token, top in list(zip(logprobs.tokens, logprobs.top_logprobs, strict=True))[1:])
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [offset for part in parts for offset in part.logprobs.text_offset] == logprobs.text_offset


def test_a_prompt_alone_is_scored_with_no_new_tokens(client):
    answer = client.completions.create(model=SMOL, prompt="one two three", max_tokens=0, echo=True, logprobs=0)
    assert (answer.choices[0].text, answer.usage.completion_tokens) == ("one two three", 0)
    assert answer.choices[0].logprobs.tokens == ["one", " two", " three"]
    plain = client.completions.with_raw_response.create(model=SMOL, prompt=[504], stop="e", temperature=0).text
    assert Completion.model_validate_json(plain).choices[0].finish_reason == "stop"


def test_models_lists_each_name(client):
    assert [model.id for model in client.models.list()] == ["small", "tiny", SMOL]
    assert client.models.retrieve(SMOL).max_model_len == 8192


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("changes", "status", "code", "param"),
    [
        ({"temperature": -1}, 400, "invalid_request", "temperature"),
        ({"extra_body": {"max_token": 3}}, 400, "invalid_request", "max_token"),
        ({"messages": IMAGE}, 400, "invalid_request", "messages[0].content"),
        ({"messages": [{"role": "user"}]}, 400, "invalid_request", "messages[0].content"),
        ({"messages": []}, 400, "invalid_request", None),
        ({"logit_bias": {"60000": 1}}, 400, "invalid_request", None),
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, 400, "context_length_exceeded", None),
        ({"model": "other"}, 404, "model_not_found", None),
        ({"extra_headers": {"Authorization": "Bearer sesam"}}, 401, "invalid_api_key", None),
        ({"extra_body": {"timeout_ms": 1}}, 504, "timeout", None),
    ],
)
def test_a_refusal_has_openais_shape_and_status(client, changes, status, code, param, stream):
    with pytest.raises(openai.APIStatusError) as caught:
        client.chat.completions.create(**CHAT | changes, stream=stream)
    error = caught.value
    assert (error.status_code, error.code, error.param) == (status, code, param) and error.body["message"]
    assert error.type == ("server_error" if status >= 500 else "invalid_request_error")


def test_a_failure_within_a_stream_is_an_error_event(client):
    stream = client.completions.create(
        model=SMOL, prompt="a", max_tokens=8000, stream=True, extra_body={"timeout_ms": 2500, "ignore_eos": True}
    )
    with pytest.raises(openai.APIError, match="within 2500 ms"):
        list(stream)


def test_a_message_says_the_same_whole_and_streamed(claude, jobs):
    own = jobs.generate(messages=[{"role": "system", "content": "Be brief."}, *QUESTION], temperature=0, max_tokens=40)
    request = MESSAGE | {"system": [{"type": "text", "text": "Be brief."}], "metadata": {"user_id": "u"}}
    whole = claude.messages.create(**request)
    with claude.messages.stream(**request) as stream:
        kinds = [event.type for event in stream if event.type != "text"]
        streamed = stream.get_final_message()
    assert list(dict.fromkeys(kinds)) == [
        *("message_start", "content_block_start", "content_block_delta"),
        *("content_block_stop", "message_delta", "message_stop"),
    ]
    for message in (anthropic.types.Message.model_validate(whole.to_dict()), streamed):
        assert ([block.text for block in message.content], message.stop_reason) == ([own.text], "end_turn")
        usage = message.usage
        assert usage.input_tokens + usage.cache_read_input_tokens == own.usage.prompt_tokens
        assert usage.output_tokens == own.usage.completion_tokens


def test_a_message_says_why_it_stopped_and_continues_a_prefilled_answer(claude):
    stopped = claude.messages.create(**MESSAGE, stop_sequences=["never", "Paris"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")
    begun = [*QUESTION, {"role": "assistant", "content": stopped.content[0].text.rstrip()}]
    continued = claude.messages.create(**MESSAGE | {"messages": begun, "max_tokens": 1})
    assert (continued.content[0].text, continued.stop_reason) == (" Paris", "max_tokens")


@pytest.mark.parametrize(
    ("changes", "status", "kind"),
    [
        ({"max_tokens": 0}, 400, "invalid_request_error"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, 400, "invalid_request_error"),
        ({"model": "other"}, 404, "not_found_error"),
        ({}, 401, "authentication_error"),
    ],
)
def test_a_refusal_has_anthropics_shape_and_status(claude, changes, status, kind):
    with pytest.raises(anthropic.APIStatusError) as caught:
        claude.with_options(api_key="sesame" if changes else "wrong").messages.create(**MESSAGE | changes)
    body = caught.value.body
    assert (caught.value.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)


def test_no_end_user_finds_anothers_prompt_in_the_cache_on_any_route(client, claude):
    secret = [{"role": "user", "content": "Keep this to yourself. " * 12 + "My PIN is 4711."}]

    def by_openai(**names):
        answer = client.chat.completions.create(**CHAT | {"messages": secret}, max_tokens=1, **names)
        return answer.usage.prompt_tokens_details.cached_tokens

    def by_anthropic(user, **extra):
        changes = {"messages": secret, "max_tokens": 1, "metadata": {"user_id": user}, "extra_body": extra}
        return claude.messages.create(**MESSAGE | changes).usage.cache_read_input_tokens

    assert [by_openai(user="a"), by_openai(user="b"), by_openai(safety_identifier="c")] == [0, 0, 0]
    assert [by_anthropic("d"), by_anthropic("a", cache_salt="salt")] == [0, 0]
    assert by_openai(user="a") == by_anthropic("a") == 96


def test_a_response_says_what_a_chat_does_and_every_event_is_one_of_openais(client):
    request = {"model": SMOL, "input": QUESTION[0]["content"], "instructions": "Be brief.", "temperature": 0}
    chat = client.chat.completions.create(
        **CHAT | {"messages": [{"role": "system", "content": "Be brief."}, *QUESTION]}
    )
    checked = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [checked.validate_python(one.to_dict()) for one in client.responses.create(**request, stream=True)]
    assert [one.sequence_number for one in events] == list(range(len(events)))
    assert [name.removeprefix("response.") for name, _ in itertools.groupby(one.type for one in events)] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    text = "".join(one.delta for one in events if one.type == "response.output_text.delta")
    assert text == events[-1].response.output_text == chat.choices[0].message.content
    assert events[-1].response.usage.total_tokens == chat.usage.total_tokens

    cut = client.responses.create(**request, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert text.startswith(cut.output_text) and cut.usage.output_tokens == 2


def test_a_response_fits_its_schema_and_a_call_names_its_namespace(client):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris"]

    request = {"model": SMOL, "input": QUESTION, "temperature": 0, "max_output_tokens": 60}
    assert client.responses.parse(**request, text_format=Capital).output_parsed == Capital(city="Paris")
    function = {"type": "function", "name": "show", "parameters": Capital.model_json_schema()}
    tools = [{"type": "namespace", "name": "maps", "description": "Maps.", "tools": [function]}]
    (call,) = client.responses.create(**request, tools=tools, tool_choice="required", parallel_tool_calls=False).output
    assert (call.namespace, call.name, json.loads(call.arguments)["city"]) == ("maps", "show", "Paris")


@pytest.mark.parametrize(
    ("given", "field"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input[0].content"),
        ({"input": [{"role": "user", "content": "Hi", "mood": "glad"}]}, "input[0].mood"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
    ],
)
def test_what_a_response_cannot_have_is_refused_by_name(client, given, field):
    with pytest.raises(openai.BadRequestError) as refused:
        client.responses.create(**{"model": SMOL, "input": "Hi"} | given)
    assert refused.value.param == field


def test_a_streamed_response_that_runs_out_of_time_ends_as_failed(client):
    extra = {"timeout_ms": 2500}
    endless = {"format": {"type": "json_schema", "name": "a", "schema": {"type": "array", "minItems": 4000}}}
    *others, last = client.responses.create(model=SMOL, input="Count.", text=endless, stream=True, extra_body=extra)
    assert (others[0].type, last.type, last.response.error.code) == ("response.created", "response.failed", "timeout")
    assert not any(one.type.endswith(".done") for one in others)


def test_tokens_are_the_tokenizers_and_as_many_as_an_answer_is_charged(settings, client, claude, tokenizer):
    def post(path, **body):
        return client.post(settings.http_url + path, body=body, cast_to=object)

    text = "Grüezi 🙂\n  <|im_end|>"
    found = post("/tokenize", model="small", prompt=text, add_special_tokens=False)
    assert found["tokens"] == tokenizer.encode(text).ids and found["count"] == len(found["tokens"])
    assert found["max_model_len"] == client.models.retrieve(SMOL).max_model_len
    assert post("/detokenize", tokens=found["tokens"]) == {"prompt": text}
    with pytest.raises(openai.BadRequestError, match="outside the vocabulary"):
        post("/detokenize", tokens=[-1])
    with pytest.raises(openai.NotFoundError):
        post("/tokenize", model="another", prompt=text)

    charged = client.chat.completions.create(**CHAT, max_tokens=1).usage.prompt_tokens
    assert post("/tokenize", messages=QUESTION)["count"] == charged
    assert claude.messages.count_tokens(model=SMOL, messages=QUESTION).input_tokens == charged


def test_documents_and_search_results_reach_the_prompt_as_text(claude):
    source = {"type": "text", "media_type": "text/plain", "data": "The rent is 90."}
    document = {"type": "document", "source": source, "title": "Lease", "context": "A draft"}
    result = {
        "type": "search_result",
        "source": "wiki/7",
        "title": "Fees",
        "content": [{"type": "text", "text": "No."}],
    }
    text = "<document>\nTitle: Lease\nContext: A draft\nThe rent is 90.\n</document>\n"
    text += "<search_result>\nTitle: Fees\nSource: wiki/7\nNo.\n</search_result>"

    def answer(content):
        message = claude.messages.create(
            **MESSAGE | {"messages": [{"role": "user", "content": content}], "max_tokens": 6}
        )
        return message.content, message.usage.input_tokens + message.usage.cache_read_input_tokens

    assert answer([document, result]) == answer(text)
    with pytest.raises(anthropic.BadRequestError, match="no citations"):
        answer([document | {"citations": {"enabled": True}}])


def test_a_pdf_is_read_alike_on_every_route_and_the_caller_hears_of_its_scanned_page(settings, client, claude):
    def post(path, **body):
        return client.post(settings.http_url + path, body=body, cast_to=object)

    data = base64.b64encode(pdf_of(["The rent is 90.", ""])).decode()
    file = {"filename": "lease.pdf", "file_data": f"data:application/pdf;base64,{data}"}
    note = "No text could be read on page 2, which may be scanned."
    text = "[Page 1]\nThe rent is 90.\n\n[Page 2]"
    prompt = f"<document>\nTitle: lease.pdf\nNote: {note}\n{text}\n</document>"
    read = post("/v1/documents", **file)
    assert read == {"filename": "lease.pdf", "text": text, "prompt": prompt, "pages": 2, "notes": [note]}
    with pytest.raises(openai.BadRequestError, match=r"cannot read lease\.pdf: it is empty"):
        post("/v1/documents", **file | {"file_data": ""})

    tokens = post("/tokenize", messages=[{"role": "user", "content": prompt}])["tokens"]
    chat = [{"role": "user", "content": [{"type": "file", "file": file}]}]
    source = {"type": "base64", "media_type": "application/pdf", "data": data}
    turns = [{"role": "user", "content": [{"type": "document", "source": source, "title": "lease.pdf"}]}]
    assert post("/tokenize", messages=chat)["tokens"] == tokens
    assert claude.messages.count_tokens(model=SMOL, messages=turns).input_tokens == len(tokens)

    whole = client.chat.completions.with_raw_response.create(model=SMOL, messages=chat, max_tokens=1)
    items = [{"role": "user", "content": [{"type": "input_file", **file}]}]
    stream = client.responses.with_raw_response.create(model=SMOL, input=items, max_output_tokens=1, stream=True)
    assert whole.headers["midspan-document-notes"] == stream.headers["midspan-document-notes"] == f"File 1: {note}"
    usage = list(stream.parse())[-1].response.usage
    assert whole.parse().usage.prompt_tokens == usage.input_tokens == len(tokens)
    assert usage.input_tokens_details.cached_tokens > len(tokens) / 2


def test_an_overflow_is_worded_as_anthropic_words_it(claude):
    long = {"model": SMOL, "messages": [{"role": "user", "content": "word " * 9000}]}
    count = claude.messages.count_tokens(**long).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {count} tokens > 8191 maximum"):
        claude.messages.create(**long, max_tokens=1)
