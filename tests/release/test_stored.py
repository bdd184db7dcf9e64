"""What a release has stored must open in every later one. A sample never changes: a new version gets a new folder."""

import asyncio
import hashlib
import json
import shutil
import subprocess
import tomllib
from importlib.resources import files
from itertools import groupby
from pathlib import Path

import msgspec
import pytest
import torch
from checkpoints import save_tiny
from processes import midspan
from random_graphs import Held, embed, run
from stores import Broker, ObjectsOf, desk_at, until

from midspan import MidspanError
from midspan.audit.report import Report as Audit
from midspan.bench.report import Report
from midspan.cli.usage import read_log, sum_by_key_and_day
from midspan.doctor.finding import Report as Checkup
from midspan.kernels import weight_cache
from midspan.kernels.graph import GraphBuilder, matrices_of
from midspan.kernels.native import library, packing
from midspan.kernels.native.backend import NativeBackend
from midspan.kernels.primitives import Add, GatedActivation, Linear, RmsNorm
from midspan.kernels.reference.backend import ReferenceBackend
from midspan.launcher.authority import Authority, broker_user, certificate_in
from midspan.launcher.nats_server import find_nats_server
from midspan.services.gateway.batches.batch import load_batch
from midspan.services.gateway.storage import object_store
from midspan.services.gateway.storage.files import Files
from midspan.services.scheduler.store import job_store
from midspan.services.scheduler.store.records import Record, key_of, owner_in
from midspan.shared.access import access_log, keys_file
from midspan.shared.access.keyring import Keyring
from midspan.shared.config.settings import Settings
from midspan.shared.config.sources import read_settings_file
from midspan.shared.cost_model import cost_cache
from midspan.shared.cost_model.costs import StageCosts
from midspan.shared.loader.weights import Weights
from midspan.shared.models.decoder import Model
from midspan.shared.protocol import jobs
from midspan.shared.protocol.identity import proof_of
from midspan.shared.protocol.messages import Subjects
from midspan.shared.split.deployment import Deployment
from midspan.simulator.forecast import Forecast

SAMPLES = Path(__file__).parent / "samples"
WIDTH = 40


def copied(name, folder):
    return shutil.copytree(SAMPLES / name, folder / name)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("weights", weight_cache),
        ("costs", cost_cache),
        ("jobs", job_store),
        ("batches", object_store),
        ("keys", keys_file),
        ("access-log", access_log),
    ],
)
def test_every_version_of_a_format_has_its_sample(name, module):
    assert {one.name for one in SAMPLES.glob(f"{name}-*")} == {f"{name}-{n + 1}" for n in range(module.VERSION)}


def sampled_stage():
    """The source of weights-1: a table in int8, and three matrices in int4 that each fill two strips of two groups."""

    def matrix(name, outputs, step):
        held = Held(((torch.arange(outputs)[:, None] * step + torch.arange(WIDTH) ** 2) % 15 - 7) / 32, "sample", "1")
        held.name = name
        return Linear(held)

    b = GraphBuilder(WIDTH)
    x = b.apply(RmsNorm(Held(torch.ones(WIDTH)), 1e-5), b.input)
    inner = b.apply(GatedActivation(), b.apply(matrix("gate", WIDTH, 2), x), b.apply(matrix("up", WIDTH, 4), x))
    return [embed(matrix("table", 8, 1)), b.finish(b.apply(Add(), b.input, b.apply(matrix("down", WIDTH, 7), inner)))]


@pytest.mark.parametrize("instruction_set", library.instruction_sets(library.load()))
def test_converted_weights_are_used_as_they_are(tmp_path, instruction_set):
    engine, graphs = library.Engine(library.load(), 1, instruction_set), sampled_stage()
    native = NativeBackend(engine, torch.float32, library.Format.INT4, cache=copied("weights-1", tmp_path))
    rows = run(native, native.compile(graphs), [], list(range(8)), WIDTH)
    assert [linear.weight.reads for linear in matrices_of(graphs)] == [0] * 4
    reference = ReferenceBackend(torch.device("cpu"), torch.float32)
    expected = run(reference, reference.compile(graphs), [], list(range(8)), WIDTH)
    assert (rows - expected).norm() < 0.15 * expected.norm()


def test_a_cost_model_is_read_back():
    assert cost_cache.CostFile(SAMPLES / "costs-1", "sample", 256).read() == [
        StageCosts(1, [(1, 0.001), (256, 0.0625)], [(1, 0.002), (64, 0.03)], 1e-07, 2.5e-09, 1 << 20),
        StageCosts(28, [(1, 0.02)]),
    ]


