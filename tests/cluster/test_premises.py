"""The models that stay on the premises, on one real cluster with named keys."""

import asyncio
import base64
import json
import signal
import uuid

import nats
import numpy as np
import openai
import pytest
import torch
from checkpoints import save_tiny
from processes import cluster, eventually, raw_request
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM

from midspan import AsyncClient, Client, MidspanError
from midspan.cli.arguments import parse_arguments
from midspan.cli.generate import generate
from midspan.cli.keys import add_key
from midspan.cli.server import Server
from midspan.cli.status import print_status
from midspan.doctor.premises_memory import premises_needs
from midspan.launcher.processes import end
from midspan.services.encoder.retrieval_models import RetrievalModel
from midspan.shared.config.sources import checked_settings
from midspan.shared.loader.checkpoint import Checkpoint
from midspan.shared.loader.retrieval_model_files import retrieval_model_folder
from midspan.shared.protocol import jobs
from midspan.shared.split import local_memory, local_model
from midspan.shared.transport.logins import service_options

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LOCAL = "private"
GREEDY = {"max_tokens": 6, "temperature": 0}
TEXTS = ["Bern is the capital of Switzerland.", "Zoë's invoice", "The lease ends in May. " * 9, " ", "Walruses [SEP]"]


class Office:
    def __init__(self, running):
        self.running = running
        self.settings = running.settings

    def key(self, **limits):
        name = uuid.uuid4().hex
        return name, add_key(self.settings.keys_file, name, limits)

    def openai(self, key="sesame"):
        return openai.OpenAI(base_url=f"{self.settings.http_url}/v1", api_key=key, max_retries=0)

    def post(self, path, key="sesame", **body):
        with openai.DefaultHttpxClient() as http:
            return http.post(self.settings.http_url + path, json=body, headers={"x-api-key": key})

    def restart_scheduler(self, **changes):
        end(self.running.processes["scheduler"], signal.SIGINT)
        self.running._overrides["scheduler"] = changes
        self.running._start("scheduler")

    def lines(self, name):
        lines = map(json.loads, self.settings.access_log.read_text().splitlines())
        return [line for line in lines if line["key"] == name]


@pytest.fixture(scope="module")
def office(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("office")
    add_key(folder / "keys.json", "first", {})
    (folder / "nats.conf").write_text("max_payload: 65536")  # A few embeddings then need a reply in parts.
    files = {"keys_file": "keys.json", "access_log": "access.jsonl", "nats_config": "nats.conf", "data_dir": "jobs"}
    settings = {name: folder / file for name, file in files.items()}
    settings |= {"embedding_model": EMBEDDER, "rerank_model": RERANKER}
    settings |= {"local_model": str(save_tiny(folder / "local", seed=1)), "local_model_name": LOCAL}
    settings["shared_memory"] = False  # Each step is then announced to the cloud over NATS, where a test can see it.
    with cluster(tiny, gateway=True, api_key="sesame", speculate="off", **settings) as running:
        yield Office(running)


@pytest.fixture(scope="module")
def http(office):
    with office.openai() as client:
        yield client


@pytest.fixture(scope="module")
def client(office):
    with Client(office.settings.client_url) as client:
        yield client


def folder_of(model):
    return str(retrieval_model_folder(Checkpoint(model)))


def code_of(call, *arguments, **options):
    with pytest.raises(MidspanError) as refusal:
        call(*arguments, **options)
    return refusal.value.code


def test_embeddings_are_the_librarys_in_every_format(office, http, client):
    library = SentenceTransformer(folder_of(EMBEDDER))
    texts = TEXTS + [f"page {number}" for number in range(40)]
    expected = library.encode(texts)
    default = http.embeddings.create(model=EMBEDDER, input=texts)
    floats = http.embeddings.create(model=EMBEDDER, input=TEXTS, encoding_format="float", dimensions=384)
    packed = http.embeddings.create(model=EMBEDDER, input=texts[0], encoding_format="base64").data[0].embedding
    raw = raw_request(office.settings.broker_url, jobs.EMBED, {"input": texts[:2]}, token="sesame")
    for found in (
        [one.embedding for one in default.data],
        [one.embedding for one in floats.data],
        [np.frombuffer(base64.b64decode(packed), "<f4")],
        client.embed(TEXTS).embeddings,
        raw["embeddings"],
    ):
        np.testing.assert_allclose(found, expected[: len(found)], atol=1e-5)
    assert [one.index for one in default.data] == list(range(len(texts)))
    assert default.usage.total_tokens == sum(map(len, library.tokenizer(texts)["input_ids"]))


def test_scores_are_the_librarys_with_the_best_first(office, client):
    query = "Which city is the Swiss capital?"
    documents = TEXTS[::-1]
    expected = CrossEncoder(folder_of(RERANKER)).rank(query, documents)
    results = client.rerank(query, documents).results
    assert [one.index for one in results] == [one["corpus_id"] for one in expected]
    assert [one.relevance_score for one in results] == pytest.approx([one["score"] for one in expected], abs=1e-4)
    objects = [{"text": text} for text in documents]
    (best,) = office.post("/v1/rerank", query=query, documents=objects, top_n=1, return_documents=True).json()[
        "results"
    ]
    assert (best["index"], best["document"]) == (4, {"text": TEXTS[0]})


def test_a_text_that_just_fits_is_read_and_one_token_more_is_refused(office, client):
    assert client.embed("a " * 254).usage.prompt_tokens == 256
    assert client.rerank("a", ["a " * 508]).usage.prompt_tokens == 512
    errors = [
        office.post("/v1/embeddings", input=["a", "a " * 255, "a"]).json()["error"],
        office.post("/v1/rerank", query="a", documents=["a " * 509]).json()["error"],
    ]
    assert {error["code"] for error in errors} == {"context_length_exceeded"}
    assert [error["param"] for error in errors] == ["input[1]", "documents[0]"]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/embeddings", {"input": []}, 400),
        ("/v1/embeddings", {"input": ["a", ""]}, 400),
        ("/v1/embeddings", {"input": [[101, 102]]}, 400),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 400),
        ("/v1/embeddings", {"input": "a", "dimensions": 64}, 400),
        ("/v1/embeddings", {"input": "a", "model": RERANKER}, 404),
        ("/v1/embeddings", {"input": "a", "key": "wrong"}, 401),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "truncate": True}, 400),
        ("/v1/completions", {"prompt": "a", "model": EMBEDDER}, 400),
        ("/v1/completions", {"prompt": "a", "model": "privat"}, 404),
        ("/v1/completions", {"prompt": "a", "model": LOCAL, "pseudonyms": True}, 400),
    ],
)
def test_what_cannot_be_served_as_asked_is_refused(office, path, body, status):
    assert office.post(path, **body).status_code == status


