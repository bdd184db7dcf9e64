"""Files and batches through OpenAI's client, and the job API over HTTP, on one real cluster with named keys."""

import asyncio
import base64
import csv
import json
import os
import random
import signal
import subprocess
import uuid

import httpx2
import openai
import pytest
from documents import docx_of, pdf_of
from processes import MIDSPAN, cluster, eventually, midspan

from midspan import AsyncClient, Client, MidspanError
from midspan.cli.arguments import parse_arguments
from midspan.cli.keys import add_key
from midspan.cli.main import run_command
from midspan.services.gateway.batches.batch import load_batch, save_batch
from midspan.services.gateway.batches.runner import Runner
from midspan.services.gateway.catalogue import Catalogue
from midspan.services.gateway.relay import Relay
from midspan.services.gateway.visit import Visit
from midspan.shared.access.keyring import Keyring
from midspan.shared.protocol.identity import proof_of

CHAT = "/v1/chat/completions"
ENDLESS = {"max_tokens": 8000, "ignore_eos": True}
SCHEMA = {
    "properties": {"party": {"enum": ["=1+1", "-2", "@x"]}, "code": {"const": "007"}, "fee": {"const": -1.5}},
    "required": ["party", "code", "fee"],
}


@pytest.fixture(scope="module")
def running(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("batches")
    add_key(folder / "keys.json", "first", {})
    settings = {"keys_file": folder / "keys.json", "data_dir": folder / "data", "access_log": folder / "access.jsonl"}
    with cluster(tiny, gateway=True, unsplit=True, max_running=2, served_model_name="small", **settings) as running:
        yield running


def new_key(running, name=None, **limits):
    return add_key(running.settings.keys_file, name or uuid.uuid4().hex, limits)


def openai_of(running, key):
    return openai.OpenAI(base_url=f"{running.settings.http_url}/v1", api_key=key, max_retries=0)


@pytest.fixture
def key(running):
    return new_key(running)


@pytest.fixture
def api(running, key):
    with openai_of(running, key) as api:
        yield api


@pytest.fixture
def jobs(running, key):
    with Client(running.settings.http_url, api_key=key) as client:
        yield client


def asking(content, **options):
    return {"model": "small", "messages": [{"role": "user", "content": content}], "max_tokens": 4, "seed": 1} | options


def start(api, bodies, endpoint=CHAT, **options):
    lines = [{"custom_id": f"n{n}", "method": "POST", "url": endpoint, "body": body} for n, body in enumerate(bodies)]
    content = "\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines).encode("utf-8-sig")
    file = api.files.create(file=("in.jsonl", content), purpose="batch")
    return api.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options)


def when(api, batch, status):
    def look():
        try:
            now = api.batches.retrieve(batch.id)
        except (openai.APIConnectionError, openai.InternalServerError):
            return None
        return now.status == status and now

    return eventually(look)


def lines_of(api, file_id):
    return {line["custom_id"]: line for line in map(json.loads, api.files.content(file_id).content.splitlines())}


def test_a_file_comes_back_whole_and_only_its_own_key_reaches_it(running, api):
    content = random.Random(0).randbytes(1_000_000)
    big = api.files.create(file=("Grüße <b>.bin", content), purpose="user_data")
    brief = {"anchor": "created_at", "seconds": 3600}
    others = [api.files.create(file=("a", b"a"), purpose="batch", expires_after=brief) for _ in range(2)]
    assert (big.filename, big.bytes) == ("Grüße <b>.bin", len(content)) and api.files.retrieve(big.id) == big
    assert api.files.content(big.id).content == content
    assert abs(others[0].expires_at - others[0].created_at - 3600) < 5
    assert list(api.files.list(limit=1)) == [*reversed(others), big]
    assert list(api.files.list(purpose="batch", order="asc")) == others
    with openai_of(running, new_key(running)) as stranger:
        assert not list(stranger.files.list())
        for call in stranger.files.retrieve, stranger.files.content, stranger.files.delete:
            with pytest.raises(openai.NotFoundError):
                call(big.id)
    assert api.files.delete(big.id).deleted
    with pytest.raises(openai.NotFoundError, match="there is no file"):
        api.files.content(big.id)