@pytest.mark.parametrize("sample", ["jobs-1", "jobs-2"])
def test_a_job_store_gives_up_its_waiting_job_and_its_results(tmp_path, sample, monkeypatch):
    """Their results were stored with a century's retention. The second has a job in pieces, and nothing erased yet."""
    waiting = jobs.Request(
        id="rapport-é",
        messages=[jobs.Message("user", "Why do ships float?")],
        max_tokens=32,
        temperature=0.5,
        seed=-(2**63),
        stop=["\n\n"],
        logit_bias={7: -1.5},
        structured_outputs=jobs.StructuredOutputs(regex="[a-z ]+"),
    )

    async def check(broker):
        async with desk_at(broker, job_retention_hours=1e-4) as desk:
            assert await until(lambda: desk.requests) == [waiting]
            assert not (await desk.durable.submit(waiting, lambda id: False)).finished
            done, failed = [await desk.result(id) for id in ("done", "failed")]
            with pytest.raises(MidspanError, match="no job has this id"):
                await desk.result("deleted")
            await desk.durable.close()
        assert done.choices == [jobs.Choice(0, ", there", [28, 665], "length", cumulative_logprob=-1.25)]
        assert (done.id, done.finished, done.usage, done.stats.total_ms) == ("done", True, jobs.Usage(4, 2, 0), 33.0)
        assert failed.error == jobs.Failure("timeout", "the job ran out of time")

    monkeypatch.setattr("midspan.services.scheduler.jobs.durable.CLOSING_SECONDS", 60)
    shutil.copytree(SAMPLES / sample, tmp_path / "store")
    with Broker(tmp_path) as broker:
        asyncio.run(check(broker))
        # Its records have been moved by then.
        assert not (broker.store / "jetstream/$G/streams/MIDSPAN_JOBS").exists()
        broker.restart()
        asyncio.run(check(broker))


def test_a_stored_file_and_its_batch_are_found_and_read(tmp_path):
    async def read(broker):
        async with desk_at(broker) as desk:
            objects = object_store.ObjectStore(ObjectsOf(desk))
            (name,) = await objects.names("batch_", 10, None, True)
            batch, _ = await load_batch(objects, name)
            file = await Files(objects).get(batch.input_file_id)
            return batch.described(), file, await Files(objects).content(file), await objects.read_whole(batch.input)

    shutil.copytree(SAMPLES / "batches-1", tmp_path / "store")
    with Broker(tmp_path) as broker:
        batch, file, content, copy = asyncio.run(read(broker))
    assert (file.filename, file.purpose, content, copy) == ("Grüße.jsonl", "batch", b"the input\n", b"its copy\n")
    assert (batch["status"], batch["metadata"], batch["request_counts"]["total"]) == ("in_progress", {"a": "é"}, 2)
    assert batch["in_progress_at"] >= batch["created_at"] == 1_798_000_000


def test_a_keys_file_admits_its_keys_with_their_limits_and_they_find_their_stored_jobs():
    keyring = Keyring(SAMPLES / "keys-1" / "keys.json", None)
    anna, zoe = (keyring.find(proof_of("msk-" + digit * 48)) for digit in "12")
    assert (anna.name, anna.max_requests, anna.may_opt_out, zoe.name) == ("anna", None, False, "Zoë Müller")
    limits = zoe.tokens_per_minute, zoe.max_requests, zoe.best_priority, zoe.models, zoe.may_opt_out
    assert limits == (20000, 4, -5, ["office"], True)
    job = Record.of_job(key_of("rapport-é", anna.owner), jobs.Request(), 1, anna.owner)
    assert (job.key, job.user) == ("4497e1347b39073d58d85e19b8293ca9", "key-9c55b7e6267f151b13bee3b9eea2fd1d")
    assert owner_in(job.user) == anna.owner


def test_an_access_log_gives_the_same_sums():
    totals = sum_by_key_and_day(read_log(SAMPLES / "access-log-1" / "access.jsonl"))
    sums = [(one.key, one.requests, one.refused, one.prompt_tokens, one.completion_tokens) for one in totals]
    assert sums == [(None, 1, 1, 0, 0), ('Zoë "Z" Müller.>*', 4, 2, 67, 3), ("thrifty", 6, 3, 66, 2)]


def test_a_deployments_settings_mean_what_they_did():
    root = SAMPLES / "deployment-1"
    cloud, site = (read_settings_file(root / name / "midspan.toml") for name in ("cloud", "site-north"))
    for own, name in (cloud, "cloud"), (site, "site-north"):
        assert (own.model, own.edge_layers, own.quantize, own.link) == ("some/model", (2, 3), "int8", "tls")
        assert (own.certificates, own.nats_config) == (root / name, root / name / "nats.conf")
    assert (cloud.services, cloud.link_address, cloud.quotas) == ("cloud", "127.0.0.1:7423", {"north": 4096})
    assert (site.services, site.site, site.http_port) == ("gateway,edge,scheduler", "north", 8080)


