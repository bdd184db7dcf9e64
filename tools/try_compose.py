"""Runs `docker compose up` for real, on an engine of its own, with stand-ins for the images that it would pull.

It needs root, dockerd, iptables, debootstrap, docker-compose and jaeger-all-in-one. See docs/compose.md.
"""

import argparse
import asyncio
import contextlib
import json
import os
import secrets
import shutil
import signal
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPResponse
from ipaddress import ip_network
from pathlib import Path
from typing import Any

import nats
import stand_ins
from docker_engine import engine, is_isolated, isolate, remove_containers, run, wait_for
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg
from set_up import ROOT
from stand_in_hub import download, hub
from try_installs import require

from midspan.shared.config.sources import read_settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 30
RELEASE = "4b36781"
"""Its `jobs` volume must open."""
SERVICES = "scheduler", "edge", "cloud", "gateway"
GATEWAY = "http://127.0.0.1:8000"
BROKER = "nats://127.0.0.1:4222"
JAEGER = "http://127.0.0.1:16686"
QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
STORY = {"prompt": "Once upon a time", "max_tokens": 200, "ignore_eos": True, "temperature": 0}


def compose(*arguments: str, checkout: Path = ROOT) -> str:
    return run("docker-compose", "--env-file", os.devnull, *arguments, folder=checkout)


@contextlib.contextmanager
def running(checkout: Path = ROOT, **variables: str) -> Iterator[None]:
    """From `up` to `down`, which keeps the volumes."""
    os.environ.update(variables)
    try:
        began = time.monotonic()
        compose("up", "--wait", "--wait-timeout", "600", checkout=checkout)
        print(f"up, and healthy, in {time.monotonic() - began:.0f} s", flush=True)
        yield
    except BaseException:
        print(compose("logs", "--tail", "30", checkout=checkout), file=sys.stderr)
        raise
    began = time.monotonic()
    compose("down", checkout=checkout)
    print(f"down in {time.monotonic() - began:.0f} s", flush=True)
    for name in variables:
        del os.environ[name]


def inspect(service: str) -> Any:
    return json.loads(run("docker", "inspect", compose("ps", "--quiet", service).strip()))[0]


def post(path: str, body: dict[str, Any], key: str | None = None) -> HTTPResponse:
    headers = {"Content-Type": "application/json"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    request = urllib.request.Request(GATEWAY + path, json.dumps(body).encode(), headers)
    response: HTTPResponse = urllib.request.urlopen(request, timeout=300)
    return response


def chat(key: str | None = None) -> Any:
    with post("/v1/chat/completions", QUESTION, key) as response:
        return json.load(response)["choices"][0]


def story() -> Iterator[str]:
    with post("/v1/completions", STORY | {"stream": True}) as response:
        for line in response:
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))["choices"][0]["text"]


async def connect(errors: list[str], **login: Any) -> Connection:
    async def note(error: Exception) -> None:
        errors.append(str(error))

    return await nats.connect(BROKER, error_cb=note, allow_reconnect=False, max_reconnect_attempts=1, **login)


def ask(verb: str, body: dict[str, Any], **login: Any) -> Any:
    """What `nats request` does."""

    async def request() -> Msg:
        async with await connect([], **login) as connection:
            return await connection.request(f"midspan.v1.{verb}", json.dumps(body).encode(), timeout=300)

    return json.loads(asyncio.run(request()).data)


def stored_text(job: str, **login: Any) -> str:
    wait_for(lambda: ask("result", {"id": job}, **login)["finished"], f"the result of {job}")
    return str(ask("result", {"id": job}, **login)["choices"][0]["text"])


def is_refused(**login: Any) -> bool:
    try:
        ask("status", {}, **login)
    except nats.errors.Error as error:
        return "authorization violation" in str(error).lower()
    return False


def overheard(**login: Any) -> list[Msg]:
    """What a connection that listens to all it may hears, while others ask over HTTP and NATS and store a job."""

    async def listen() -> list[Msg]:
        heard: list[Msg] = []

        async def keep(message: Msg) -> None:
            heard.append(message)

        async with await connect([], **login) as connection:
            for subject in (">", "_INBOX.>", "midspan.v1.generate", "midspan.store.>", "midspan.span.default.up.>"):
                await connection.subscribe(subject, cb=keep)
            await connection.flush()
            await asyncio.to_thread(chat)
            await asyncio.to_thread(ask, "generate", QUESTION)
            job = await asyncio.to_thread(ask, "submit", QUESTION)
            await asyncio.to_thread(stored_text, job["id"])
            await connection.flush()
        return heard

    return asyncio.run(listen())


