import copy
import shutil
from array import array

import pytest
import torch
from checkpoints import edit_json, save_tiny
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import LlamaForCausalLM

from midspan.kernels.batch import Chunk
from midspan.shared.config.settings import Settings
from midspan.shared.link.calibration import secret_of
from midspan.shared.loader.weights import Weights
from midspan.shared.models.decoder import Model
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.runner.model_runner import ModelRunner
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.private_layers import edge_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning")

TOKENS = [(7 * index * index + 3) % 101 for index in range(20)]
BASES = {
    "plain": {"dtype": torch.bfloat16, "shard_size": "30KB"},
    "tied": {"tie_word_embeddings": True},
    "biased": {"attention_bias": True, "mlp_bias": True},
}
ADAPTERS = {
    "query and value": ("plain", {"r": 4, "lora_alpha": 12}),
    "rslora": ("plain", {"use_rslora": True, "target_modules": ["o_proj", "up_proj", "down_proj"]}),
    "patterns": ("plain", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.3\..*q_proj": 20}}),
    "dora": ("biased", {"use_dora": True, "target_modules": ["k_proj", "gate_proj"]}),
    "tables": ("plain", {"target_modules": ["embed_tokens", "lm_head"], "layers_to_transform": None}),
    "saved modules": ("plain", {"modules_to_save": ["lm_head", "model.norm", "layers.0.mlp.up_proj"]}),
    "biases": ("biased", {"bias": "lora_only", "lora_bias": True, "lora_alpha": 20}),
    "tied table": (
        "tied",
        {"target_modules": ["embed_tokens"], "layers_to_transform": None, "ensure_weight_tying": True},
    ),
    "tied saved table": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: save_tiny(tmp_path_factory.mktemp(name), vocab_size=101, **config) for name, config in BASES.items()}


def loaded(folder):
    return LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)


def train(parameters):
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in parameters:
            parameter += 0.1 * torch.randn_like(parameter)


def save_adapter(folder, base, **options):
    options = {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [0, 3]} | copy.deepcopy(options)
    model = get_peft_model(loaded(base), LoraConfig(**options))
    train(parameter for parameter in model.parameters() if parameter.requires_grad)
    model.save_pretrained(folder)
    return folder


def save_fine_tune(folder, base, frozen=("layers.1.", "layers.2.")):
    model = loaded(base)
    train(parameter for name, parameter in model.named_parameters() if not any(part in name for part in frozen))
    model.save_pretrained(folder)
    return folder


def edit_tensors(file, change):
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file)


def deploy(base, **settings):
    folders = {name: str(value) for name, value in settings.items() if name in ("edge_model", "edge_adapter")}
    return Deployment(Settings(model=str(base), dtype="float32", device="cpu", threads=1, **settings | folders))


def logits_of(base, **settings):
    deployment = deploy(base, kv_cache_tokens=32, **settings)
    edge, cloud = Model(deployment.config, edge_weights(deployment)), Weights(deployment.checkpoint)
    middle = Model(deployment.config, cloud).layers(deployment.middle)
    runner = ModelRunner(deployment, [edge.head(deployment.head) + middle + edge.tail(deployment.tail)])
    runner.allocate()
    runner.stages[0].run([Chunk(0, 20, 20, array("i", [0]))], TOKENS, out := torch.empty(20, 101))
    return out


def assert_computes(model, base, **settings):
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0]
    assert (expected - logits_of(base)).abs().max() > 0.1
    for kernels in ("auto", "reference"):
        torch.testing.assert_close(logits_of(base, kernels=kernels, **settings), expected, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ADAPTERS)
def test_logits_equal_peft(tmp_path, bases, name):
    base = bases[ADAPTERS[name][0]]
    save_adapter(tmp_path, base, **ADAPTERS[name][1])
    assert_computes(PeftModel.from_pretrained(loaded(base), tmp_path), base, edge_adapter=tmp_path)


def test_a_private_checkpoint_needs_only_the_edges_tensors(tmp_path, bases, caplog):
    model = loaded(save_fine_tune(tmp_path, bases["tied"]))
    assert_computes(model, bases["tied"], edge_model=tmp_path)
    edit_tensors(
        tmp_path / "model.safetensors",
        lambda tensors: {name: t for name, t in tensors.items() if ".1." not in name and ".2." not in name},
    )
    assert_computes(model, bases["tied"], edge_model=tmp_path)
    assert "--edge-model" not in caplog.text
    with pytest.raises(MidspanError, match=r"--edge-model: .* has no tensor model\.layers\.1\."):
        edge_weights(deploy(bases["tied"], edge_model=tmp_path, edge_layers="2,1"))


def test_an_adapter_merges_into_a_private_checkpoint(tmp_path, bases):
    own = save_fine_tune(tmp_path / "own", bases["plain"])
    adapter = save_adapter(tmp_path / "adapter", own)
    model = PeftModel.from_pretrained(loaded(own), adapter)
    assert_computes(model, bases["plain"], edge_model=own, edge_adapter=adapter)


def test_a_fine_tune_of_the_clouds_layers_is_warned_of(tmp_path, bases, caplog):
    edge_weights(deploy(bases["plain"], edge_model=save_fine_tune(tmp_path, bases["plain"], frozen=["layers.1."])))
    assert "also changes the cloud's layers (2 at least)" in caplog.text


def test_only_public_shards_are_compared_and_only_private_layers_make_a_secret(tmp_path, bases):
    base, found = bases["plain"], []
    own, adapter = save_fine_tune(tmp_path / "own", base), save_adapter(tmp_path / "adapter", base)
    for settings in ({}, {}, {"edge_adapter": adapter}, {"edge_model": own}):
        deployment = deploy(base, **settings)
        model = Model(deployment.config, weights := edge_weights(deployment))
        model.tail(deployment.tail)
        found.append((secret_of(model.head(deployment.head)), set(weights.shards)))
    (public, used), again, (adapted, adapted_used), (private, private_used) = found
    assert set() == private_used < used == adapted_used < set(deployment.checkpoint.shards())
    assert again[0] == public and len({public, adapted, private}) == 3