@pytest.mark.parametrize(("kind", "model"), [("embedding", RERANKER), ("rerank", EMBEDDER)])
def test_a_model_of_the_other_kind_does_not_load(kind, model):
    with pytest.raises(MidspanError, match=f"--{kind}-model {model} is no"):
        RetrievalModel(kind, model)


def test_a_keys_limits_hold_and_the_log_counts_its_tokens(office):
    name, key = office.key(models=[EMBEDDER], tokens_per_minute=10)
    assert office.post("/v1/rerank", key, query="a", documents=["a"]).status_code == 403
    assert office.post("/v1/embeddings", key, input="a " * 30).status_code == 200
    assert int(office.post("/v1/embeddings", key, input="a").headers["retry-after"]) > 60
    found = [(line["route"], line["status"], line.get("prompt_tokens")) for line in office.lines(name)]
    assert found == [("/v1/rerank", 403, None), ("/v1/embeddings", 200, 32), ("/v1/embeddings", 429, None)]


def test_a_long_batch_lets_others_pass_and_ends_when_its_caller_leaves(office):
    name, key = office.key(max_requests=1)

    async def scene():
        url = office.settings.broker_url
        async with AsyncClient(url, api_key=key) as indexer, AsyncClient(url, api_key="sesame") as other:
            await indexer.status()
            batch = asyncio.create_task(indexer.embed(["a " * 10] * 2048))
            for _ in range(3):
                await other.embed("a question")
            with pytest.raises(MidspanError) as refusal:
                await indexer.embed("one too many")
            assert refusal.value.code == "rate_limited"
            assert batch.cancel()
            await asyncio.wait([batch])

    asyncio.run(scene())
    (line,) = eventually(lambda: [line for line in office.lines(name) if line["status"] == 499])
    assert 0 < line["prompt_tokens"] < 12 * 2048


def test_each_model_is_listed_with_where_it_runs(office, http, capsys):
    listed = {one.id: (one.kind, one.runs_on, one.ready, one.max_model_len) for one in http.models.list()}
    assert listed.pop(office.settings.model)[:3] == ("chat", "split", True)
    assert listed.pop(LOCAL)[:3] == ("chat", "premises", True)
    assert listed == {
        EMBEDDER: ("embedding", "premises", True, 256),
        RERANKER: ("rerank", "premises", True, 512),
    }
    print_status(Server(office.settings.client_url), as_json=False)
    shown = capsys.readouterr().out
    assert all(f"{name}, on the premises" in shown for name in [*listed, LOCAL])


def greedy_tokens(folder, prompt):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :].tolist()


