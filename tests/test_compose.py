"""compose.yaml, with no container: its own commands and variables, each service on a host of its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from checkpoints import SMOL
from processes import MIDSPAN, Services, eventually, program

from midspan.cli.cluster import TEXT_FILES
from midspan.cli.nats_server import find_nats_server
from midspan.shared.checkpoint import Checkpoint
from midspan.shared.settings import Settings

ROOT = Path(__file__).parent.parent
SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
COLLECTOR = """
from http.server import BaseHTTPRequestHandler, HTTPServer
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers["Content-Length"])), flush=True)
        self.send_response(200)
        self.end_headers()
HTTPServer(("", 4318), Handler).serve_forever()
"""
VISITOR = f"""
import openai
client = openai.OpenAI(base_url="http://gateway:8000/v1", api_key="none")
question = [{{"role": "user", "content": "What is the capital of France?"}}]
print(client.chat.completions.create(model={SMOL!r}, messages=question, temperature=0).choices[0].message.content)
"""


def test_only_what_users_need_is_published_and_all_is_pinned_checked_and_unprivileged():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert ports == [f"127.0.0.1:{port}:{port}" for port in (4222, 16686, 8000)]
    dockerfile = (ROOT / "Dockerfile").read_text()
    images = [service["image"] for service in SERVICES.values() if "build" not in service]
    assert all(re.search(r":\d+\.\d+\.\d+", image) for image in images + re.findall(r"FROM (\S+)", dockerfile))
    assert all("healthcheck" in service for service in SERVICES.values()) and "\nUSER midspan\n" in dockerfile


@pytest.mark.parametrize("gpu", [False, True])
def test_docker_compose_reads_it(gpu):
    files = ["-f", "compose.yaml", *["-f", "compose.gpu.yaml"] * gpu]
    done = subprocess.run(
        [program("docker-compose"), *files, "config", "--format", "json"], cwd=ROOT, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    services = json.loads(done.stdout)["services"]
    assert set(services) == {"nats", "jaeger", "scheduler", "edge", "cloud", "gateway"}
    assert [name for name, one in services.items() if "nvidia" in str(one.get("deploy"))] == ["cloud"] * gpu
    assert {services[name]["environment"]["MIDSPAN_MODEL"] for name in ("scheduler", "edge", "cloud")} == {SMOL}


@pytest.fixture
def hosts(tmp_path):
    """For each service and a visitor, a command prefix that gives it an address, a host name and the others' names."""
    names, switch = [*SERVICES, "visitor"], f"midspan-{os.getpid()}-switch"
    spaces = {name: f"midspan-{os.getpid()}-{name}" for name in names}

    def ip(*arguments, check=True):
        return subprocess.run([program("ip"), *arguments], check=check, capture_output=True).returncode

    if ip("netns", "add", switch, check=False):
        pytest.skip("needs the right to make network namespaces")
    try:
        ip("-n", switch, "link", "add", "hub", "up", "type", "bridge")
        table = "127.0.0.1 localhost\n"
        for number, (name, space) in enumerate(spaces.items(), 2):
            ip("netns", "add", space)
            ip("-n", switch, "link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", space)
            ip("-n", switch, "link", "set", name, "master", "hub", "up")
            ip("-n", space, "address", "add", f"10.78.0.{number}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                ip("-n", space, "link", "set", interface, "up")
            table += f"10.78.0.{number} {name}\n"
        (tmp_path / "hosts").write_text(table)
        # Both changes are made in namespaces of the process's own.
        script = 'mount --bind "$1" /etc/hosts && hostname "$0" && shift && exec "$@"'
        private = "unshare", "--uts", "--mount", "sh", "-c", script
        yield {
            name: ["ip", "netns", "exec", space, *private, name, tmp_path / "hosts"] for name, space in spaces.items()
        }
    finally:
        for space in (*spaces.values(), switch):
            ip("netns", "delete", space, check=False)


def test_its_services_find_each_other_by_name_turn_healthy_and_answer(hosts):
    checkpoint = Checkpoint(SMOL)  # The hosts have no way out, so the model must be in the cache.
    for name in (*TEXT_FILES, *checkpoint.shards()):
        checkpoint.find(name)
    programs = {"midspan": MIDSPAN, "python": [sys.executable], "nats-server": [find_nats_server(Settings().cache_dir)]}

    def start(name, first, *rest):
        written = SERVICES[name].get("environment", {})
        variables = {key: re.sub(r"\$\{\w+:-(.*)}", r"\1", value) for key, value in written.items()}
        return services.spawn(*hosts[name], *(programs.get(first) or [program(first)]), *rest, **variables)

    def healthy(name):
        return start(name, *SERVICES[name]["healthcheck"]["test"][1:]).wait(60) == 0

    with Services() as services:
        # A stand-in, since the image's Jaeger is not to be had without Docker.
        jaeger = start("jaeger", "python", "-c", COLLECTOR)
        start("nats", *SERVICES["nats"]["command"])
        eventually(lambda: healthy("nats"))
        assert not healthy("gateway") and not healthy("edge")
        own = {name: start(name, "midspan", *one["command"]) for name, one in SERVICES.items() if "build" in one}
        eventually(lambda: "serving" in own["scheduler"].log())
        assert all(map(healthy, own))
        visitor = services.spawn(*hosts["visitor"], sys.executable, "-P", "-c", VISITOR)
        assert visitor.wait(60) == 0 and "Paris" in visitor.log()
        eventually(lambda: all(f"midspan-{name}" in jaeger.log() for name in own))
        assert "from 10.78.0.5" in own["edge"].log() and "from 10.78.0.6" in own["cloud"].log()