def test_each_line_gets_the_live_routes_answer_or_its_own_error(running, api, jobs):
    scan = api.files.create(file=("lease.pdf", pdf_of(["The rent is due.", ""])), purpose="user_data")
    good = [asking("a\u2028b"), asking([{"type": "file", "file": {"file_id": scan.id}}]), asking("c", n=2)]
    bad = [asking("a", colour=1), asking("a", model="nobody"), asking("a", stream=True), asking("word " * 40000)]
    late = asking("a", timeout_ms=1, **ENDLESS)
    batch = when(api, start(api, [*good, *bad, late], metadata={"case": "7"}), "completed")
    assert batch.request_counts.to_dict() == {"total": 8, "completed": 3, "failed": 5}
    assert batch.metadata == {"case": "7"} and batch.completed_at >= batch.in_progress_at
    answers = lines_of(api, batch.output_file_id)
    for number, body in enumerate(good):
        wanted = [choice.message.content for choice in api.chat.completions.create(**body).choices]
        assert [one["message"]["content"] for one in answers[f"n{number}"]["response"]["body"]["choices"]] == wanted
    assert "2" in answers["n1"]["response"]["document_notes"][0]
    statuses = [line["response"]["status_code"] for line in lines_of(api, batch.error_file_id).values()]
    assert statuses == [400, 404, 400, 400, 504]
    eventually(lambda: jobs.states([f"{batch.id}/0", f"{batch.id}/7"]) == ["not_found"] * 2)
    with pytest.raises(openai.BadRequestError, match="completed already"):
        api.batches.cancel(batch.id)
    with openai_of(running, new_key(running)) as stranger, pytest.raises(openai.NotFoundError):
        stranger.batches.retrieve(batch.id)


def test_a_batch_takes_the_other_endpoints_and_holds_a_key_to_its_models(running, api):
    batch = when(api, start(api, [{"input": "Hi", "max_output_tokens": 3}], "/v1/responses"), "completed")
    assert lines_of(api, batch.output_file_id)["n0"]["response"]["body"]["usage"]["output_tokens"] == 3
    with openai_of(running, new_key(running, models=["small"])) as limited:
        bodies = [{"prompt": "a"}, {"prompt": "a", "model": running.settings.model}, {"prompt": ["a", "b"]}]
        batch = when(limited, start(limited, bodies, "/v1/completions"), "completed")
        errors = lines_of(limited, batch.error_file_id)
    assert {id: line["response"]["status_code"] for id, line in errors.items()} == {"n1": 403, "n2": 400}


def test_a_file_with_a_wrong_line_fails_whole_and_names_each(api):
    line = {"custom_id": "a", "method": "POST", "url": CHAT, "body": {}}
    text = "\n".join([json.dumps(line), "", json.dumps(line), "{", json.dumps(line | {"custom_id": "b", "url": "/"})])
    file = api.files.create(file=("in.jsonl", text.encode()), purpose="batch")
    batch = api.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    found = [(error.line, error.code) for error in batch.errors.data]
    assert batch.status == "failed" and found == [
        (3, "duplicate_custom_id"),
        (4, "invalid_json_line"),
        (5, "mismatched_url"),
    ]


def test_cancelling_keeps_what_was_answered_and_deleting_takes_the_text_off_the_disk(running, api, jobs):
    secret = uuid.uuid4().hex
    batch = start(api, [asking(secret), *[asking(secret, **ENDLESS)] * 4])
    eventually(lambda: api.batches.retrieve(batch.id).request_counts.completed == 1)
    api.batches.cancel(batch.id)
    batch = when(api, batch, "cancelled")
    assert list(lines_of(api, batch.output_file_id)) == ["n0"]
    assert [line["error"]["code"] for line in lines_of(api, batch.error_file_id).values()] == ["batch_cancelled"] * 4

    def is_on_disk():
        files = (path for path in running.settings.data_dir.rglob("*.blk"))
        try:
            return any(secret.encode() in path.read_bytes() for path in files)
        except FileNotFoundError:
            return True

    unfinished = when(api, start(api, [asking(secret, **ENDLESS)] * 3), "in_progress")
    assert [one.id for one in api.batches.list()] == [unfinished.id, batch.id] and is_on_disk()
    for one in batch, unfinished:
        assert api.delete(f"/batches/{one.id}", cast_to=object)["deleted"]
        api.files.delete(one.input_file_id)
    assert not list(api.files.list()) and not list(api.batches.list()) and not jobs.status()["running"]
    eventually(lambda: not is_on_disk(), 40)