def test_each_name_gets_its_own_models_answer(office, http, client, capsys):
    prompt = [5, 6, 7]
    local, split = (
        client.generate(prompt_token_ids=prompt, model=name, **GREEDY).choices[0].token_ids for name in (LOCAL, None)
    )
    assert local == greedy_tokens(office.settings.local_model, prompt)
    assert split == greedy_tokens(office.settings.model, prompt) != local

    messages = [{"role": "user", "content": "Hi"}]
    expected = client.generate(messages=messages, model=LOCAL, **GREEDY).text
    chunks = http.chat.completions.create(model=LOCAL, messages=messages, stream=True, **GREEDY)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert (
        office.post("/v1/messages", model=LOCAL, messages=messages, **GREEDY).json()["content"][0]["text"] == expected
    )
    flags = f"generate Hi --no-stdin --model {LOCAL} --max-tokens 6 --temperature 0"
    generate(Server(office.settings.client_url), parse_arguments(flags.split()))
    assert capsys.readouterr().out == f"{expected}\n"
    assert code_of(client.generate, "Hi", model="privat") == "model_not_found"
    assert code_of(client.generate, "Hi", runs_on="premises") == "model_not_found"


def test_nothing_of_these_requests_is_on_the_clouds_subjects(office):
    async def scene():
        async with (
            await nats.connect(**service_options(office.running.url_for("scheduler"))) as tap,
            AsyncClient(office.settings.client_url) as caller,
        ):
            upward = await tap.subscribe("midspan.span.*.up.>")
            await tap.flush()
            await caller.generate("Hi", model=LOCAL, **GREEDY)
            await caller.embed("Hi")
            await caller.rerank("Hi", ["Ho"])
            await tap.flush()
            assert upward.pending_msgs == 0
            await caller.generate("Hi", **GREEDY)
            assert await upward.next_msg()

    asyncio.run(scene())


def test_a_key_can_be_kept_to_the_local_model(office):
    name, key = office.key(models=[LOCAL])
    with office.openai(key) as http, Client(office.settings.broker_url, api_key=key) as client:
        assert [one.id for one in http.models.list()] == [LOCAL]
        assert code_of(client.generate, "Hi") == code_of(client.submit, "Hi") == "forbidden"
        assert office.post("/v1/completions", key, prompt="Hi", model=office.settings.model).status_code == 403
        assert office.post("/v1/completions", key, prompt="Hi", model=LOCAL, **GREEDY).status_code == 200
    assert sum(line.get("completion_tokens", 0) for line in office.lines(name)) == 6


@pytest.mark.parametrize("names", [{"served_model_name": "*"}, {"served_model_name": "a/b"}, {"model": "a/b"}])
def test_a_name_that_could_mean_either_place_is_refused_at_the_start(names):
    with pytest.raises(MidspanError, match="--local-model"):
        checked_settings({"local_model": "a/b"} | names)


def test_the_two_edges_divide_the_cores_and_the_memory(office, monkeypatch):
    monkeypatch.setattr(local_model, "usable_cores", lambda: 9)
    settings = office.settings.model_copy(update={"threads": None})
    assert local_model.local_settings(settings).threads == 4
    assert local_model.with_remaining_cores(settings, "edge", 1).threads == 5
    needs = premises_needs(settings, "cpu", "cpu")
    weights = [Checkpoint(name).file("model.safetensors").stat().st_size for name in (EMBEDDER, RERANKER)]
    assert needs["encoder for embeddings and reranking"] == pytest.approx(sum(weights) + (400 << 20), rel=0.01)
    assert local_memory.kept_for_local_edge(settings, "edge", 1 << 40) == needs["local model"]
    larger = settings.model_copy(update={"local_kv_cache_tokens": 1 << 20})
    assert local_memory.local_edge_bytes(larger) > needs["local model"]


def test_with_no_cloud_the_local_model_serves_and_no_stored_job_changes_its_place(office, client):
    """It comes last, since it leaves the cluster without its workers."""
    settings = office.settings
    end(office.running.processes["cloud"], signal.SIGKILL)
    office.restart_scheduler()  # This one has never heard of a cloud.
    expected = eventually(lambda: client.generate("Hi", model=LOCAL, **GREEDY)).text
    assert office.post("/v1/completions", prompt="Hi", model=LOCAL, **GREEDY).json()["choices"][0]["text"] == expected
    assert code_of(client.generate, "Hi") == "unavailable"
    for_split = client.submit("Hi", model=settings.model, **GREEDY)
    behind_it = client.submit("Hi", model=LOCAL, **GREEDY)
    assert eventually(lambda: client.result(behind_it)).text == expected
    assert client.result(for_split) is None

    end(office.running.processes["local-edge"], signal.SIGKILL)
    for_local = client.submit("Hi", model=LOCAL, **GREEDY)
    # The two models change names.
    swapped = {"model": settings.local_model, "served_model_name": LOCAL, "local_model": settings.model}
    office.restart_scheduler(**swapped, local_model_name=None)

    def failure_of(id):
        try:
            client.result(id)
        except MidspanError as error:
            return error.code != "unavailable" and error

    for id in (for_split, for_local):
        failure = eventually(lambda id=id: failure_of(id), 20)
        assert failure.code == "model_not_found" and "runs_on" in failure.message
