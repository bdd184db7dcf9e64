"""Named keys on one real cluster, over HTTPS and over NATS."""

import asyncio
import contextlib
import json
import socket
import ssl
import uuid
from http.client import HTTPConnection, HTTPSConnection

import anthropic
import nats
import openai
import pytest
from processes import cluster, eventually

from midspan import Client, MidspanError
from midspan.cli.arguments import parse_arguments
from midspan.cli.keys import add_key
from midspan.cli.main import run_command
from midspan.doctor.certificates import check_https
from midspan.launcher.https_certificate import AUTHORITY, CERTIFICATE, KEY, issue_certificate
from midspan.shared.access.keys_file import read_keys
from midspan.shared.protocol import jobs

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client says it of /v1/completions.

ORIGIN = "https://intranet.example.org"
LETTER = "Dear walrus, " + "the quick brown fox jumps over the lazy dog. " * 6
ENDLESS = {"prompt": "Hello", "ignore_eos": True}


async def ignore(_):
    pass


class Office:
    def __init__(self, running, folder):
        self.settings = running.settings
        self.folder = folder
        self.trust = ssl.create_default_context(cafile=folder / AUTHORITY)
        self.trust.verify_flags |= ssl.VERIFY_X509_STRICT

    def key(self, name=None, **limits):
        return add_key(self.settings.keys_file, name or uuid.uuid4().hex, limits)

    def keys(self, *words):
        run_command(parse_arguments(["keys", *words, "--keys-file", str(self.settings.keys_file)]))

    def openai(self, key):
        http = openai.DefaultHttpxClient(verify=self.trust)
        return openai.OpenAI(base_url=f"{self.settings.http_url}/v1", api_key=key, max_retries=0, http_client=http)

    def complete(self, key, prompt="Hi", model="small", **options):
        with self.openai(key) as client:
            return client.completions.create(model=model, prompt=prompt, max_tokens=2, extra_body=options)

    def jobs(self, key):
        return Client(self.settings.broker_url, api_key=key)

    def ask(self, method, path, body=None, **headers):
        with contextlib.closing(HTTPSConnection(*self.settings.http_address, context=self.trust)) as connection:
            connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def lines(self, name):
        lines = map(json.loads, self.settings.access_log.read_text().splitlines())
        return [line for line in lines if line["key"] == name]


