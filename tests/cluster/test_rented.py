"""A cloud that moves, is renewed, goes off, is woken and is upgraded, under a site that keeps running."""

import contextlib
import io
import json
import os
import shlex
import shutil
import signal
import subprocess
import tarfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from processes import MIDSPAN, Services, eventually, free_ports, holder

from midspan import Client, MidspanError
from midspan.cli.arguments import parse_arguments
from midspan.cli.main import run_command
from midspan.cli.server import Server
from midspan.cli.status import print_status
from midspan.doctor.certificates import check_tls
from midspan.launcher.cluster import Cluster
from midspan.shared.config.sources import read_settings_file
from midspan.shared.link.versions import own_release
from midspan.shared.protocol.messages import PROTOCOL
from midspan.shared.transport.ports import free_port

pytestmark = pytest.mark.slow

GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
RELEASED = "4b36781"


def init(*arguments):
    run_command(parse_arguments(["init", *map(str, arguments)]))


def ask(site, path, body=None):
    request = urllib.request.Request(site.settings.http_url + path, body and json.dumps(body).encode())
    try:
        with urllib.request.urlopen(request, timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def chat(site):
    return ask(site, "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2})


def cause(site):
    return json.loads(ask(site, "/health")[1]).get("cause")


def point(folder, address):
    with (folder / "midspan.toml").open("a") as file:
        file.write(f'cloud_address = "{address}"\n')


@pytest.fixture(scope="module")
def deployment(tiny, tmp_path_factory):
    """The tests of this file that use it run in order, on copies of the folders."""
    base = tmp_path_factory.mktemp("rented")
    flags = "--model", tiny, "--speculate", "off", "--pseudonyms", "off", "--days", 20
    init(base / "made", "--cloud", f"127.0.0.1:{free_ports(3)}", *flags, "--nats-port", free_port())
    for name in ("cloud", "site-default"):
        shutil.copytree(base / "made" / name, base / name)
    settings = read_settings_file(base / "site-default" / "midspan.toml")
    with contextlib.ExitStack() as stack:
        cloud = stack.enter_context(holder(base / "cloud"))
        site = Cluster(settings.model_copy(update={"threads": 1, "http_port": free_port()}), gateway=True)
        stack.enter_context(site)
        client = stack.enter_context(Client(settings.broker_url))
        eventually(lambda: client.status()["ready"])
        expected = client.generate("Hello", **GREEDY).choices
        yield SimpleNamespace(base=base, stack=stack, cloud=cloud, site=site, client=client, expected=expected)


def test_both_certificates_are_renewed_and_the_old_ones_revoked_while_every_request_is_answered(deployment, capsys):
    base, client = deployment.base, deployment.client

    def answers_until(condition):
        def answers():
            try:
                assert client.generate("Hello", **GREEDY).choices == deployment.expected
            except MidspanError as error:  # `eventually` would pass over it.
                pytest.fail(error.message)
            time.sleep(0.1)
            return condition(client.status())

        eventually(answers, 20)

    def copy(name):
        for file in (base / "made" / name).glob("*.pem"):
            shutil.copy(file, base / name)

    print_status(Server(deployment.site.settings.broker_url), as_json=False)
    assert "the cloud's certificate has 19 days left; renew it" in capsys.readouterr().out
    init(base / "made", "--renew", "cloud,site-default", "--days", 400)
    for name, holder_name in ("site-default", "site"), ("cloud", "cloud"):
        before = client.status()["recoveries"]
        copy(name)
        days = f"{holder_name}_certificate_days"
        answers_until(lambda status, days=days, before=before: status[days] == 399 and status["recoveries"] > before)
    assert 'midspan_certificate_days_left{holder="cloud"} 399.0' in ask(deployment.site, "/metrics")[1]

    before = client.status()["recoveries"]
    init(base / "made", "--retire", "cloud,site-default")
    copy("cloud")
    copy("site-default")
    until = time.monotonic() + 1.5
    answers_until(lambda _: time.monotonic() > until)
    assert client.status()["recoveries"] == before


def test_a_cloud_that_is_off_is_reported_at_once_and_is_followed_to_a_new_address(deployment):
    base, site, client = deployment.base, deployment.site, deployment.client
    shutil.rmtree(base / "made")
    processes = dict(site.processes)
    deployment.cloud.processes["cloud"].kill()
    deployment.cloud.stop()
    for limit in (2, 1):
        began = time.monotonic()
        status, body = chat(site)
        assert status == 503 and "off or cannot be reached" in body and time.monotonic() - began < limit
    assert ask(site, "/health") == (503, '{"ready":false,"cause":"cloud_off"}')
    assert client.status()["cloud_certificate_days"] == 399
    stored = client.submit("Hello", **GREEDY)

    port = free_ports(2)
    deployment.stack.enter_context(holder(base / "cloud", link_host="127.0.0.2", link_port=port))
    point(base / "site-default", f"127.0.0.2:{port}")
    eventually(lambda: client.result(stored))
    assert client.result(stored).choices == deployment.expected and chat(site)[0] == 200
    assert site.processes == processes and all(process.poll() is None for process in processes.values())
    checks = {finding.name: finding.status for finding in check_tls(site.settings, None, ["edge"])}
    assert set(checks.values()) == {"ok"} and f"certificate at 127.0.0.2:{port}" in checks


def test_a_chat_wakes_the_cloud_and_it_is_stopped_when_idle(deployment):
    """The site gets a new scheduler, with the commands."""
    base, site, client = deployment.base, deployment.site, deployment.client
    port = free_ports(3)
    up = [*MIDSPAN, "up", "--config", "cloud/midspan.toml", "--threads", "1", "--link-port", str(port)]
    up += [
        "--nats-url",
        read_settings_file(base / "cloud" / "midspan.toml").broker_url.rpartition(":")[0] + f":{port - 2}",
    ]
    (base / "wake").write_text(f"cd {base}; echo start >> calls; {shlex.join(up)} > log 2>&1 & echo $! > pid")
    (base / "halt").write_text(f"cd {base}; echo stop >> calls; kill $(cat pid)")
    commands = {"cloud_start_command": f"sh {base}/wake", "cloud_stop_command": f"sh {base}/halt"}
    file = base / "site-default" / "midspan.toml"
    file.write_text(file.read_text().rpartition("cloud_address")[0])
    point(file.parent, f"127.0.0.1:{port}")
    eventually(lambda: cause(site) == "cloud_off", 20)  # The cloud at the last address still runs.

    site.settings = site.settings.model_copy(update=commands | {"cloud_idle_minutes": 0.06})
    site.processes["scheduler"].kill()
    site.processes["scheduler"].wait()
    try:
        eventually(lambda: site.restart_dead() or "off or cannot be reached" in client.status()["problem"])
        assert not (base / "calls").exists()
        for _ in range(2):
            status, body = chat(site)
            assert status == 503 and "is starting" in body
        assert cause(site) == "cloud_starting"
        stored = client.submit("Hello", **GREEDY)
        eventually(lambda: client.result(stored))
        assert client.result(stored).choices == deployment.expected
        eventually(lambda: cause(site) == "cloud_asleep", 30)
        assert (base / "calls").read_text().split() == ["start", "stop"]
        assert "the cloud's certificate has 399 days left" in (base / "log").read_text()
    finally:
        with contextlib.suppress(OSError, psutil.Error):
            if "cloud/midspan.toml" in (left := psutil.Process(int((base / "pid").read_text()))).cmdline():
                left.kill()


@pytest.fixture
def released(tmp_path):
    """The variables with which `midspan` is the released one."""
    archive = (
        subprocess.run(["git", "archive", RELEASED], cwd=Path(__file__).parents[2], capture_output=True)
        if shutil.which("git")
        else None
    )
    if not archive or archive.returncode:
        pytest.skip(f"needs git and the commit {RELEASED}")
    code = tmp_path / "released"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(code, filter="data")
    for folder in ("audit", "bench", "cli", "doctor", "kernels", "services", "shared", "simulator"):
        (code / folder).rename(code / "midspan" / folder)
    return {"PYTHONPATH": str(code), "MIDSPAN_KERNELS": "reference"}


def test_whichever_site_is_upgraded_first_says_which_version_each_needs(tiny, tmp_path, released):
    root, port = tmp_path / "made", free_port()
    flags = "--cloud", f"127.0.0.1:{free_ports(3)}", "--model", tiny, "--speculate", "off", "--nats-port", port
    subprocess.run([*MIDSPAN, "init", root, *map(str, flags)], env=os.environ | released, check=True)
    versions = (
        f"Midspan {own_release()} with protocol {PROTOCOL}, or put the {{}} back to Midspan 0.1.0 with protocol 1"
    )

    def released_up(name, *flags):
        return services.spawn(*MIDSPAN, "up", "--config", root / name / "midspan.toml", *flags, **released)

    with Services() as services, Client(f"nats://127.0.0.1:{port}") as client:
        old_site = released_up("site-default", "--services", "scheduler")
        with holder(root / "cloud") as cloud:
            cloud.processes["cloud"].kill()
            cloud.processes["cloud"].wait()
            new_cloud = services.spawn(*MIDSPAN, "cloud", "--config", root / "cloud" / "midspan.toml")
            eventually(lambda: "upgrade the site to " + versions.format("cloud") in new_cloud.log())
            old_site.send_signal(signal.SIGINT)
            old_site.wait(30)
            services.enter_context(holder(root / "site-default", pseudonyms="off"))
            eventually(lambda: client.status()["ready"])
            assert client.generate("Hello", **GREEDY).usage.completion_tokens == 8
            new_cloud.kill()
        old_cloud = released_up("cloud")
        advice = "upgrade the cloud to " + versions.format("site")
        eventually(lambda: advice in old_cloud.log() and advice in client.status()["problem"])
        assert client.status()["cause"] == "cloud_refused"
