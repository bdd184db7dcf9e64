"""Pseudonyms on every API, from a model that recites stand-ins; and what happens when they cannot be made."""

import json
import signal
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from checkpoints import save_reciter
from processes import Services, cluster, eventually, midspan
from pseudonyms import NAME_MODEL, pseudonymiser, replace

from midspan import Client, MidspanError
from midspan.shared.config.settings import Settings

pytestmark = pytest.mark.slow

KEY = b"\x0f" * 32
TEXT = "Write to Adaeze Okafor 🙂 on 020 7946 0958."
QUESTION = [{"role": "user", "content": TEXT}]
SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}, "phone": {"type": "string"}}}
ARGUMENTS = {"to": "Adaeze Okafor", "phone": "020 7946 0958"}
ANSWER = "Dear MS OKAFOR,"


@pytest.fixture(scope="module")
def expected():
    return replace(TEXT, pseudonymiser(key=KEY))[0]


@pytest.fixture(scope="module")
def running(expected, tmp_path_factory):
    """Its tokens end inside the stand-ins."""
    folder = tmp_path_factory.mktemp("reciter")
    name, phone = (one.pseudonym for one in expected.replacements)
    family = name.split()[1]
    pieces = [
        "<think>",
        f"It is {family[:2]}",
        f"{family[2:]}.",
        "</think>",
        f"Dear MS {family[:3].upper()}",
        f'{family[3:].upper()},<tool_call>{{"name": "send", "arguments": {{"to": "{name[:-2]}',
        f'{name[-2:]}", "phone": "{phone[:6]}',
        f'{phone[6:]}"}}}}</tool_call>',
    ]
    model = save_reciter(folder / "model", {"\n": pieces})
    (folder / "secret").write_text(json.dumps({"version": 1, "secret": KEY.hex()}))
    own = {"pseudonyms": "on", "pseudonym_secret": folder / "secret", "allow_opt_out": True, "recovery_timeout": 4}
    with cluster(model, gateway=True, unsplit=True, served_model_name="*", **own) as running:
        yield running


@pytest.fixture
def client(running):
    with Client(running.settings.broker_url) as client:
        yield client


TOOLS = [{"type": "function", "function": {"name": "send", "parameters": SCHEMA}}]


def test_the_model_reads_stand_ins_and_the_caller_reads_values(client, expected):
    reply = client.generate(messages=QUESTION, tools=TOOLS, temperature=0, include=["prompt_text"], logprobs=0)
    (choice,) = reply.choices
    assert expected.text in reply.prompt_text and "Okafor" not in reply.prompt_text
    assert (choice.reasoning_content, choice.content) == ("It is Okafor.", ANSWER)
    assert json.loads(choice.tool_calls[0].function.arguments) == ARGUMENTS
    assert expected.replacements[0].pseudonym in "".join(one.token for one in choice.logprobs)
    assert (reply.stats.pseudonyms, reply.stats.pseudonyms_by_kind) == (2, {"person": 1, "phone": 1})
    assert client.status()["pseudonyms"] and client.status()["name_model"] == NAME_MODEL


def test_both_http_apis_stream_the_real_values(running):
    url = running.settings.http_url
    chat = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions
    with chat.stream(model="any", messages=QUESTION, tools=TOOLS, temperature=0) as stream:
        message = stream.get_final_completion().choices[0].message
    assert message.content == ANSWER and json.loads(message.tool_calls[0].function.arguments) == ARGUMENTS
    body = {"model": "any", "messages": QUESTION, "max_tokens": 12, "tools": [{"name": "send", "input_schema": SCHEMA}]}
    with anthropic.Anthropic(base_url=url, api_key="none").messages.stream(
        **body, extra_body={"temperature": 0}
    ) as stream:
        thinking, text, call = stream.get_final_message().content
    assert (thinking.thinking, text.text, call.input) == ("It is Okafor.", ANSWER, ARGUMENTS)
    completions = openai.OpenAI(base_url=f"{url}/v1", api_key="none").completions
    (choice,) = completions.create(model="any", prompt=f"{TEXT}\n", echo=True, temperature=0).choices
    assert choice.text.startswith(f"{TEXT}\n<think>It is Okafor.</think>{ANSWER}")


def test_stops_beams_and_stored_jobs_see_the_real_values(client):
    (choice,) = client.generate(messages=QUESTION, temperature=0, stop="KAFOR").choices
    assert (choice.text, choice.stop_reason) == ("Dear MS O", "KAFOR")
    assert client.generate(messages=QUESTION, beam_width=2, max_tokens=9, stop="OKAFOR,").text == "Dear MS "
    id = client.submit(messages=QUESTION, temperature=0)
    assert eventually(lambda: client.result(id)).text.startswith(ANSWER)


