"""The broker that `up` starts, with a stand-in for the scheduler that repeats what it is sent."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import stat
import subprocess
import time
from pathlib import Path

import nats
import pytest
from processes import eventually

from midspan import AsyncClient, MidspanError
from midspan.doctor.broker import why_unreachable
from midspan.launcher import account_pool, auth_callout
from midspan.launcher.broker import Broker
from midspan.launcher.user_config import UserConfig
from midspan.shared.clients.connect import connect_caller
from midspan.shared.config.settings import Settings
from midspan.shared.protocol import jobs
from midspan.shared.protocol.addresses import broker_address
from midspan.shared.transport.bus import Bus
from midspan.shared.transport.logins import default_folder, service_url
from midspan.shared.transport.ports import free_port

SAMPLES = Path(__file__).parent.parent / "release" / "samples"
SNOOPING = ">", "_INBOX.>", "_INBOX.*.*", "_R_.>", "midspan.>", "midspan.v1.generate", "$JS.>", "$SYS.>"


@contextlib.contextmanager
def running(scratch, **given):
    settings = Settings(**{"nats_port": free_port()} | given)
    with contextlib.closing(Broker(settings, scratch, stores_jobs=True)) as broker:
        broker.open()
        broker.url, broker.settings, broker.process = settings.broker_url, settings, broker.start()
        try:
            broker.wait_until_ready(broker.process)
            yield broker
        finally:
            broker.process.kill()
            broker.process.wait()


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with running(tmp_path_factory.mktemp("broker")) as started:
        yield started


async def ignore(_):
    pass


def connect(url, **options):
    return nats.connect(url, allow_reconnect=False, error_cb=ignore, connect_timeout=20, **options)


async def listen(connection, *subjects):
    heard = []

    async def note(message):
        heard.append(message)

    for subject in subjects:
        await connection.subscribe(subject, cb=note)
    await settle(connection)
    return heard


async def settle(*connections):
    for connection in connections:
        await connection.flush()
        await connection.flush()  # The first ping overtakes what has not been written yet.
    await asyncio.sleep(0.02)


async def streams_of(broker):
    async with await connect(broker.url_for("scheduler")) as scheduler:
        return {one.config.name: one.state.messages for one in await scheduler.jetstream().streams_info()}


@pytest.mark.parametrize("who", ["caller", "gateway", "edge", "cloud"])
def test_no_one_else_hears_a_callers_request_its_replies_or_the_store(broker, who):
    async def run():
        async with (
            await connect(broker.url_for("scheduler")) as scheduler,
            await connect(broker.url) as caller,
            await connect(broker.url if who == "caller" else broker.url_for(who)) as other,
        ):
            overheard = await listen(other, *SNOOPING)
            requests = await scheduler.subscribe(jobs.GENERATE)
            await settle(scheduler)
            replies = await caller.subscribe(caller.new_inbox())
            await caller.publish(jobs.GENERATE, b"walrus", reply=replies.subject)
            request = await requests.next_msg(10)
            for subject in (request.reply, request.reply, request.reply, "midspan.store.job.1"):
                await scheduler.publish(subject, request.data)
            assert [(await replies.next_msg(10)).data for _ in range(3)] == [b"walrus"] * 3
            await settle(scheduler, other)
            assert not overheard

    asyncio.run(run())


@pytest.mark.parametrize(
    ("who", "passes"),
    [
        ("caller", {jobs.STATUS}),
        ("gateway", {jobs.STATUS}),
        ("cloud", {"midspan.span.a.down.heartbeat"}),
        ("edge", {"midspan.site.a.result", "midspan.span.a.down.heartbeat", "midspan.span.a.up.control"}),
    ],
)
def test_each_reaches_only_its_own_subjects_whatever_reply_or_trace_it_asks_for(broker, who, passes):
    subjects = [jobs.STATUS, "midspan.site.a.plan", "midspan.site.a.result", "midspan.store.job.1"]
    subjects += ["midspan.span.a.down.heartbeat", "midspan.span.a.up.control", "$JS.API.STREAM.DELETE.KEPT"]
    subjects += ["$JS.API.ACCOUNT.PURGE.LOCAL", "$SYS.REQ.SERVER.PING.CONNZ", "$SYS.REQ.USER.AUTH"]

    async def run():
        async with (
            await connect(broker.url_for("scheduler")) as scheduler,
            await connect(broker.url if who == "caller" else broker.url_for(who)) as other,
        ):
            await scheduler.jetstream().add_stream(name="KEPT", subjects=["kept"])
            heard, answers = await listen(scheduler, "midspan.>"), await listen(other, "_INBOX.>")
            for subject in subjects:
                await other.publish(subject, b"", reply="_INBOX.mine")
            if jobs.STATUS in passes:
                for subject in subjects:
                    await other.publish(jobs.STATUS, b"", reply=subject, headers={"Nats-Trace-Dest": subject})
            await settle(other, scheduler)
            for request in [one for one in heard if one.subject == jobs.STATUS and one.reply]:
                await scheduler.publish(request.reply, b"{}")
            await settle(scheduler, other)
            assert {message.subject for message in heard} == passes
            assert {message.data for message in answers} <= {b"{}", b""}
        assert "KEPT" in await streams_of(broker)

    asyncio.run(run())


@pytest.mark.parametrize("who", ["caller", "gateway"])
def test_a_caller_hears_at_once_that_no_scheduler_runs(broker, who):
    async def run():
        async with AsyncClient(broker.url if who == "caller" else broker.url_for(who)) as client:
            await client.generate("Hello")

    with pytest.raises(MidspanError, match="no scheduler is running"):
        asyncio.run(run())


@pytest.mark.parametrize("user", ["scheduler", "edge", "callout"])
def test_a_services_name_is_no_use_without_its_password(broker, user):
    with pytest.raises(MidspanError, match="user or password in its URL is wrong"):
        asyncio.run(connect_caller(broker.url.replace("//", f"//{user}:guess@"), None))


@pytest.mark.parametrize("requests", [1, 200])
def test_an_account_that_is_lent_again_gets_none_of_its_last_callers_replies(tmp_path, monkeypatch, requests):
    monkeypatch.setattr(account_pool, "CALLER_ACCOUNTS", account_pool.CALLER_ACCOUNTS[:1])

    async def run(broker):
        async with await connect(broker.url_for("scheduler")) as scheduler:
            asked = await listen(scheduler, jobs.GENERATE)
            async with await connect(broker.url) as first:
                await first.subscribe("_INBOX.first.*")
                for number in range(requests):
                    await first.publish(jobs.GENERATE, b"", reply=f"_INBOX.first.{number}")
                with pytest.raises(MidspanError, match="as many callers as it takes"):
                    await connect_caller(broker.url, None)
            async with await connect(broker.url) as second:
                overheard = await listen(second, *SNOOPING)
                for request in asked:
                    await scheduler.publish(request.reply, b"walrus")
                await settle(scheduler, second)
                assert (len(asked), overheard) == (requests, [])

    with running(tmp_path) as broker:
        asyncio.run(run(broker))


def test_a_key_guards_the_job_api_through_a_restart_and_stays_out_of_the_log(tmp_path, caplog):
    key = "s3:same@/%41?#&+"

    async def admits(broker):
        for url, given in (broker.settings.client_url, None), (broker.url, key):
            await (await connect_caller(url, given)).close()
        await (await connect(broker.url, token=key)).close()
        for wrong in (None, "walrus", "ü"):
            with pytest.raises(MidspanError, match="the API key is missing or wrong") as refusal:
                await connect_caller(broker.url, wrong)
            assert refusal.value.code == "unauthorized"

    with running(tmp_path, api_key=key) as broker:
        asyncio.run(admits(broker))
        broker.process.kill()
        broker.process.wait()
        broker.process = broker.start()
        broker.wait_until_ready(broker.process)
        asyncio.run(admits(broker))
        eventually(lambda: "API key is missing or wrong" in caplog.text, 10)
    assert "walrus" not in caplog.text and key not in caplog.text


def test_a_caller_that_came_before_the_callout_was_answered_is_not_left_waiting(tmp_path, monkeypatch):
    begin = auth_callout.AuthCallout.start
    late = []
    monkeypatch.setattr(auth_callout.AuthCallout, "start", lambda self: late.append(self))
    monkeypatch.setattr(Broker, "wait_until_ready", lambda *_: None)
    with running(tmp_path) as broker:
        eventually(lambda: not why_unreachable(*broker_address(broker.url)))
        with socket.create_connection(broker_address(broker.url), timeout=5) as early, early.makefile("rb") as lines:
            lines.readline()
            early.sendall(b'CONNECT {"verbose": false, "lang": "go"}\r\nPING\r\n')
            time.sleep(0.1)
            begin(*late)
            assert b"Authorization" not in lines.read()


def test_a_caller_whose_admission_is_slow_still_gets_a_connection_that_works(broker, monkeypatch):
    lend, delays = account_pool.AccountPool.lend, [3]

    async def slowly(pool, connection_id):
        await asyncio.sleep(delays.pop() if delays else 0)
        return await lend(pool, connection_id)

    async def run():
        async with await connect_caller(broker.url, None) as connection:
            assert connection.is_connected and not delays

    monkeypatch.setattr(account_pool.AccountPool, "lend", slowly)
    asyncio.run(run())


def test_a_service_started_by_hand_finds_its_login_even_if_it_came_first(tmp_path):
    port = free_port()

    async def run():
        bus = Bus()
        connecting = asyncio.create_task(bus.connect(service_url(Settings(nats_port=port), "scheduler")))
        await asyncio.sleep(0.05)
        with running(tmp_path, nats_port=port, api_key="sesame"):
            await asyncio.wait_for(connecting, 20)
            assert (await bus.connection.jetstream().account_info()).streams == 0
            assert {stat.S_IMODE(file.stat().st_mode) for file in default_folder(port).glob("*/*")} == {0o600}
            await bus.connection.close()
        assert not default_folder(port).exists()

    asyncio.run(run())


def test_logins_in_a_given_folder_last_and_a_missing_one_is_named(tmp_path):
    folder, urls = tmp_path / "logins", []
    with pytest.raises(MidspanError, match=r"cannot read .*cloud/login.json, from --nats-credentials"):
        service_url(Settings(nats_credentials=folder), "cloud")
    for _ in range(2):
        with running(tmp_path, nats_credentials=folder) as broker:
            urls.append(broker.url_for("cloud").partition("@")[0])
    assert urls[0] == urls[1] == "nats://cloud:" + json.loads((folder / "cloud/login.json").read_text())["password"]


def test_a_data_folder_has_one_broker_at_a_time(tmp_path):
    with (
        running(tmp_path, data_dir=tmp_path / "jobs"),
        pytest.raises(MidspanError, match=r"cannot use --data-dir .*: another `midspan up`"),
    ):
        (tmp_path / "alias").symlink_to("jobs")
        running(tmp_path, data_dir=tmp_path / "alias").__enter__()
    with running(tmp_path, data_dir=tmp_path / "jobs"):
        pass


def test_a_read_only_data_folder_is_named(tmp_path):
    (folder := tmp_path / "jobs").mkdir()
    with contextlib.ExitStack() as stack:
        if os.geteuid():
            folder.chmod(0o500)
        elif subprocess.run(["mount", "-t", "tmpfs", "-o", "ro", "none", folder], capture_output=True).returncode:
            pytest.skip("root may write anywhere, and needs the right to mount")
        else:
            stack.callback(subprocess.run, ["umount", folder])
        with pytest.raises(MidspanError, match=r"cannot use --data-dir .*(read-only|may not write)"):
            running(tmp_path, data_dir=folder).__enter__()


def site_config(tmp_path):
    """As the release wrote it, without the leaf node, for which the sample has no key."""
    text = (SAMPLES / "deployment-1" / "site-north" / "nats.conf").read_text()
    (config := tmp_path / "site.conf").write_text(text.partition("leafnodes")[0])
    return config


@pytest.mark.parametrize("account", ["$G", "PREMISES"])
def test_a_released_job_store_opens_and_callers_cannot_read_it(tmp_path, account):
    shutil.copytree(SAMPLES / "jobs-1" / "jetstream" / "$G", tmp_path / "jobs" / "jetstream" / account)
    config = site_config(tmp_path) if account == "PREMISES" else None

    async def read(broker):
        async with await connect(broker.url) as caller:
            with pytest.raises(nats.errors.Error):
                await caller.request("$JS.API.STREAM.MSG.GET.MIDSPAN_RESULTS", b'{"seq": 1}', timeout=0.2)
        return await streams_of(broker)

    for _ in range(2):
        with running(tmp_path, data_dir=tmp_path / "jobs", nats_config=config) as broker:
            assert asyncio.run(read(broker)) == {"MIDSPAN_JOBS": 1, "MIDSPAN_RESULTS": 2}


def test_a_users_options_hold_beside_the_accounts_and_every_write_is_synced(tmp_path):
    (folder := tmp_path / "it's mine").mkdir()
    (folder / "more.conf").write_text("max_payload: 4MB # no authorization here")
    (folder / "own.conf").write_text("include more.conf\njetstream { max_memory_store: 1234567 }")

    async def ask(broker):
        async with await connect(broker.url_for("callout")) as system, await connect(broker.url) as caller:
            state = json.loads((await system.request("$SYS.REQ.SERVER.PING.JSZ", timeout=10)).data)["data"]["config"]
            return caller.max_payload, state["max_memory"], state["sync_always"]

    with running(tmp_path, nats_config=folder / "own.conf") as broker:
        assert asyncio.run(ask(broker)) == (4 << 20, 1234567, True)


def test_a_users_own_access_rules_are_left_to_decide(tmp_path, caplog):
    (config := tmp_path / "own.conf").write_text("no_auth_user: me\nauthorization { users: [{user: me}] }")

    async def ask(broker):
        for url in (broker.settings.client_url, service_url(broker.settings, "gateway")):
            async with await connect_caller(url, None) as connection:
                assert (await connection.jetstream().account_info()).streams == 0

    with running(tmp_path, nats_config=config, api_key="sesame") as broker:
        asyncio.run(ask(broker))
    assert "it alone decides who may use the job API" in caplog.text


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("max_payload: 8MB\n# authorization {}\n// accounts {}", []),
        ('server_name: "a # b"\nwebsocket { authorization { token: a } }', []),
        ('{"Authorization": {"token": "a"}}', ["authorization"]),
        ("cluster { routes: [nats://a:1] }; accounts={}", ["accounts", "cluster"]),
    ],
)
def test_access_rules_are_found_however_they_are_written(tmp_path, text, found):
    (config := tmp_path / "own.conf").write_text(text)
    assert UserConfig(config).access_options == found


def test_a_broker_that_cannot_start_gives_its_reason(tmp_path):
    (config := tmp_path / "own.conf").write_text("max_paylod: 8MB")
    with pytest.raises(MidspanError, match=r'nats-server did not start: .*unknown field "max_paylod"'):
        running(tmp_path, nats_config=config).__enter__()