@pytest.mark.parametrize("half_ended", [False, True])
def test_a_closed_window_ends_a_batch_once_however_many_gateways_see_it(running, api, key, half_ended):
    async def close_window_and_race(id):
        async with AsyncClient(running.url_for("gateway")) as client:
            known = Keyring(running.settings.keys_file, None).find(proof_of(key))
            relay = Relay(client, Visit(None, known, key), "/v1/batches")
            batch, revision = await load_batch(relay.objects, id)
            batch.expires_at = batch.created_at
            assert await save_batch(relay.objects, batch, revision)
            assert not await save_batch(relay.objects, batch, revision)
            if half_ended:  # As a gateway leaves it that stops after its first step.
                await relay.cancel(batch.job_ids[1])
            runners = [Runner(relay, Catalogue(client, running.settings), batch, asyncio.Semaphore()) for _ in range(3)]
            await asyncio.gather(*(runner.advance() for runner in runners), return_exceptions=True)

    batch = when(api, start(api, [asking("a"), asking("b", **ENDLESS)]), "in_progress")
    eventually(lambda: api.batches.retrieve(batch.id).request_counts.completed)
    asyncio.run(close_window_and_race(batch.id))
    batch = when(api, batch, "expired")
    assert list(lines_of(api, batch.output_file_id)) == ["n0"]
    assert lines_of(api, batch.error_file_id)["n1"]["error"]["code"] == "batch_expired"
    eventually(lambda: len(list(api.files.list(purpose="batch_output"))) == 2, 10)


@pytest.mark.slow
def test_a_batch_outlives_every_process(running, api):
    wanted = api.chat.completions.create(**asking("a")).choices[0].message.content
    batch = start(api, [asking("a")] * 150)
    eventually(lambda: api.batches.retrieve(batch.id).request_counts.completed)
    for name in "gateway", "scheduler", "nats-server":
        running.processes[name].kill()
        running.processes[name].wait()
    eventually(lambda: running.restart_dead() or all(one.poll() is None for one in running.processes.values()))
    answers = lines_of(api, when(api, batch, "completed").output_file_id).values()
    assert [line["response"]["body"]["choices"][0]["message"]["content"] for line in answers] == [wanted] * 150


def test_a_named_keys_job_may_be_silent_for_as_long_as_it_takes(api):
    """The gateway asks after a job that is silent, and must do so under the job's key."""
    with pytest.raises(openai.InternalServerError, match="did not finish within 1500 ms"):
        api.post("/chat/completions", body=asking("a", timeout_ms=1500, **ENDLESS), cast_to=object)


def test_the_python_client_gives_the_same_over_http_as_over_nats(running, key, jobs):
    request = {"prompt": "a\u2028b", "max_tokens": 6, "seed": 2, "include": ["prompt_text"]}
    with Client(running.settings.broker_url, api_key=key) as near:
        wanted = near.generate(**request)
        assert jobs.generate(**request).choices == wanted.choices and wanted.prompt_text == "a\u2028b"
        assert "".join(delta.text for delta in jobs.stream(**request)) == wanted.text
        assert jobs.detokenize(jobs.tokenize("a\u2028b")) == "a\u2028b"
        large = jobs.submit(**request | {"include": ["logits"], "max_tokens": 12})
        assert eventually(lambda: jobs.result(large)) == near.result(large)
        assert jobs.states([large, "none"]) == ["completed", "not_found"] and jobs.delete(large)
        stream = jobs.stream("a", **ENDLESS)
        next(stream)
        stream.close()
        eventually(lambda: not near.status()["running"], 10)
    with pytest.raises(MidspanError, match="min_p") as refusal:
        jobs.generate("a", min_p=2)
    assert refusal.value.code == "invalid_request"
    url = f"{running.settings.http_url}/midspan/v1/generate"
    assert httpx2.post(url, json=request, headers={"x-api-key": key}).json()["choices"][0]["text"] == wanted.text


@pytest.fixture
def command(running, key, capsys, monkeypatch):
    def run(*words):
        try:
            run_command(parse_arguments(list(map(str, words))))
        except SystemExit as exit:
            return exit.code, capsys.readouterr()

    monkeypatch.setenv("MIDSPAN_URL", f"{running.settings.http_url}/v1/")
    monkeypatch.setenv("MIDSPAN_API_KEY", key)
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    return run


def test_the_commands_need_the_right_key_and_send_nothing_in_clear(command):
    status, printed = command("status")
    assert status == 0 and "ready" in printed.out
    for flags, cause in [
        (["--api-key", "wrong"], "key"),
        (["--url", "http://192.0.2.1"], "in clear"),
        (["--url", "llm.example.org"], "must look like https://"),
        (["--url", f"{os.environ['MIDSPAN_URL']}x"], "no Midspan gateway"),
    ]:
        with pytest.raises(MidspanError, match=cause):
            command("status", *flags)