@pytest.mark.parametrize(
    ("outputs", "answer"),
    [
        ({"choice": ["Adaeze Okafor"]}, "Adaeze Okafor"),
        ({"regex": r"Okafor: 020 7946 0958\."}, "Okafor: 020 7946 0958."),
        ({"grammar": 'start: "Ms " NAME\nNAME: "Okafor"'}, "Ms Okafor"),
        ({"json": {"const": {"Okafor": "020 7946 0958"}}}, {"Okafor": "020 7946 0958"}),
        ({"json": {"type": "string", "pattern": "^Okafor$", "minLength": 6, "maxLength": 6}}, "Okafor"),
    ],
)
def test_constrained_output_fits_what_the_caller_asked_for(client, tokenizer, outputs, answer):
    reply = client.generate(TEXT, structured_outputs=outputs, temperature=0, max_tokens=60)
    assert (json.loads(reply.text) if "json" in outputs else reply.text) == answer
    assert "Okafor" not in tokenizer.decode(reply.choices[0].token_ids)


@pytest.mark.parametrize("kind", ["regex", "json"])
def test_an_answer_that_fits_only_with_its_stand_in_fails(client, kind):
    family = client.generate(TEXT, structured_outputs={"regex": "Okafor"}, logprobs=0).choices[0]
    letters = "".join(f"[{letter}]" for letter in "".join(one.token for one in family.logprobs[:-1]).strip())
    outputs = {"regex": letters} if kind == "regex" else {"json": {"type": "string", "pattern": f"^{letters}$"}}
    with pytest.raises(MidspanError) as failure:
        client.generate(TEXT, structured_outputs=outputs, max_tokens=60)
    assert failure.value.code == "invalid_output"


def test_the_preview_is_the_same_over_nats_http_and_the_command_line(running, client, expected, tmp_path):
    assert client.preview(TEXT) == expected
    assert [(TEXT[one.start : one.end], one.kind) for one in expected.replacements] == [
        ("Adaeze Okafor", "person"),
        ("020 7946 0958", "phone"),
    ]
    request = urllib.request.Request(f"{running.settings.http_url}/v1/preview", json.dumps({"text": TEXT}).encode())
    with urllib.request.urlopen(request) as response:
        over_http = json.load(response)
    assert over_http["text"] == expected.text and set(over_http["replacements"][0]) == {
        "start",
        "end",
        "kind",
        "pseudonym",
    }
    (tmp_path / "letter").write_text(TEXT, "utf-8-sig")
    assert (
        json.loads(midspan("preview", tmp_path / "letter", "--nats-url", running.settings.broker_url).stdout)
        == over_http
    )


def test_a_request_hides_terms_of_its_own(client):
    text = "the merger is off"
    (replacement,) = client.preview(text, hide=["Merger"]).replacements
    options = {"hide": ["Merger"], "include": ["prompt_text"], "structured_outputs": {"choice": ["merger"]}}
    id = client.submit(text, **options)
    for reply in (client.generate(text, **options), eventually(lambda: client.result(id))):
        assert (reply.prompt_text, reply.text) == (f"the {replacement.pseudonym} is off", "merger")
        assert reply.stats.pseudonyms_by_kind == {"listed": 2}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("preview", {"text": "Hi"}),
        ("completions", {"prompt": "Hi"}),
        ("chat/completions", {"messages": QUESTION}),
        ("responses", {"input": "Hi"}),
        ("messages", {"messages": QUESTION, "max_tokens": 1}),
    ],
)
def test_every_route_hands_its_terms_to_the_scheduler(running, route, body):
    data = json.dumps(body | {"hide": ["merger", "12"]}).encode()
    with pytest.raises(urllib.error.HTTPError) as failure:
        urllib.request.urlopen(f"{running.settings.http_url}/v1/{route}", data)
    with failure.value as response:
        assert response.status == 400 and "four digits - at `$.hide[1]`" in json.load(response)["error"]["message"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"hide": ["merger"], "pseudonyms": False}, "the request turns off"), ({"hide": ["/a+/"]}, "only --always-hide")],
)
def test_terms_that_cannot_be_hidden_are_refused(client, options, reason):
    for ask in (client.generate, client.submit):
        with pytest.raises(MidspanError, match=reason):
            ask(TEXT, **options)


