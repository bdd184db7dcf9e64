"""What is acknowledged is kept, and what has ended leaves the disk. The broker is real, and there is no model."""

import asyncio
import contextlib
import functools
import hashlib
import json
import random

import nats
import pytest
from stores import Broker, answer, desk_at, until

from midspan import MidspanError
from midspan.services.scheduler.jobs import durable
from midspan.services.scheduler.store import job_store, streams
from midspan.shared.protocol import jobs

SECOND = 1 / 3600
"""In the hours of `--job-retention-hours`."""


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(durable, "ERASE_SECONDS", 0.05)
    monkeypatch.setattr(durable, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(durable, "MAX_RETRY_SECONDS", 0.1)
    monkeypatch.setattr(job_store, "REFUSAL_SECONDS", 0.05)
    monkeypatch.setattr(streams, "WRITE_SECONDS", 0.2)


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path) as broker:
        yield broker


@pytest.fixture
def small(tmp_path):
    with Broker(tmp_path, megabytes=3) as broker:
        yield broker


@contextlib.contextmanager
def refused(code, match=None):
    with pytest.raises(MidspanError, match=match) as caught:
        yield
    assert caught.value.code == code


@in_a_loop
async def test_an_id_is_one_request_in_every_state(broker):
    schema = {"type": "object", "properties": {"a": {"const": None}}}
    request = {"logit_bias": {"1": 1, "2": 2}, "structured_outputs": {"json": schema}, "temperature": 1}
    respelt = {
        "temperature": 1.0,
        "structured_outputs": {"regex": None, "json": dict(reversed(schema.items()))},
        "logit_bias": {"2": 2, "1": 1},
        "seed": None,
        "stream": False,
    }
    others = [{"prompt": "Other"}, {"seed": 1}, {"user": "b"}, {"structured_outputs": {"json": {"type": "object"}}}]
    has_ended = {"finished": True, "cancelled": True, "running": False, "waiting": False}

    async def check(desk):
        for id, finished in has_ended.items():
            assert (await desk.submit(id, **respelt)).finished == finished
            for other in others:
                with refused("duplicate_id", "different request"):
                    await desk.submit(id, **request | other)

    async with desk_at(broker, max_running=1) as desk:
        for id in has_ended:
            await desk.submit(id, **request)
        assert await desk.durable.cancel("cancelled")
        await desk.end("finished", "Hi")
        await until(lambda: "running" in desk.running)
        await check(desk)
    async with desk_at(broker) as desk:
        await check(desk)
        await until(lambda: len(desk.requests) == 2)
        assert [one.id for one in desk.requests] == ["running", "waiting"]


@in_a_loop
async def test_of_racing_submits_one_request_wins(broker):
    async with desk_at(broker) as desk:
        prompts = ["A", "B", "C"] * 5
        replies = await asyncio.gather(*(desk.submit("id", prompt) for prompt in prompts), return_exceptions=True)
        (request,) = await until(lambda: desk.requests)
        codes = [getattr(reply, "code", None) for reply in replies]
        assert codes == [None if prompt == request.prompt else "duplicate_id" for prompt in prompts]


@in_a_loop
async def test_text_leaves_the_disk_while_other_jobs_stay(broker):
    async with desk_at(broker, max_running=2) as desk:
        await desk.submit("stays", "request-stays")
        await desk.complete("kept", "request-kept", "result-kept")
        await desk.complete("deleted", "request-deleted", "result-deleted")
        await desk.submit("runs", "request-runs")
        await desk.submit("waits", "request-waits")
        await desk.submit("cancelled", "request-cancelled")
        await until(lambda: "runs" in desk.running)
        assert broker.holds("result-deleted") and broker.holds("request-waits")

        assert await desk.durable.cancel("cancelled")
        for id in ("deleted", "waits", "runs"):
            assert await desk.delete(id)
            assert not await desk.delete(id)
            with refused("not_found"):
                await desk.result(id)
        gone = ["result-deleted", *(f"request-{id}" for id in ("kept", "deleted", "runs", "waits", "cancelled"))]
        await until(lambda: not any(map(broker.holds, gone)))
        assert list(desk.running) == ["stays"]
        assert not broker.holds("so far")
        assert broker.holds("request-stays")
        assert (await desk.result("kept")).text == "result-kept"
        await desk.complete("runs", "Its id is free", "Yes")


