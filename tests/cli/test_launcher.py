import contextlib
import json
import re
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import psutil
import pytest
from checkpoints import edit_json, save_tiny
from processes import MIDSPAN, Services, eventually, midspan

from midspan import Client, MidspanError
from midspan.shared.transport.ports import free_port

ROOT = Path(__file__).parent.parent.parent


def gone(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


@pytest.mark.slow
def test_run_streams_an_answer_skips_the_set_up_and_leaves_nothing_behind():
    process = subprocess.Popen([ROOT / "run"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    children = eventually(lambda: len(found := psutil.Process(process.pid).children()) == 4 and found)
    out, errors = process.communicate(timeout=300)
    assert process.returncode == 0 and re.search(r"scatter", out) and "set-up" not in errors
    assert re.search(r"\d tokens/s.*\ntime: edge \d+ ms .* link \d+ ms .* cloud \d+ ms", errors)
    assert gone(children)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_up_restarts_a_dead_service_and_takes_everything_down_with_it(tiny, stop):
    if stop == signal.SIGKILL and not psutil.LINUX:
        pytest.skip("only Linux ends a killed process's children")
    with Services() as services, Client(services.url) as client:
        up = services.spawn(*MIDSPAN, "up", "--model", tiny, "--nats-port", services.port, "--http-port", free_port())
        eventually(lambda: "ready on" in up.log())
        if stop == signal.SIGINT:
            psutil.Process(client.status()["workers"]["cloud"]["pid"]).kill()
            assert eventually(lambda: client.generate("Hello", max_tokens=3)).usage.completion_tokens == 3
            assert "the cloud stopped with status -9" in up.log()
        children = psutil.Process(up.pid).children()
        assert len(children) == 5
        up.send_signal(stop)
        assert up.wait(30) == (-9 if stop == signal.SIGKILL else 0)
        eventually(lambda: gone(children), 10)


@pytest.mark.slow
def test_a_keyed_up_shares_no_secret_keeps_its_data_folder_and_drains_once(tiny, tmp_path):
    with Services() as services, Client(services.url, api_key="sesame") as client:
        flags = "--model", tiny, "--data-dir", tmp_path, "--drain-timeout", 3
        ports = "--nats-port", services.port, "--http-port", free_port()
        up = services.spawn(*MIDSPAN, "up", *flags, *ports, MIDSPAN_API_KEY="sesame")
        eventually(lambda: "ready on" in up.log())
        with Client(services.url) as stranger, pytest.raises(MidspanError, match="API key is missing or wrong"):
            stranger.status()
        children = {child.cmdline()[-1]: child for child in psutil.Process(up.pid).children()}
        for name in ("scheduler", "edge", "cloud"):
            variables = children[name].environ()
            assert "sesame" not in str(variables) and variables["MIDSPAN_NATS_URL"].startswith(f"nats://{name}:")

        second = midspan("up", *flags, "--nats-port", free_port(), "--http-port", free_port())
        assert_refused(second, f"cannot use --data-dir {tmp_path}: another `midspan up`")

        port = free_port()
        services.spawn(*MIDSPAN, "gateway", "--nats-port", services.port, "--http-port", port)
        eventually(lambda: is_healthy(port))

        # A cloud that is frozen leaves the scheduler and the edge with work for as long as they wait.
        stream = client.stream("Hello", max_tokens=8000, ignore_eos=True)
        next(stream)
        children["cloud"].suspend()
        began = time.monotonic()
        up.terminate()
        with pytest.raises(MidspanError, match="shutting down"):
            list(stream)
        assert time.monotonic() - began > 3
        eventually(lambda: gone([children["edge"]]))
        children["cloud"].resume()
        assert up.wait(30) == 0 and time.monotonic() - began < 6


def is_healthy(port):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health") as response:
        return json.load(response)["ready"]
    return False


def assert_refused(done, cause):
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--edge-layers", "2,2"], "leaves the cloud none of the model's 4 layers"),
        (["--edge-layers", "one"], "two numbers"),
        (["--model", "./nowhere"], "the model folder './nowhere' does not exist"),
        (["--nats-url", "http://x:y"], "nats://HOST:PORT"),
        (["--device", "npu"], "finds no such device"),
        (["--quantize", "int2"], "--quantize cannot be 'int2'"),
        (["--quantize", "int8", "--kernels", "reference"], "--quantize needs the native CPU kernels"),
        (["--thread", "2"], "unrecognized arguments"),
    ],
)
def test_bad_settings_stop_the_start_with_their_cause(tiny, flags, cause):
    assert_refused(midspan("demo", "--model", tiny, *flags), cause)


def test_an_unsupported_model_is_named(tmp_path):
    edit_json(save_tiny(tmp_path) / "config.json", model_type="mamba")
    assert_refused(midspan("demo", "--model", tmp_path), "model_type is 'mamba'")


@pytest.mark.parametrize("flag", ["--nats-port", "--http-port"])
def test_a_port_in_use_is_named(tiny, flag):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        done = midspan("up", "--model", tiny, "--nats-port", free_port(), flag, port)
        assert_refused(done, f"port {port}: address already in use; choose another {flag}")


def test_generate_without_a_cluster_says_so():
    assert_refused(midspan("generate", "Hello", "--nats-url", Services().url), "is `midspan up` running?")
