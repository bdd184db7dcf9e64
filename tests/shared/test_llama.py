"""The Llama family's variants, against transformers' logits."""

import json
from array import array

import pytest
import torch
from checkpoints import edit_json, save_tiny
from transformers import LlamaForCausalLM

from midspan import MidspanError
from midspan.kernels.batch import Span
from midspan.kernels.native import library
from midspan.shared.compute import Compute
from midspan.shared.deployment import Deployment
from midspan.shared.models.llama import Llama
from midspan.shared.settings import Settings
from midspan.shared.weights import Weights

TOKENS = torch.randint(101, (90,), generator=torch.Generator().manual_seed(0)).tolist()
SHORT = {"original_max_position_embeddings": 32}
ROPES = {
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 2.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT},
    "yarn": {"factor": 4.0, **SHORT},
}
VARIANTS = {
    "untied": {},
    "tied": {"tie_word_embeddings": True},
    "multi-head": {"num_key_value_heads": 4},
    "one-kv-head": {"num_key_value_heads": 1},
    "own-head-size": {"head_dim": 20},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "sharded": {"shard_size": "30KB"},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
    **{name: {"rope_parameters": {"rope_type": name, "rope_theta": 500.0, **rope}} for name, rope in ROPES.items()},
    "yarn-tuned": {
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "mscale": 0.7, "mscale_all_dim": 1.3}
        | {"beta_fast": 4.0, "truncate": False, **ROPES["yarn"]}
    },
}


def save(folder, **config):
    return save_tiny(folder, vocab_size=101, max_position_embeddings=128, **config)


def load(folder, **settings):
    deployment = Deployment(Settings(**{"model": str(folder), "dtype": "float32", "device": "cpu"} | settings))
    model = Llama(deployment.config, Weights(deployment.checkpoint))
    return Compute(deployment, [[model.embed(), *model.layers(range(4)), model.logits()]])


def logits_of(compute):
    out = torch.empty(90, 101)
    compute.allocate()
    compute.stages[0].run([Span(0, 90, 90, array("i", [2, 0, 1]))], TOKENS, out)
    return out


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_transformers(tmp_path, variant, kernels):
    folder = save(tmp_path, **VARIANTS[variant])
    with torch.no_grad():
        expected = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(logits_of(load(folder, kernels=kernels)), expected, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_an_older_config_spelling_is_the_same_model(tmp_path, key):
    folder = save(tmp_path, **VARIANTS["llama3"], dtype=torch.bfloat16)
    before = Deployment(Settings(model=str(folder))).identity()
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["dtype"], config["head_dim"]
    config |= {"rope_theta": 500, "rope_scaling": {key: "llama3", **ROPES["llama3"]}, "torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert Deployment(Settings(model=str(folder))).identity() == before


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2}}, "lacks low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 3}, "not a multiple"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"intermediate_size": 81}, r"gate_proj.weight .* is \[80, 48\], but its config.json implies \[81, 48\]"),
        ({"mlp_bias": True}, "no tensor model.layers.0.mlp.gate_proj.bias"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, changes, cause):
    edit_json(save(tmp_path) / "config.json", **changes)
    with pytest.raises(MidspanError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize(("name", "cause"), [("model.safetensors", "cut short"), ("config.json", "not valid JSON")])
def test_a_file_that_was_cut_off_is_named(tmp_path, name, cause):
    file = save(tmp_path) / name
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(MidspanError, match=f"{name}.*{cause}"):
        load(tmp_path)


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    edit_json(save(tmp_path, shard_size="30KB") / "model.safetensors.index.json", weight_map={"a": "../b"})
    with pytest.raises(MidspanError, match="in its own folder"):
        load(tmp_path)


def test_a_kv_cache_larger_than_memory_is_refused(tmp_path):
    with pytest.raises(MidspanError, match="lower --kv-cache-tokens"):
        load(save(tmp_path, head_dim=256, num_key_value_heads=4), kv_cache_tokens=2**30).allocate()


def test_without_the_native_library_the_reference_runs_and_says_so_once(tmp_path, monkeypatch, caplog):
    native = logits_of(load(save(tmp_path)))
    monkeypatch.setattr(library.load, "__defaults__", (tmp_path / "absent.so",))
    compute = load(tmp_path)
    torch.testing.assert_close(logits_of(compute), native, atol=5e-4, rtol=1e-4)
    assert compute.backend.name == "torch (cpu)"
    assert caplog.text.count("the native kernels were not built") == 1