def test_the_weight_cache_keeps_merged_and_plain_weights_apart(tmp_path, bases):
    base, adapter = bases["plain"], save_adapter(tmp_path / "adapter", bases["plain"])

    def quantised(cache, **settings):
        return logits_of(base, quantize="int8", cache_dir=tmp_path / cache, **settings)

    seen = [quantised("shared")]
    for alpha in (8, 16):
        edit_json(adapter / "adapter_config.json", lora_alpha=alpha)
        seen.append(quantised("shared", edge_adapter=adapter))
        assert torch.equal(seen[-1], quantised(f"fresh {alpha}", edge_adapter=adapter))
        assert not torch.equal(seen[-1], seen[-2])
    assert torch.equal(quantised("shared"), seen[0])


def test_a_merged_weight_reads_the_same_in_pieces(tmp_path, bases):
    save_adapter(tmp_path, bases["plain"], **ADAPTERS["tables"][1])
    weights = edge_weights(deploy(bases["plain"], edge_adapter=tmp_path))
    for table in (weights(f"{name}.weight", 101, 48) for name in ("model.embed_tokens", "lm_head")):
        torch.testing.assert_close(torch.cat([table.read(0, 32), table.read(32, 101)]), table.read())


@pytest.mark.parametrize(
    ("layers", "cause", "fix"),
    [
        (None, r"\(1-2\); use --unsplit, or train it with layers_to_transform=\[0, 3\]", {"unsplit": True}),
        ([0, 2], r"\(2\); use --edge-layers 1,2,", {"edge_layers": "1,2"}),
    ],
)
def test_an_adapter_for_the_clouds_layers_is_refused_with_a_fix_that_works(tmp_path, bases, layers, cause, fix):
    base = bases["plain"]
    save_adapter(tmp_path, base, layers_to_transform=layers)
    with pytest.raises(MidspanError, match=f"--edge-adapter: it changes layers that the cloud runs {cause}"):
        edge_weights(deploy(base, edge_adapter=tmp_path))
    assert_computes(PeftModel.from_pretrained(loaded(base), tmp_path), base, edge_adapter=tmp_path, **fix)


@pytest.mark.parametrize(
    ("base", "options", "cause"),
    [
        ("tied", ADAPTERS["tables"][1], "the model ties them"),
        ("tied", {"modules_to_save": ["lm_head"]}, "the model ties them"),
        ("plain", ADAPTERS["tables"][1] | {"use_dora": True}, "use_dora on embed_tokens"),
        ("plain", {"lora_bias": True}, r"lora_B\.bias is for .*q_proj\.bias, which the model does not have"),
        ("plain", {"init_lora_weights": "pissa"}, "'pissa', rewrites the base"),
        ("plain", {"trainable_token_indices": [3]}, "sets trainable_token_indices"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, bases, base, options, cause):
    with pytest.raises(MidspanError, match=cause):
        edge_weights(deploy(bases[base], edge_adapter=save_adapter(tmp_path, bases[base], **options)))


def configured(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


def holding(change):
    return lambda folder: edit_tensors(folder / "adapter_model.safetensors", change)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, bases):
    return save_adapter(tmp_path_factory.mktemp("adapter"), bases["plain"])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (configured(peft_type="IA3"), "peft_type is 'IA3'"),
        (configured(r=4), r"is \[8, 48\], but the model and adapter_config.json imply \[4, 48\]"),
        (configured(r=0), "adapter_config.json is wrong"),
        (configured(lora_alpha=float("nan")), "not a finite number"),
        (configured(rank_pattern={"(": 2}), "adapter_config.json is wrong"),
        (configured(use_dora=True), "do not make up a LoRA update"),
        (configured(layer_replication=[[0, 2]]), "sets layer_replication"),
        (holding(lambda tensors: {}), "holds no tensors"),
        (holding(lambda tensors: dict(list(tensors.items())[1:])), "do not make up a LoRA update"),
        (holding(lambda tensors: tensors | {"prompt_embeddings": torch.ones(1)}), "prompt_embeddings is of a kind"),
        (holding(lambda tensors: {name.replace(".3.", ".9."): t for name, t in tensors.items()}), "does not have"),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("x"), "damaged or cut short"),
        (lambda folder: (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin"), "pickled"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "found no adapter_config.json"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_a_faulty_adapter_is_refused(tmp_path, bases, adapter, spoil, cause):
    spoil(folder := shutil.copytree(adapter, tmp_path / "adapter"))
    with pytest.raises(MidspanError, match=f"--edge-adapter: .*{cause}"):
        edge_weights(deploy(bases["plain"], edge_adapter=folder))


def test_a_private_checkpoint_of_another_build_is_refused(tmp_path, bases):
    own = shutil.copytree(bases["tied"], tmp_path / "own")
    edit_tensors(own / "model.safetensors", lambda tensors: tensors | {"lm_head.weight": torch.ones(101, 48)})
    with pytest.raises(MidspanError, match="has an lm_head of its own"):
        edge_weights(deploy(bases["tied"], edge_model=own))
    edit_json(own / "config.json", tie_word_embeddings=False, rope_parameters={"rope_theta": 5.0})
    with pytest.raises(MidspanError, match=r"tie_word_embeddings is False, not True; rope_theta is 5\.0, not 10000"):
        edge_weights(deploy(bases["tied"], edge_model=own))