@pytest.fixture(scope="module")
def office(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("office")
    issue_certificate(folder, folder, ["127.0.0.1", "llm.example.org"], 1)
    add_key(folder / "keys.json", "first", {})
    files = {"keys_file": "keys.json", "access_log": "access.jsonl", "https_certificate": CERTIFICATE, "https_key": KEY}
    settings = {"api_key": "sesame", "served_model_name": "small,large", "cors_origins": ORIGIN, "speculate": "off"}
    settings |= {name: folder / file for name, file in files.items()}
    # The round trip keeps an endless answer going for as long as a test needs, at little cost.
    with cluster(tiny, gateway=True, rtt_ms=20, **settings) as running:
        yield Office(running, folder)


def code_of(call, *arguments, **options):
    with pytest.raises(MidspanError) as refusal:
        call(*arguments, **options)
    return refusal.value.code


def test_a_key_has_one_prefix_cache_on_both_apis_and_no_other_key_shares_it(office):
    anna, ben = office.key(), office.key()
    hits = [office.complete(key, LETTER).usage.prompt_tokens_details.cached_tokens for key in (anna, ben, "sesame")]
    with office.jobs(anna) as client:
        assert client.generate(LETTER, max_tokens=1).usage.cached_tokens > 0
    assert hits == [0, 0, 0]


def test_a_key_cannot_reach_anothers_jobs_and_may_use_the_same_ids(office):
    with office.jobs(office.key()) as anna, office.jobs(office.key()) as ben, office.jobs("sesame") as shared:
        anna.submit("Hello", id="report", max_tokens=2)
        running = anna.stream(**ENDLESS, id="chat")
        next(running)
        for other in (ben, shared):
            assert code_of(other.result, "report") == "not_found"
            assert (other.delete("report"), other.cancel("report"), other.cancel("chat")) == (False, False, False)
        assert ben.generate("Hi", id="chat", max_tokens=1).id == "chat"
        ben.submit("Other", id="report", max_tokens=3)
        results = [eventually(lambda client=client: client.result("report")) for client in (anna, ben)]
        assert [result.usage.completion_tokens for result in results] == [2, 3]
        assert anna.cancel("chat") and list(running)[-1].choices[0].finish_reason == "cancelled"


def test_a_plain_nats_client_is_known_by_its_token_and_no_header_makes_it_another(office):
    victim, own = office.key("victim"), office.key("mallory")
    with office.jobs(victim) as client:
        client.submit("Hello", id="secret", max_tokens=1)
    (hash,) = [key.hash for key in read_keys(office.settings.keys_file) if key.name == "victim"]
    claims = [json.dumps({"user": user}) for user in ("victim", f"key:{hash}", "(api-key)", "")]
    forged = [{name: claim} for claim in claims for name in ("Nats-Request-Info", "nats-request-info")]
    forged += [
        {"Nats-Request-Info": f"x\r\nNats-Request-Info: {claim}\r\nNATS-REQUEST-INFO: {claim}"} for claim in claims
    ]
    forged += [{"Midspan-Key": hash}, {"Midspan-Route": "/v1/walrus", "Midspan-Address": "10.0.0.1"}]

    async def ask(token, all_headers):
        async with await nats.connect(office.settings.broker_url, token=token, name="Zoë") as connection:
            asking = (connection.request(jobs.RESULT, b'{"id": "secret"}', 10, headers=one) for one in all_headers)
            return {json.loads(one.data).get("error", {}).get("code") for one in await asyncio.gather(*asking)}

    assert asyncio.run(ask(victim, [None])) == {None}
    assert asyncio.run(ask(own, forged)) == {"not_found", "unauthorized"}
    assert {(line["route"], line["address"]) for line in office.lines("mallory")} == {(jobs.RESULT, "127.0.0.1")}
    for wrong in (None, hash):
        with office.jobs(wrong) as client:
            assert code_of(client.status) == "unauthorized"
    assert ("connect", 401, "127.0.0.1") in {
        (one["route"], one["status"], one["address"]) for one in office.lines(None)
    }


def test_revoking_a_key_ends_its_streams_and_its_open_connections(office):
    key = office.key("leaver")

    async def revoke_under_an_open_connection():
        connection = await nats.connect(office.settings.broker_url, token=key, allow_reconnect=False, error_cb=ignore)
        assert json.loads((await connection.request(jobs.STATUS, timeout=10)).data)["ready"]
        office.keys("revoke", "leaver")
        with contextlib.suppress(nats.errors.Error):  # The broker may be the quicker.
            assert b"unauthorized" in (await connection.request(jobs.GENERATE, b'{"prompt": "Hi"}', 2)).data
        async with asyncio.timeout(20):
            while not connection.is_closed:
                await asyncio.sleep(0.05)

    with office.jobs(key) as client, office.openai(key) as http:
        over_nats = client.stream(**ENDLESS)
        next(over_nats)
        over_http = http.completions.create(
            model="small", prompt="Hello", max_tokens=None, stream=True, extra_body={"ignore_eos": True}
        )
        asyncio.run(revoke_under_an_open_connection())
        assert code_of(list, over_nats) == "unauthorized"
        with pytest.raises(openai.APIError, match="API key"):
            list(over_http)
    with pytest.raises(openai.AuthenticationError):
        office.complete(key)
    assert [line["status"] for line in office.lines("leaver")] == [401, 401]


def test_tokens_spent_on_one_api_count_on_the_other_and_hold_stored_jobs_back(office):
    key = office.key("thrifty", tokens_per_minute=10)
    with office.jobs(key) as client, office.jobs("sesame") as other:
        spent = client.generate(LETTER, max_tokens=1).usage.prompt_tokens + 1
        with pytest.raises(openai.RateLimitError) as refusal:
            office.complete(key)
        assert 6 * (spent - 10) - 30 < int(refusal.value.response.headers["retry-after"]) <= 6 * (spent - 10) + 1
        http = anthropic.DefaultHttpxClient(verify=office.trust)
        claude = anthropic.Anthropic(base_url=office.settings.http_url, api_key=key, max_retries=0, http_client=http)
        with claude, pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
            claude.messages.create(model="small", max_tokens=1, messages=[{"role": "user", "content": "Hi"}])
        assert code_of(client.generate, "Hi") == "rate_limited"

        held = client.submit("Hi", max_tokens=1)
        later = other.submit("Hi", max_tokens=1)
        eventually(lambda: other.result(later))
        assert client.result(held) is None
        assert "stored" in {line["route"] for line in office.lines("(api-key)")}
        office.keys("set", "thrifty", "--tokens-per-minute", "any")
        assert eventually(lambda: client.result(held)).usage.completion_tokens == 1


def test_a_key_has_so_many_requests_at_once_and_a_list_of_prompts_takes_turns(office):
    key = office.key(max_requests=1)
    assert len(office.complete(key, ["a", "b", "c"]).choices) == 3
    with office.jobs(key) as client:
        running = client.stream(**ENDLESS)
        next(running)
        with pytest.raises(openai.RateLimitError) as refusal:
            office.complete(key)
        assert refusal.value.response.headers["retry-after"] == "1"
        assert code_of(client.preview, "Hi") == "rate_limited"
        running.close()
        assert eventually(lambda: client.generate("Hi", max_tokens=1)).finished


def test_a_model_or_a_priority_that_a_key_lacks_is_forbidden_on_both_apis(office):
    key = office.key(models=["small"], best_priority=5)
    with office.openai(key) as http:
        assert [model.id for model in http.models.list()] == ["small"]
    assert office.complete(key).choices
    for options in ({"model": "large"}, {"priority": 4}):
        with pytest.raises(openai.PermissionDeniedError):
            office.complete(key, **options)
    with office.jobs(key) as client, office.jobs(office.key(models=["embedder"])) as other:
        codes = {code_of(ask, "Hi", priority=4) for ask in (client.generate, client.submit)}
        assert codes | {code_of(other.generate, "Hi"), code_of(other.submit, "Hi")} == {"forbidden"}


@pytest.mark.parametrize("damage", [lambda file: file.write_text('{"version": 1, "ke'), lambda file: file.unlink()])
def test_a_keys_file_that_cannot_be_used_shuts_out_named_keys_until_it_is_mended(office, damage):
    key, file = office.key(), office.settings.keys_file
    whole = file.read_bytes()
    with office.jobs(key) as client:
        client.status()
        damage(file)
        try:
            with pytest.raises(MidspanError, match="cannot use its keys file"):
                client.generate("Hi")
            with pytest.raises(openai.InternalServerError, match="cannot use its keys file"):
                office.complete(key)
            assert office.ask("GET", "/v1/models").status == 503
            assert office.complete("sesame").choices
        finally:
            file.write_bytes(whole)
        assert client.generate("Hi", max_tokens=1).finished


def test_each_request_has_one_line_with_no_text_and_usage_sums_them(office, capsys):
    name = 'Zoë "Z" Müller.>*'
    key = office.key(name)
    usage = office.complete(key, LETTER, user="walrus").usage
    with office.openai(key) as http:
        options = {"max_tokens": None, "stream": True, "extra_body": {"ignore_eos": True}}
        with http.completions.create(model="small", prompt="walrus", **options) as stream:
            next(stream)
    eventually(lambda: len(office.lines(name)) == 2)
    assert office.ask("POST", "/v1/completions", b'{"walrus": 1}', x_api_key=key).status == 400
    assert office.ask("GET", "/v1/models/walrus", x_api_key=key).status == 404
    assert office.ask("GET", "/walrus?walrus").status == 404
    assert office.ask("POST", "/v1/messages", b"{}", x_api_key="walrus").status == 401
    eventually(lambda: office.lines(None)[-1]["route"] == "/v1/messages")

    whole, cut, *refused = office.lines(name)
    assert (whole["route"], whole["status"], whole["address"]) == ("/v1/completions", 200, "127.0.0.1")
    assert (whole["prompt_tokens"], whole["completion_tokens"]) == (usage.prompt_tokens, 2)
    assert 0 < whole["wait_ms"] < whole["first_token_ms"] < whole["total_ms"]
    assert cut["status"] == 499 and cut["completion_tokens"] > 0
    found = [(line["route"], line["status"]) for line in refused + office.lines(None)[-2:]]
    assert found == [("/v1/completions", 400), ("/v1/models/{name}", 404), ("unknown", 404), ("/v1/messages", 401)]
    assert not [word for word in ("walrus", "msk-", "sesame") if word in office.settings.access_log.read_text()]

    run_command(parse_arguments(["usage", "--json", "--access-log", str(office.settings.access_log)]))
    days = [day for day in json.loads(capsys.readouterr().out)["usage"] if day["key"] == name]
    sums = [sum(day[column] for day in days) for column in ("requests", "refused", "completion_tokens")]
    assert sums == [4, 2, 2 + cut["completion_tokens"]]


def test_only_listed_origins_get_cors_and_they_still_need_a_key(office):
    asking = {"access_control_request_method": "POST", "access_control_request_headers": "authorization,x-stainless-os"}
    allowed = office.ask("OPTIONS", "/v1/chat/completions", origin=ORIGIN, **asking)
    assert (allowed.status, allowed.headers["access-control-allow-origin"]) == (200, ORIGIN)
    assert "authorization" in allowed.headers["access-control-allow-headers"]
    keyless = office.ask("GET", "/v1/models", origin=ORIGIN)
    assert (keyless.status, keyless.headers["access-control-allow-origin"]) == (401, ORIGIN)
    assert keyless.headers["access-control-expose-headers"] == "retry-after, midspan-document-notes"
    for method in ("OPTIONS", "GET"):
        other = office.ask(method, "/v1/models", origin="https://example.org", x_api_key="sesame", **asking)
        assert "access-control-allow-origin" not in other.headers


def test_the_gateway_speaks_only_tls_and_takes_a_renewed_certificate_without_a_restart(office):
    def serial():
        plain = socket.create_connection(office.settings.http_address)
        with office.trust.wrap_socket(plain, server_hostname="llm.example.org") as connection:
            return connection.getpeercert()["serialNumber"]

    with contextlib.closing(HTTPConnection(*office.settings.http_address)) as plain, pytest.raises(ConnectionError):
        plain.request("GET", "/health")
        plain.getresponse()
    first = serial()
    assert [finding.status for finding in check_https(office.settings)] == ["failed"], "it has under a day"
    (office.folder / CERTIFICATE).write_text("half a renewal")
    assert serial() == first
    issue_certificate(office.folder, office.folder, ["llm.example.org", "127.0.0.1"], 20)
    assert serial() != first and office.ask("GET", "/health").status == 200
    assert 'days_left{holder="HTTPS"} 19.0' in office.ask("GET", "/metrics", authorization="Bearer sesame").text
    assert [finding.status for finding in check_https(office.settings)] == ["warning"]
