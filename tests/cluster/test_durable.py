"""Submitted jobs, on a real JetStream."""

import time
from functools import partial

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


def test_a_job_gives_one_result_and_a_repeated_request_is_the_same_job(running, client):
    url, id = running.url_for("scheduler"), "a.b * > \n ü"
    assert raw_request(url, "midspan.v1.submit", STORY | {"id": id}) == {"id": id, "finished": False}
    assert raw_request(url, "midspan.v1.result", {"id": id}) == {"id": id, "finished": False}
    assert client.submit(**STORY, id=id, top_k=None) == id
    result = eventually(lambda: client.result(id))
    assert result.id == id and result.choices == client.generate(**STORY).choices
    assert raw_request(url, "midspan.v1.submit", STORY | {"id": id}) == {"id": id, "finished": True}
    assert raw_request(url, "midspan.v1.submit", {"prompt": "Other", "id": id})["error"]["code"] == "duplicate_id"
    assert client.result(id) == result


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [["scheduler"], ["nats-server"], ["scheduler", "nats-server", "edge", "cloud"]], ids=str
)
def test_acknowledged_jobs_survive_a_kill(running, client, names):
    expected = client.generate(**STORY).choices
    early = eventually(partial(client.result, client.submit("Hello", max_tokens=3)))
    ids = [client.submit(**STORY) for _ in range(3)]
    for name in names:
        running.processes[name].kill()
    for id in ids:
        assert eventually(lambda id=id: running.restart_dead() or client.result(id)).choices == expected
    assert client.result(early.id) == early, "a result never changes, though this one had no seed"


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
    id = client.submit(**STORY, timeout_ms=1)
    failed = eventually(lambda: raw_request(running.settings.broker_url, "midspan.v1.result", {"id": id}).get("error"))
    assert failed["code"] == "timeout"


def test_a_result_larger_than_the_broker_carries_is_read_in_parts(running, client):
    request = STORY | {"max_tokens": 4, "include": ["logits"]}
    id = client.submit(**request)
    assert eventually(lambda: client.result(id)).choices == client.generate(**request).choices
    error = raw_request(running.settings.broker_url, "midspan.v1.result", {"id": id})["error"]
    assert error["code"] == "reply_too_large" and '"part" from 1 to' in error["message"]


def test_a_job_can_be_deleted_while_it_runs_and_until_then_its_id_is_taken(client):
    client.submit(**STORY | {"max_tokens": 5000, "id": "stored"})
    stream = client.stream(**STORY | {"max_tokens": 5000, "id": "streamed"})
    next(stream)
    for call in lambda: client.generate("Hello", id="stored"), lambda: client.submit("Hello", id="streamed"):
        with pytest.raises(MidspanError) as error:
            call()
        assert error.value.code == "duplicate_id"
    stream.close()
    assert client.delete("stored") and not client.delete("stored")
    eventually(lambda: client.status()["running"] == 0)
    with pytest.raises(MidspanError, match="no job has this id"):
        client.result("stored")


def test_jobs_without_a_seed_each_draw_their_own(client):
    ids = [client.submit(**STORY | {"seed": None, "max_tokens": 8}) for _ in range(2)]
    first, second = (eventually(partial(client.result, id)) for id in ids)
    assert first.choices != second.choices


@pytest.mark.slow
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