def check_answers() -> None:
    choice = chat()
    require("Paris" in choice["message"]["content"], "an answer over HTTP")
    require(ask("generate", QUESTION)["choices"][0]["text"] == choice["message"]["content"], "the same over NATS")
    workers = ask("status", {})["workers"]
    require(all("reference" not in one["backend"] for one in workers.values()), "both sides run the native kernels")

    trace_id = choice["midspan"]["stats"]["trace_id"]
    expected = {("midspan-gateway", "POST /v1/chat/completions"), ("midspan-scheduler", "generate")}
    expected |= {("midspan-edge", "layer 0"), ("midspan-edge", f"layer {LAYERS - 1}")}
    expected |= {("midspan-cloud", f"layer {index}") for index in range(1, LAYERS - 1)}
    wait_for(lambda: spans(trace_id) >= expected, "the whole trace", 60)
    print(f"ok: Jaeger has its trace, with all {LAYERS} layers, each on its own side", flush=True)


def spans(trace_id: str) -> set[tuple[str, str]]:
    """Each one's service and name."""
    with urllib.request.urlopen(f"{JAEGER}/api/traces/{trace_id}", timeout=10) as response:
        (trace,) = json.load(response)["data"]
    return {(trace["processes"][span["processID"]]["serviceName"], span["operationName"]) for span in trace["spans"]}


def check_a_killed_cloud() -> None:
    undisturbed = "".join(story())
    cloud = inspect("cloud")["State"]["Pid"]
    stream = story()
    beginning = next(stream) + next(stream)
    # After `docker kill`, Docker takes the stop as meant, and does not restart the container.
    os.kill(cloud, signal.SIGKILL)
    began = time.monotonic()
    text = beginning + "".join(stream)
    print(f"the stream ended {time.monotonic() - began:.0f} s after the kill", flush=True)
    require(inspect("cloud")["RestartCount"] == 1 and ask("status", {})["recoveries"], "a killed cloud is restarted")
    require(text == undisturbed, "the stream goes on, to the same text")


def check_isolation() -> None:
    logins = {}
    for service in SERVICES:
        files = compose("exec", service, "find", "/credentials", "/jobs", "-type", "f").split()
        require(files == [f"/credentials/{service}/login.json"], f"the {service} holds only its own password")
        login = json.loads(compose("exec", service, "cat", files[0]))
        logins[service] = {"user": login["user"], "password": login["password"]}
    require(len({login["password"] for login in logins.values()}) == len(SERVICES), "the passwords differ")
    require(is_refused(**logins["cloud"] | {"user": "scheduler"}), "the cloud's password is not the scheduler's")

    require(any(b"France" in one.data for one in overheard(**logins["scheduler"])), "the scheduler hears callers")
    require(not overheard(), "a caller hears nothing of the others")
    heard = overheard(**logins["cloud"])
    is_text = [b"France" in one.data or b"Paris" in one.data for one in heard]
    require(heard and not any(is_text), "the cloud hears its own messages, and no text")


def check_key(key: str) -> None:
    try:
        chat()
        status = 200
    except urllib.error.HTTPError as error:
        status = error.code
    require(status == 401 and chat(key)["message"]["content"], "HTTP needs the key")
    require(is_refused() and is_refused(token="wrong") and ask("status", {}, token=key)["ready"], "so does the job API")
    holders = [service for service in SERVICES if key in str(inspect(service)["Config"])]
    require(holders == ["gateway"], "of the four services, only the gateway has it")
    require(compose("exec", "gateway", "midspan", "status"), "`midspan status` works in the gateway's container")


def check_variables(key: str) -> None:
    status = ask("status", {}, token=key)
    require(status["model"] == os.environ["MIDSPAN_MODEL"], "MIDSPAN_MODEL takes effect")
    require([one["quantize"] for one in status["workers"].values()] == ["int8", "int8"], "so does MIDSPAN_QUANTIZE")
    # Only with a whole second model does the edge hold more than the cloud.
    edge = status["workers"]["edge"]
    cloud = status["workers"]["cloud"]
    require(edge["weight_bytes"] > cloud["weight_bytes"], "so does MIDSPAN_DRAFT_MODEL")