@in_a_loop
async def test_a_restart_erases_what_a_kill_left(broker, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(durable, "ERASE_SECONDS", 3600)
        async with desk_at(broker, job_retention_hours=0.5 * SECOND) as desk:
            await desk.submit("stays")
            await desk.complete("expired", "secret", "secret")
            await desk.complete("deleted", "secret", "secret")
            await desk.delete("deleted")
    broker.restart()
    await asyncio.sleep(0.5)
    assert broker.holds("secret")
    async with desk_at(broker) as desk:
        await until(lambda: not broker.holds("secret"))
        assert [request.id for request in desk.requests] == ["stays"]


@in_a_loop
async def test_a_result_is_kept_as_long_as_was_promised_and_no_longer(broker):
    async with desk_at(broker) as desk:
        await desk.complete("week", "Hello", "long-lived")
        await desk.submit("week, pending")
    async with desk_at(broker, job_retention_hours=2 * SECOND) as desk:
        await desk.end("week, pending", "long-lived")
        await until(lambda: desk.result("week, pending"))
        await desk.submit("moment")
    async with desk_at(broker) as desk:
        await desk.end("moment", "short-lived")
        assert (await until(lambda: desk.result("moment"))).text == "short-lived"
        await until(lambda: not broker.holds("short-lived"))
        with refused("not_found"):
            await desk.result("moment")
        await desk.submit("moment", "Its id is free")
    async with desk_at(broker, job_retention_hours=0.5 * SECOND) as desk:
        for id in ("week", "week, pending"):
            assert (await until(functools.partial(desk.result, id))).text == "long-lived"


@in_a_loop
async def test_a_large_result_comes_in_parts(broker):
    text = "".join(f"{number}é" for number in range(400_000))
    async with desk_at(broker) as desk:
        await desk.submit("large", "p" * (desk.connection.max_payload - 40))
        await desk.end("large", text)
        await until(lambda: not desk.durable.is_pending("large"))
    async with desk_at(broker) as desk:
        with refused("reply_too_large", '"part" from 1 to 3'):
            await desk.result("large")
        parts = [await desk.durable.result(jobs.ResultRequest("large", part)) for part in (1, 2, 3)]
        assert [headers["Midspan-Part"] for _, headers in parts] == ["1/3", "2/3", "3/3"]
        assert json.loads(b"".join(data for data, _ in parts))["choices"][0]["text"] == text
        with refused("invalid_request"):
            await desk.durable.result(jobs.ResultRequest("large", 4))


@in_a_loop
async def test_jobs_start_by_priority_and_users_take_turns(broker):
    async with desk_at(broker, max_running=1) as desk:
        desk.is_ready = False
        await desk.submit("last", priority=1)
        for number in range(4):
            await desk.submit(f"a{number}", user="a")
        for number in range(2):
            await desk.submit(f"b{number}", user="b")
    async with desk_at(broker, max_running=1) as desk:
        await until(lambda: desk.running)
        await desk.submit("urgent", user="a", priority=-1)
        for id in ("a0", "urgent", "b0", "a1", "b1", "a2", "a3", "last"):
            assert list(await until(lambda: desk.running)) == [id]
            await desk.end(id, "")


@in_a_loop
async def test_a_job_starts_again_until_it_has_lost_three_workers(broker):
    async with desk_at(broker) as desk:
        await desk.submit("id")
        for code in ("worker_lost", "unavailable", "overloaded", "worker_lost", "worker_lost"):
            await until(lambda: desk.running)
            assert await desk.result("id") is None
            desk.running.pop("id").send(jobs.Reply(id="id", finished=True, error=jobs.Failure(code, "")))
        assert (await until(lambda: desk.result("id"))).error.code == "worker_lost"


@in_a_loop
async def test_a_cancelled_job_keeps_what_it_had(broker):
    async with desk_at(broker) as desk:
        await desk.submit("id")
        await until(lambda: desk.running)
        assert await desk.durable.cancel("id")
        assert await desk.result("id") == answer("id", "so far", "cancelled")
        assert not await desk.durable.cancel("id")


@in_a_loop
async def test_only_so_many_jobs_may_wait(broker, monkeypatch):
    monkeypatch.setattr(durable, "MAX_PENDING", 3)
    async with desk_at(broker) as desk:
        replies = await asyncio.gather(*(desk.submit(str(number)) for number in range(5)), return_exceptions=True)
        assert [getattr(reply, "code", None) for reply in replies].count("overloaded") == 2


@in_a_loop
async def test_a_disk_that_another_program_fills_loses_nothing_and_heals(small, caplog):
    async with desk_at(small) as desk:
        await desk.complete("early", "Hello", "result-early")
        await desk.submit("fits", "request-fits")
        await desk.submit("does not fit")
        filler = small.fill()
        with refused("unavailable", "disk is full"):
            await desk.submit("refused", "p" * 50_000)
        assert "disk is full" in caplog.text

        await desk.end("fits", "r" * 20_000)
        await until(lambda: desk.result("fits"))
        await desk.end("does not fit", "r" * 900_000)
        await until(lambda: desk.delete("early"))
        await until(lambda: not small.holds("result-early") and not small.holds("request-fits"))
        assert await desk.result("does not fit") is None

        filler.unlink()
        assert len((await until(lambda: desk.result("does not fit"))).text) == 900_000
        await until(lambda: desk.submit("later"))
    small.restart()
    async with desk_at(small) as desk:
        assert [len((await desk.result(id)).text) for id in ("fits", "does not fit")] == [20_000, 900_000]
        assert [request.id for request in await until(lambda: desk.requests)] == ["later"]


@in_a_loop
async def test_a_disk_that_jobs_fill_empties_as_they_run_even_after_a_restart(small):
    ids = []
    async with desk_at(small) as desk:
        with refused("unavailable", "disk is full"):
            for number in range(200):
                await desk.submit(str(number), "p" * 30_000)
                ids.append(str(number))
    assert len(ids) > 60
    small.fill()
    small.restart()
    async with desk_at(small) as desk:
        for id in ids:
            await desk.end(id, f"result {id}")
        for id in ids:
            assert (await until(functools.partial(desk.result, id))).text == f"result {id}"
        await until(lambda: desk.submit("later", "p" * 900_000))


@in_a_loop
async def test_kills_at_random_moments_lose_nothing_and_bring_nothing_back(broker):
    draw = random.Random(1)
    acknowledged, results, deleted = set(), {}, set()

    async def work(desk, name):
        for number in range(10_000):
            id = f"{name}-{number}"
            await until(functools.partial(desk.submit, id, f"request {id}" + "p" * draw.choice([0, 0, 70_000])))
            acknowledged.add(id)
            for running in list(desk.running):
                desk.running.pop(running).send(answer(running, f"{draw.random()}" * draw.choice([1, 1, 7000])))
            other = draw.choice(sorted(acknowledged))
            with contextlib.suppress(MidspanError):
                if draw.random() < 0.3:
                    acknowledged.remove(other)
                    await desk.delete(other)
                    deleted.add(other)
                elif reply := await desk.result(other):
                    assert results.setdefault(other, reply.text) == reply.text

    def has_come_far(working, name):
        assert not working.done(), working.exception()
        return any(f"{name}-{number}" in acknowledged for number in range(10, 20))

    for name in range(8):
        async with desk_at(broker) as desk:
            working = asyncio.create_task(work(desk, name))
            await until(functools.partial(has_come_far, working, name))
            await asyncio.sleep(draw.uniform(0, 0.1))
            if name % 2:
                broker.restart()
                await asyncio.sleep(draw.uniform(0, 0.3))
            working.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await working

    assert results and deleted
    async with desk_at(broker) as desk:
        for id in acknowledged:
            reply = await desk.result(id)
            assert id not in results or reply.text == results[id]
        for id in deleted:
            with refused("not_found"):
                await desk.result(id)
        await until(lambda: not any(broker.holds(f'"id":"{id}"') for id in deleted))


async def write_format_1(broker, max_age, messages, purged=()):
    async with await nats.connect(broker.url, reconnect_time_wait=0.02, max_reconnect_attempts=1500) as connection:
        jetstream = connection.jetstream()
        await jetstream.add_stream(name="MIDSPAN_JOBS", subjects=["midspan.store.job.*"])
        results = {"max_age": max_age, "duplicate_window": 0.5}
        await jetstream.add_stream(name="MIDSPAN_RESULTS", subjects=["midspan.store.result.*"], **results)
        for (kind, id), body in messages.items():
            subject = f"midspan.store.{kind}.{hashlib.sha256(id.encode()).hexdigest()}"
            data = body if isinstance(body, bytes) else json.dumps({"version": 1, "id": id, "body": body}).encode()
            await jetstream.publish(subject, data)
            if kind == "job" and id in purged:
                await jetstream.purge_stream("MIDSPAN_JOBS", subject=subject)


def old_result(id, text):
    choice = {"index": 0, "text": text, "token_ids": [], "finish_reason": "stop"}
    return {"id": id, "finished": True, "choices": [choice]}


@in_a_loop
async def test_format_1_keeps_its_retention_and_loses_its_leftovers(broker):
    messages = {
        ("job", "waits"): {"prompt": "Hello"},
        ("job", "purged"): {"prompt": "leftover"},
        ("job", "damaged"): b"\xff",
        ("job", "future"): b'{"version":9,"id":"future","body":{"prompt":"not ours"}}',
        ("job", "wrong"): {"no such field": 1},
        ("result", "done"): old_result("done", "old result"),
        ("job", "done"): {"prompt": "leftover"},
    }
    await write_format_1(broker, 4, messages, purged=["purged"])
    async with desk_at(broker, job_retention_hours=0.4 * SECOND) as desk:
        await desk.end("waits", "new result")
        await until(lambda: not broker.holds("leftover"))
        await asyncio.sleep(0.6)
        assert [(await desk.result(id)).text for id in ("waits", "done")] == ["new result", "old result"]
        assert (await desk.result("wrong")).error.code == "invalid_request"
        with refused("duplicate_id", "earlier release"):
            await desk.submit("done")
        assert (await desk.submit("waits")).finished
        for id in ("damaged", "future"):
            with refused("unavailable", "damaged, or of a version"):
                await desk.result(id)
        await until(lambda: not broker.holds("old result") and not broker.holds("new result"))
        assert broker.holds("not ours")


@in_a_loop
async def test_format_1_is_read_where_there_is_no_room_to_move_it(small):
    await write_format_1(small, 3600, {("result", str(id)): old_result(str(id), "r" * 900_000) for id in range(2)})
    async with desk_at(small) as desk:
        await asyncio.sleep(0.5)
        assert [len((await desk.result(id)).text) for id in "01"] == [900_000] * 2
    async with desk_at(small) as desk:
        assert [len((await desk.result(id)).text) for id in "01"] == [900_000] * 2


@in_a_loop
async def test_a_store_of_a_later_version_is_left_alone(broker):
    async with desk_at(broker) as desk:
        await desk.connection.jetstream().add_stream(name="MIDSPAN_STORE_3_1", subjects=["later"])
    async with desk_at(broker) as desk:
        with refused("unavailable", "of a later version"):
            await desk.submit("id")
        assert len(await desk.connection.jetstream().streams_info()) == 1