def test_an_attachment_reaches_the_model_in_generate_and_in_chat(api, command, tmp_path):
    (file := tmp_path / "the lease.docx").write_bytes(docx_of(["The rent is due."]))
    part = {"filename": file.name, "file_data": base64.b64encode(file.read_bytes()).decode()}
    prompt = api.post("/documents", body=part, cast_to=object)["prompt"]
    wanted = api.chat.completions.create(**asking(f"{prompt}\n\nWhen?")).choices[0].message.content
    flags = "--max-tokens", 4, "--seed", 1
    assert command("generate", "When?", "--no-stdin", "--attach", file, *flags)[1].out == f"{wanted}\n"
    chat = midspan("chat", *flags, input=f"/attach /no/such\n/attach '{file}'\nWhen?\n")
    assert chat.stdout == f"{wanted}\n" and "cannot read /no/such" in chat.stderr


def stored_runs(running, name):
    lines = map(json.loads, running.settings.access_log.read_text().splitlines())
    return sum(line["key"] == name and line["route"] == "stored" and line["status"] == 200 for line in lines)


def test_extract_gives_each_document_a_row_and_a_second_run_answers_only_what_is_new(running, command, tmp_path):
    (tmp_path / "old").mkdir()
    files = {
        "=a.pdf": pdf_of(["One", ""]),
        "b.docx": docx_of(["Two"]),
        "c.txt": b"word " * 40000,
        "d.pdf": pdf_of([""]),
        "old/Grüße.txt": b"Three",
        "~$b.docx": b"lock",
        "schema.json": json.dumps(SCHEMA).encode("utf-8-sig"),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    os.mkfifo(tmp_path / "pipe")
    out = tmp_path / "out.csv"
    words = "extract", tmp_path, "--schema", tmp_path / "schema.json", "--out", out, "--api-key", new_key(running, "x")
    status, printed = command(*words)
    rows = list(csv.DictReader(out.read_text("utf-8-sig").splitlines()))
    assert status == 1 and "6/6" in printed.err
    assert [row["file"] for row in rows] == ["'=a.pdf", "b.docx", "c.txt", "d.pdf", "old/Grüße.txt", "pipe"]
    for row, cause in zip(rows, ["", "", "too long", "OCR", "", "not a file"], strict=True):
        assert cause in row["error"] and bool(row["error"]) == bool(cause)
        assert (row["party"][:1], row["code"], row["fee"]) == (("", "", "") if cause else ("'", "'007", "-1.5"))
    assert "2" in rows[0]["notes"]

    (tmp_path / "e.txt").write_text("Four")
    command(*words)
    assert len(out.read_text("utf-8-sig").splitlines()) == 8 and stored_runs(running, "x") == 4
    (tmp_path / "schema.json").write_text('{"properties": {"a": {"$ref": "#/nowhere"}}}')
    with pytest.raises(MidspanError, match="nowhere"):
        command(*words)


@pytest.mark.slow
def test_a_file_of_requests_loses_nothing_to_an_interrupt_or_an_outage(running, command, tmp_path):
    (file := tmp_path / "in.jsonl").write_text('"a"\n' * 30)
    words = "generate", "--file", file, "--no-stdin", "--min-tokens", 30, "--max-tokens", 30, "--concurrency", 2
    words += "--api-key", new_key(running, "resumer")

    def begin():
        heed_interrupts = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
        return subprocess.Popen([*MIDSPAN, *map(str, words)], **pipes, preexec_fn=heed_interrupts)

    with begin() as first:
        early = [first.stdout.readline() for _ in range(3)]
        first.send_signal(signal.SIGINT)
        assert b"to resume" in first.communicate()[1] and first.returncode == 130
    with begin() as second:
        assert [second.stdout.readline() for _ in range(3)] == early
        running.processes["gateway"].kill()
        running.processes["gateway"].wait()
        eventually(lambda: running.restart_dead() or running.processes["gateway"].poll() is None)
        rest, news = second.communicate()
    assert second.returncode == 0 and b"waiting for the server" in news
    assert len(rest.splitlines()) == 27 and stored_runs(running, "resumer") == 30
    _, third = command(*words)
    assert json.loads(third.out.split("\n")[0])["choices"] != json.loads(early[0])["choices"], "it has begun anew"