def try_a_first_start(hub_variables: dict[str, str]) -> None:
    with running(ROOT, **hub_variables):
        check_answers()
        check_isolation()
        check_a_killed_cloud()
        broker = inspect("nats")["State"]["Pid"]
        compose("up", "--wait")
        require(inspect("nats")["State"]["Pid"] == broker, "a second `up` leaves it running")
        ask("submit", QUESTION | {"id": "kept"})
        text = stored_text("kept")
    key = secrets.token_hex(16)
    variables = {"MIDSPAN_MODEL": "another/name", "MIDSPAN_QUANTIZE": "int8", "MIDSPAN_DRAFT_MODEL": MODEL}
    with running(ROOT, MIDSPAN_API_KEY=key, **variables, **hub_variables):
        require("Paris" in text and stored_text("kept", token=key) == text, "a stored job is read after down and up")
        check_key(key)
        check_variables(key)
    remove_containers()


def record_the_release(work: Path, snapshot: Path) -> Path:
    """Its `jobs` volume, with one finished job and one that waits. It is made once, by the release's own files."""
    archive = work / f"jobs-{RELEASE}.tar"
    if archive.exists():
        return archive
    checkout = work / RELEASE
    checkout.mkdir(exist_ok=True)
    run("sh", "-ec", 'git archive "$0" | tar --extract --directory "$1"', RELEASE, checkout, folder=ROOT)
    stand_ins.build(work, checkout)
    compose("--parallel", "1", "build", checkout=checkout)
    compose("create", checkout=checkout)
    # The release cannot be told of another hub.
    repository = snapshot.parents[1]
    shutil.copytree(repository, volume("models") / "huggingface" / "hub" / repository.name, symlinks=True)
    run("chown", "--recursive", "--reference", volume("models"), volume("models"))
    with running(checkout):
        ask("submit", QUESTION | {"id": "finished"})
        stored_text("finished")
        compose("stop", "edge", checkout=checkout)
        ask("submit", STORY | {"id": "waiting", "max_tokens": 8})
    run("tar", "--create", "--file", archive, "--directory", volume("jobs"), ".")
    remove_containers()
    return archive


def volume(name: str) -> Path:
    return Path(run("docker", "volume", "inspect", "--format", "{{.Mountpoint}}", f"midspan_{name}").strip())


def try_an_upgrade(jobs: Path, hub_variables: dict[str, str]) -> None:
    compose("create")
    run("tar", "--extract", "--file", jobs, "--directory", volume("jobs"))
    require((volume("jobs") / "jetstream" / "$G").owner() == "nobody", f"{RELEASE} left its jobs to another user")
    with running(ROOT, **hub_variables):
        require("Paris" in stored_text("finished"), "its result is read")
        expected = ask("generate", STORY | {"max_tokens": 8})["choices"][0]["text"]
        require(stored_text("waiting") == expected, "its waiting job is run")
    with running(ROOT):
        require("Paris" in stored_text("finished"), "and a second start, with no hub, has it too")


def forget_the_image() -> None:
    """So that `up` has to build it, as on a new machine. Its layers stay, under another name."""
    if run("docker", "images", "--quiet", "midspan"):
        run("docker", "tag", "midspan", "midspan-before")
        run("docker", "rmi", "midspan")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = read_settings({}).cache_dir / "compose-trial"
    parser.add_argument("--work", type=Path, default=default, help="where the stand-ins and the engine's data are kept")
    work = parser.parse_args().work.resolve()
    os.environ["PATH"] += f"{os.pathsep}{Path(sys.prefix, 'programs', 'bin')}"
    snapshot = download(MODEL)
    if not is_isolated():
        work.mkdir(parents=True, exist_ok=True)
        print("fetching the stand-ins' parts", flush=True)
        stand_ins.fetch(work)
        isolate()
    with engine(work):
        jobs = record_the_release(work, snapshot)
        print("building the stand-ins", flush=True)
        stand_ins.build(work, ROOT)
        forget_the_image()
        bridge = run("docker", "network", "inspect", "--format", "{{(index .IPAM.Config 0).Subnet}}", "bridge")
        token = secrets.token_hex(16)
        with hub(snapshot, str(ip_network(bridge.strip())[1]), token) as url:
            hub_variables = {"HF_ENDPOINT": url, "HF_TOKEN": token}
            try_a_first_start(hub_variables)
            try_an_upgrade(jobs, hub_variables)


if __name__ == "__main__":
    main()