def test_progress_counts_the_prompt_that_the_model_reads(running, client):
    options = {"prompt": "and so on " * 150 + TEXT, "max_tokens": 2, "n": 2, "include": ["progress", "prompt_text"]}
    for is_cached in (False, True):
        deltas = list(client.stream(**options))
        usage = deltas[-1].usage
        progress = [delta.prompt_progress for delta in deltas if not delta.choices and not delta.text]
        counts = [one.processed for one in progress]
        assert counts == sorted(set(counts)) and {one.total for one in progress} == {usage.prompt_tokens}
        assert (counts[0], counts[-1]) == (usage.cached_tokens, usage.prompt_tokens)
        assert counts[0] > 400 if is_cached else len(counts) > 2
        assert deltas[len(progress)].prompt_text and all(delta.choices for delta in deltas[len(progress) :])
    for ask in (client.generate, client.submit):
        with pytest.raises(MidspanError, match="progress needs a stream"):
            ask(**options)

    chat = openai.OpenAI(base_url=f"{running.settings.http_url}/v1", api_key="none").chat.completions
    body = {"model": "any", "messages": QUESTION, "temperature": 0, "max_tokens": 6, "stream": True}
    plain = [chunk.choices[0].delta for chunk in chat.create(**body)]
    chunks = list(chat.create(**body, extra_body={"include": ["progress"]}))
    *_, last = (chunk.prompt_progress for chunk in chunks if not chunk.choices)
    assert last["processed"] == last["total"] > 10
    assert [chunk.choices[0].delta for chunk in chunks if chunk.choices] == plain


def test_token_ids_are_refused_unless_the_caller_opts_out(client):
    for ask in (client.generate, client.submit):
        with pytest.raises(MidspanError, match="prompt_token_ids cannot get pseudonyms"):
            ask(prompt_token_ids=[1, 2])
    assert client.generate(prompt_token_ids=[1, 2], max_tokens=1, pseudonyms=False).stats.pseudonyms == 0
    assert client.generate(TEXT, max_tokens=1, pseudonyms=False, include=["prompt_text"]).prompt_text == TEXT


def test_without_the_encoder_a_request_waits_or_fails_and_never_runs(running, client):
    encoder = running.processes["encoder"]
    encoder.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(MidspanError, match="nothing is sent without pseudonyms") as failure:
            client.generate("Call Tomasz Wierzbicki.")
        assert failure.value.code == "unavailable"
        assert "encoder" in eventually(lambda: client.status()["problem"])
        stored = client.submit("Call Helena Lindqvist.", max_tokens=1, include=["prompt_text"])
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(client.generate, "Call Dana Whitfield.", max_tokens=1, include=["prompt_text"])
            eventually(lambda: client.status()["waiting"])
            assert not waiting.done() and client.result(stored) is None
            encoder.send_signal(signal.SIGCONT)
            assert "Whitfield" not in waiting.result().prompt_text
        assert "Lindqvist" not in eventually(lambda: client.result(stored)).prompt_text
    finally:
        encoder.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("values", "is_on"),
    [
        ({}, False),
        ({"link": "tls"}, True),
        ({"link": "tls", "pseudonyms": "off"}, False),
        ({"link": "tls", "unsplit": True}, False),
        ({"allow_unauthenticated": "link"}, True),
        ({"allow_unauthenticated": "link", "link_host": "127.0.0.1"}, False),
        ({"allow_unauthenticated": "ranks", "hosts": 2, "tp": 2, "leader": "a:1"}, True),
        ({"pseudonyms": "on", "services": "gateway,edge,scheduler"}, True),
    ],
)
def test_auto_is_on_where_the_cloud_may_be_another_site(values, is_on):
    settings = Settings(**values)
    assert settings.uses_pseudonyms == is_on == ("encoder" in settings.services_to_start)


def test_a_scheduler_learns_from_a_worker_that_the_link_may_leave_the_machine(tiny):
    with Services() as services, Client(services.url) as client:
        services.broker()
        services.start("scheduler", tiny, "--recovery-timeout", "1")
        assert not eventually(client.status)["pseudonyms"] and client.preview(TEXT).text == TEXT
        services.start("edge", tiny, "--allow-unauthenticated", "link")
        services.start("cloud", tiny)
        eventually(lambda: "encoder" in (client.status()["problem"] or ""))
        for options, code in (({}, "unavailable"), ({"pseudonyms": False}, "forbidden")):
            with pytest.raises(MidspanError) as failure:
                client.generate(TEXT, max_tokens=1, **options)
            assert failure.value.code == code
