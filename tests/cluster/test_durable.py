"""Submitted jobs, on a real JetStream."""

import asyncio
import hashlib
import time
from functools import partial

import nats
import pytest
from processes import Services, cluster, eventually, raw_request

from midspan import Client, MidspanError

STORY = {"prompt": "Once upon a time", "max_tokens": 40, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def running(tiny):
    with cluster(tiny, rtt_ms=10, speculate="off", max_running=2) as running:
        yield running


@pytest.fixture
def client(running):
    with Client(running.settings.broker_url) as client:
        eventually(lambda: running.restart_dead() or client.status()["ready"])
        yield client


def with_streams(url, use):
    async def connect():
        async with await nats.connect(url) as connection:
            return await use(connection.jetstream())

    return asyncio.run(connect())


def stored(url, stream):
    return with_streams(url, lambda streams: streams.stream_info(stream)).state.messages


def test_a_job_gives_one_result_and_a_repeated_id_is_the_same_job(running, client):
    url, id = running.url_for("scheduler"), "a.b * > \n ü"
    assert raw_request(url, "midspan.v1.submit", STORY | {"id": id}) == {"id": id, "finished": False}
    assert raw_request(url, "midspan.v1.result", {"id": id}) == {"id": id, "finished": False}
    assert client.submit("Something else", id=id) == id
    result = eventually(lambda: client.result(id))
    assert result.id == id and result.choices == client.generate(**STORY).choices
    assert raw_request(url, "midspan.v1.submit", {"prompt": "Again", "id": id}) == {"id": id, "finished": True}
    assert client.result(id) == result
    eventually(lambda: (stored(url, "MIDSPAN_JOBS"), stored(url, "MIDSPAN_RESULTS")) == (0, 1))


@pytest.mark.parametrize(
    "names", [["scheduler"], ["nats-server"], ["scheduler", "nats-server", "edge", "cloud"]], ids=str
)
def test_acknowledged_jobs_survive_a_kill(running, client, names):
    url, expected = running.url_for("scheduler"), client.generate(**STORY).choices
    early = eventually(partial(client.result, client.submit("Hello", max_tokens=3)))
    before, ids = stored(url, "MIDSPAN_RESULTS"), [client.submit(**STORY) for _ in range(3)]
    for name in names:
        running.processes[name].kill()
    for id in ids:
        assert eventually(lambda id=id: running.restart_dead() or client.result(id)).choices == expected
    assert client.result(early.id) == early, "a result never changes, though this one had no seed"
    eventually(lambda: (stored(url, "MIDSPAN_JOBS"), stored(url, "MIDSPAN_RESULTS")) == (0, before + 3))


def test_a_job_can_be_cancelled_before_or_while_it_runs(client):
    ids = [client.submit(**STORY | {"max_tokens": 5000}) for _ in range(3)]
    eventually(lambda: client.status()["running"] == 2)
    for id in reversed(ids):
        assert client.cancel(id)
        assert eventually(lambda id=id: client.result(id)).choices[0].finish_reason == "cancelled"
        assert not client.cancel(id)
    time.sleep(0.5)
    assert client.status()["running"] == 0


def test_what_cannot_run_is_refused_and_what_fails_has_its_error_as_its_result(running, client):
    for call, code in [
        (lambda: client.submit(), "invalid_request"),
        (lambda: client.submit("Hello", stream=True), "invalid_request"),
        (lambda: client.submit("word " * 40000), "prompt_too_long"),
        (lambda: client.result("unheard of"), "not_found"),
    ]:
        with pytest.raises(MidspanError) as error:
            call()
        assert error.value.code == code
    for options, code in [
        ({"timeout_ms": 1}, "timeout"),
        ({"max_tokens": 9, "include": ["logits"]}, "reply_too_large"),
    ]:
        id = client.submit(**STORY | options)
        failed = eventually(
            lambda id=id: raw_request(running.settings.broker_url, "midspan.v1.result", {"id": id}).get("error")
        )
        assert failed["code"] == code


def test_version_1_opens_and_what_cannot_be_read_is_left_alone(running, client):
    client.submit("Hello", max_tokens=1)
    records = {
        ("job", "damaged"): b"\xff",
        ("job", "future"): b'{"version":2,"id":"future","body":{"prompt":"Hello"}}',
        ("job", "old"): b'{"version":1,"id":"old","body":{"max_tokens":2,"prompt":"Hello","ignore_eos":true}}',
        ("result", "done"): b'{"version":1,"id":"done","body":{"id":"done","finished":true,"choices":'
        b'[{"index":0,"text":"Hi","token_ids":[7],"finish_reason":"length"}]}}',
    }
    for (kind, id), record in records.items():
        subject = f"midspan.store.{kind}.{hashlib.sha256(id.encode()).hexdigest()}"
        with_streams(running.url_for("scheduler"), lambda streams, message=(subject, record): streams.publish(*message))
    client.submit("Hello", max_tokens=1)
    assert eventually(lambda: client.result("old")).usage.completion_tokens == 2 and client.result("done").text == "Hi"
    for id, cause in ("future", "stored in version 2"), ("damaged", "is damaged"):
        with pytest.raises(MidspanError, match=cause):
            client.result(id)
    eventually(lambda: stored(running.url_for("scheduler"), "MIDSPAN_JOBS") == 2)


def test_a_job_needs_jetstream_but_no_workers_and_its_result_expires(tiny, tmp_path):
    with Services() as services, Client(services.url) as client:
        plain = services.broker()
        services.start("scheduler", tiny, "--job-retention-hours", 0.0005)
        eventually(client.status)
        with pytest.raises(MidspanError, match="submitted jobs need JetStream"):
            client.submit("Hello")
        plain.kill()
        plain.wait()
        services.broker("-js", "-sd", tmp_path)
        id = eventually(lambda: client.submit("Hello", id="waits"))
        time.sleep(2.5)
        assert client.result(id) is None and client.cancel(id) and client.result(id), "a job outlasts the retention"
        eventually(lambda: "error" in raw_request(services.url, "midspan.v1.result", {"id": id}), 20)