def test_settings_of_a_later_version_are_refused_before_their_keys_are_read(tmp_path):
    (file := tmp_path / "midspan.toml").write_text("version = 2\nnovelty = true")
    with pytest.raises(MidspanError, match="has version 2, and this Midspan reads version 1"):
        read_settings_file(file)


def test_a_deployments_brokers_still_pass_what_the_sites_send():
    root, subjects = SAMPLES / "deployment-1", Subjects("north")
    cloud, site = ((root / name / "nats.conf").read_text() for name in ("cloud", "site-north"))
    assert f'publish: "{subjects.up}.>", subscribe: "{subjects.down}.>"' in cloud
    assert f'"{subjects.up}.>"' in site and f'"{subjects.down}.>"' in site
    assert broker_user(certificate_in(root / "site-north").serial_number) in cloud


def test_a_deployment_starts_its_brokers_and_takes_another_site(tmp_path):
    """The sample has no keys, so each holder gets a new certificate first."""
    authority = Authority((root := copied("deployment-1", tmp_path)) / "authority")
    for folder, name, host in ("cloud", "cloud", "127.0.0.1"), ("site-north", "north", None):
        authority.issue(root / folder, name, host, 1)
        authority.share(root / folder)
        command = [find_nats_server(Settings().cache_dir), "-t", "-c", "nats.conf"]
        checked = subprocess.run(command, cwd=root / folder, capture_output=True, text=True)
        # From 2.14, nats-server warns of `reconnect: 1`, and still starts.
        complaints = [line for line in checked.stderr.splitlines() if line and "is valid" not in line]
        assert not [line for line in complaints if "reconnect should be converted" not in line]
    assert midspan("init", root, "--sites", "south").returncode == 0
    assert read_settings_file(root / "cloud" / "midspan.toml").quotas == {"north": 4096, "south": None}
    assert read_settings_file(root / "site-south" / "midspan.toml").edge_layers == (2, 3)


def within(old, new):
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    return all(within(*pair) for pair in zip(old, new, strict=True)) if isinstance(old, list) else old == new


@pytest.mark.parametrize(
    ("command", "kind"), [("bench", Report), ("plan", Forecast), ("doctor", Checkup), ("audit", Audit)]
)
def test_a_saved_json_output_loses_nothing_in_todays_types(command, kind):
    saved = json.loads((SAMPLES / "outputs-1" / f"{command}.json").read_text())
    assert saved and within(saved, msgspec.to_builtins(msgspec.convert(saved, kind)))


def test_the_benchmarks_texts_change_only_with_their_version():
    """Saved figures are comparable only on the same prompts."""
    texts = tomllib.loads(files("midspan.bench").joinpath("texts.toml").read_text("utf-8"))
    assert hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16] == {3: "27cd28fd49942a8e"}[texts["version"]]


@pytest.mark.parametrize(
    ("family", "attention", "rest"),
    [
        ("llama", "q_proj k_proj v_proj o_proj", "gate_proj up_proj down_proj"),
        (
            "deepseek_v3",
            "q_b_proj kv_a_proj_with_mqa kv_b_proj o_proj q_a_proj",
            "gate gate_proj up_proj down_proj gate_proj up_proj down_proj",
        ),
        (
            "qwen2_moe",
            "q_proj k_proj v_proj o_proj",
            "gate gate_proj up_proj down_proj gate_proj up_proj down_proj shared_expert_gate",
        ),
    ],
)
def test_a_layers_matrices_keep_the_order_that_names_their_cache_file(tmp_path, monkeypatch, family, attention, rest):
    deployment = Deployment(Settings(model=str(save_tiny(tmp_path / "model", family=family, tokenizer=False))))
    names = []
    monkeypatch.setattr(
        packing, "CacheFile", lambda *given: names.extend(one[1] for one in given[1]) or weight_cache.CacheFile(*given)
    )
    native = NativeBackend(library.Engine(library.load(), 1), torch.float32, library.Format.INT8, cache=tmp_path)
    native.compile(Model(deployment.config, Weights(deployment.checkpoint)).layers(range(3, 4)))
    modules = (name.partition(".weight")[0].rpartition(".")[2] for name in names)
    assert [module for module, _ in groupby(modules)] == f"{attention} {rest}".split()
