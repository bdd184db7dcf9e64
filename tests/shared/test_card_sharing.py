"""How an edge and a cloud divide one card."""

import json

import pytest

from midspan.shared.config.settings import Settings
from midspan.shared.config.sources import read_settings
from midspan.shared.split.card_sharing import kv_bytes_of, runs_both_workers
from midspan.shared.split.deployment import Deployment

LLAMA_8B = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
LAYER_BYTES_A_TOKEN = 2 * 8 * 128 * 2


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    return str(tmp_path)


@pytest.mark.parametrize(
    ("changes", "edge_layers", "cloud_layers"),
    [({}, 2, 30), ({"edge_layers": (4, 4)}, 8, 24), ({"tp": 2}, 2, 15), ({"pp": 3}, 2, 10)],
)
def test_both_workers_hold_as_many_tokens(model, changes, edge_layers, cloud_layers):
    deployment = Deployment(Settings(model=model, **changes))
    edge, cloud = (kv_bytes_of(deployment, role, 76_000_000_000) for role in ("edge", "cloud"))
    assert edge / edge_layers == pytest.approx(cloud / cloud_layers)


def test_they_get_all_that_the_weights_leave(model):
    edge = kv_bytes_of(Deployment(Settings(model=model)), "edge", 76_000_000_000)
    # The model has 8.03 billion parameters.
    assert edge / (2 * LAYER_BYTES_A_TOKEN) == pytest.approx((76e9 - 16.06e9) / (32 * LAYER_BYTES_A_TOKEN), rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "shared"), [({}, True), ({"services": "cloud"}, False), ({"unsplit": True}, False)]
)
def test_a_worker_learns_from_the_launcher_whether_the_other_is_beside_it(model, monkeypatch, changes, shared):
    assert not runs_both_workers(Deployment(read_settings({"model": model})))
    for name, value in Settings(model=model, **changes).as_environment().items():
        monkeypatch.setenv(name, value)
    assert runs_both_workers(Deployment(read_settings({}))) == shared
