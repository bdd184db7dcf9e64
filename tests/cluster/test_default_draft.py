"""The default draft model against a hub on loopback. Whatever goes wrong with it costs only speed."""

import hashlib
import logging
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
from checkpoints import SMOL, edit_json, save_noisy_copy
from huggingface_hub import constants
from processes import cluster, eventually, running_first

from midspan import Client
from midspan.cli.server import Server
from midspan.cli.status import print_status
from midspan.shared.config.settings import Settings
from midspan.shared.distributed import default_draft
from midspan.shared.runner import draft_choice
from midspan.shared.split.deployment import Deployment

SERVED = "some/model"
COMMIT = "a" * 40
ANY_SIZE = "from midspan.shared.runner import draft_choice\ndraft_choice.MAX_SIZE_RATIO = 1e9"
"""The tiny model is smaller than its sibling."""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        model, _, rest = self.path[1:].partition("/resolve/")
        name = rest.rpartition("/")[2]
        self.server.asked.append((model, name))
        self.server.open.wait()
        folder = self.server.models.get(model)
        content = (folder / name).read_bytes() if folder and (folder / name).is_file() else b""
        self.send_response_only(200 if content else 404 if folder else 401)
        if not content:
            self.send_header("X-Error-Code", "EntryNotFound" if folder else "GatedRepo")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """It has the tiny model, and any other is gated. This process sees the new cache and never calls out."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.models = {SERVED: tiny}
        server.asked = []
        server.open = threading.Event()
        server.open.set()
        server.cache = tmp_path / "hub"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HUB_CACHE", str(server.cache))
        monkeypatch.setenv("NO_PROXY", "*")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(draft_choice, "MAX_SIZE_RATIO", 1e9)
        yield server
        server.open.set()
        server.shutdown()


def put_in_cache(hub, model, folder):
    repository = hub.cache / f"models--{model.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    (repository / ".no_exist" / COMMIT).mkdir(parents=True)
    (repository / ".no_exist" / COMMIT / "model.safetensors.index.json").touch()
    return shutil.copytree(folder, repository / "snapshots" / COMMIT)


def settle(model):
    settings = Settings(model=str(model), link="tls", device="cpu", kv_cache_tokens=64)
    deployment, verdict = default_draft.settle_draft(Deployment(settings), None)
    assert bool(deployment.draft) == bool(verdict.model)
    return verdict


def test_a_folder_uses_a_cached_sibling_and_never_asks_the_hub(hub, tiny):
    assert f"--draft-model {SMOL}" in settle(tiny).reason
    put_in_cache(hub, SMOL, tiny)
    assert settle(tiny).model == SMOL and not hub.asked


def test_one_that_cannot_be_loaded_is_left_out(hub, tiny):
    weights = put_in_cache(hub, SMOL, tiny) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:100_000])
    verdict = settle(tiny)
    assert not verdict.model and "model.safetensors" in verdict.reason


def test_the_weights_of_one_with_another_tokenizer_are_not_fetched(hub, tiny, tmp_path):
    put_in_cache(hub, SERVED, tiny)
    hub.models[SMOL] = shutil.copytree(tiny, tmp_path / "other")
    edit_json(hub.models[SMOL] / "tokenizer.json", model={"vocab": {"a": 0}})
    assert "another vocabulary" in settle(SERVED).reason
    assert {name for model, name in hub.asked if model == SMOL} == {"config.json", "tokenizer.json"}


def test_a_slow_download_is_not_waited_for_and_serves_the_next_start(hub, tiny, caplog):
    caplog.set_level(logging.INFO)
    put_in_cache(hub, SERVED, tiny)
    hub.models[SMOL] = tiny
    hub.open.clear()
    with mock.patch.object(default_draft, "FETCH_SECONDS", 0.1):
        assert "goes on" in settle(SERVED).reason
        hub.open.set()
        eventually(lambda: "has come" in caplog.text)
        assert settle(SERVED).model == SMOL


def far_cluster(**settings):
    return cluster(SERVED, rtt_ms=30, kv_cache_tokens=256, **settings)


@pytest.mark.slow
def test_a_cluster_serves_without_a_gated_one(hub, tiny, capfd):
    with (
        mock.patch("midspan.launcher.cluster.download_models"),
        running_first(ANY_SIZE, "edge"),
        far_cluster() as running,
        Client(running.settings.broker_url) as client,
    ):
        assert client.generate("Hello", max_tokens=2).text
        print_status(Server(running.settings.broker_url), as_json=False)
    status, log = capfd.readouterr()
    for text, start in ((status, "draft    none"), (log, "draft model: none")):
        (line,) = [line for line in text.splitlines() if SMOL in line]
        assert start in line and "gated" in line
    assert {name for model, name in hub.asked if model == SMOL} == {"config.json"}


@pytest.mark.slow
def test_the_edges_ranks_all_draft_with_the_one_that_the_leader_fetched(hub, tiny, tmp_path):
    hub.models[SMOL] = tmp_path / save_noisy_copy(tiny, tmp_path)
    with (
        mock.patch("midspan.launcher.cluster.download_models"),
        running_first(ANY_SIZE, "edge"),
        far_cluster(edge_tp=2) as running,
        Client(running.settings.broker_url) as client,
    ):
        reply = client.generate("Hello", max_tokens=24, temperature=0, ignore_eos=True)
        edge = client.status()["workers"]["edge"]
    assert edge["draft_model"] == SMOL and edge["stages"]["draft"]["weight_bytes"] and reply.stats.guessed_tokens
