"""GGUF files of each architecture against transformers' logits, and those that are refused."""

import os
import random
import subprocess
import sys
from array import array

import gguf
import numpy as np
import pytest
import torch
from checkpoints import save_tiny
from gguf import GGMLQuantizationType as Type
from ggufs import VOCAB_SIZE, converted, metadata, write_gguf
from transformers import AutoModelForCausalLM

from midspan import MidspanError
from midspan.kernels.batch import Chunk
from midspan.kernels.native import library
from midspan.kernels.native.backend import NativeBackend
from midspan.services.scheduler.cluster.membership import mismatch
from midspan.shared.config.settings import Settings
from midspan.shared.loader.checkpoint import Checkpoint
from midspan.shared.loader.gguf.header import Array, read_header
from midspan.shared.loader.weights import Weights
from midspan.shared.models.decoder import Model
from midspan.shared.runner.model_runner import ModelRunner
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.shapes import count_parameters
from midspan.shared.split.stages import name_stages, whole_model

TOKENS = torch.randint(VOCAB_SIZE, (40,), generator=torch.Generator().manual_seed(0)).tolist()
SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 128}
HEADS = {"attention.key_length": 20, "attention.value_length": 20}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
SCALING = {"rope.freq_base": 500.0, "rope.scaling.factor": 4.0}
GEMMA = {"family": "gemma3_text", "query_pre_attn_scalar": 16, "sliding_window": 7}
GEMMA_KEYS = {"attention.sliding_window": 7, "rope.freq_base": 1e6}
# The architecture, transformers' config, and the file's keys.
VARIANTS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}, {"rope.dimension_count": 16, "expert_count": 0}),
    "llama3": (
        "llama",
        {"tie_word_embeddings": True}
        | {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
        {"rope.freq_base": 500.0},
    ),
    "mistral": (
        "llama",
        {"family": "mistral", "sliding_window": 7, "head_dim": 20},
        HEADS | {"attention.sliding_window": 7},
    ),
    "mixtral": (
        "llama",
        {"family": "mixtral", "rms_norm_eps": 1e-6},
        {"expert_count": 4, "expert_used_count": 2, "rope.freq_base": 1e6},
    ),
    "qwen2-yarn": (
        "qwen2",
        {"family": "qwen2", "rope_parameters": SCALED | {"rope_type": "yarn", "beta_fast": 4.0}},
        SCALING
        | {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 32, "rope.scaling.yarn_beta_fast": 4.0},
    ),
    "qwen2moe": ("qwen2moe", {"family": "qwen2_moe"}, {"expert_count": 6, "expert_used_count": 3}),
    "qwen3": ("qwen3", {"family": "qwen3"}, HEADS),
    "qwen3moe": ("qwen3moe", {"family": "qwen3_moe"}, {"expert_count": 8, "expert_used_count": 3}),
    "gemma3": ("gemma3", GEMMA | {"sliding_window_pattern": 6}, GEMMA_KEYS),
    "gemma3-scaled": (
        "gemma3",
        GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "final_logit_softcapping": 3.0},
        SCALING
        | GEMMA_KEYS
        | {"rope.scaling.type": "linear", "final_logit_softcapping": 3.0}
        | {"attention.sliding_window_pattern": [True, False, True, False]},
    ),
    "smollm3": ("smollm3", {"family": "smollm3", "no_rope_layer_interval": 4}, {"rope.freq_base": 2e6}),
}


def deploy(path, **settings):
    return Deployment(Settings(**{"model": str(path), "device": "cpu", "dtype": "float32"} | settings))


def logits_of(path):
    deployment = deploy(path, unsplit=True, kernels="reference")
    runner = ModelRunner(deployment, [whole_model(deployment)])
    runner.allocate()
    out = torch.empty(len(TOKENS), VOCAB_SIZE)
    table = array("i", range(2 * len(deployment.cache_groups)))
    runner.stages[0].run([Chunk(0, len(TOKENS), len(TOKENS), table)], TOKENS, out)
    return out


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("original"), tokenizer=False, **SIZES)


@pytest.fixture(scope="module")
def tensors(original):
    return converted(original, "llama")


@pytest.fixture
def write(tmp_path, tensors):
    """Writes the tiny Llama, by default with no ending, as Ollama does."""

    def written(name="sha256-0a", values=(), changed=(), **options):
        return write_gguf(
            tmp_path / name, "llama", metadata("llama") | dict(values), tensors | dict(changed), **options
        )

    return written


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_transformers(tmp_path, variant):
    architecture, config, keys = VARIANTS[variant]
    folder = save_tiny(tmp_path, tokenizer=False, **SIZES | config)
    reference = AutoModelForCausalLM.from_pretrained(folder)
    tensors = converted(folder, architecture, config.get("head_dim", 16))
    if variant == "llama3":
        plain = 500.0 ** -(torch.arange(0, 16, 2) / 16)
        tensors["rope_freqs.weight"] = (plain / reference.model.rotary_emb.inv_freq).numpy()
    path = write_gguf(tmp_path / "m.gguf", architecture, metadata(architecture, keys), tensors)
    with torch.no_grad():
        torch.testing.assert_close(logits_of(path), reference(torch.tensor([TOKENS])).logits[0], atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0, Type.Q5_1], ids=lambda kind: kind.name)
def test_any_rows_are_the_originals_as_that_type_rounds_them(write, original, kind):
    name = "model.layers.1.self_attn.k_proj.weight"
    exact = Weights(Checkpoint(str(original)))(name, 32, 64).read().numpy()
    rounded = torch.from_numpy(gguf.dequantize(gguf.quantize(exact, kind), kind))
    weight = Weights(Checkpoint(str(write(kind=kind))))(name, 32, 64)
    for first, end in (0, None), (5, 19), (31, 99):
        rows = weight.read(first, end)
        assert rows.dtype == weight.dtype
        assert rows.float().equal(rounded[first:end])


@pytest.mark.parametrize(("layers", "scalar"), [(48, 20), (62, 16)])
def test_only_the_largest_gemma_scales_attention_by_its_hidden_size(tmp_path, tensors, layers, scalar):
    values = metadata("gemma3", HEADS | {"block_count": layers})
    path = write_gguf(tmp_path / "m.gguf", "gemma3", values, {"token_embd.weight": tensors["token_embd.weight"]})
    assert deploy(path).config.query_pre_attn_scalar == scalar


def test_the_header_is_what_the_gguf_package_reads(write):
    path = write(kind=Type.Q4_0)
    theirs = gguf.GGUFReader(path)
    ours = read_header(path)
    for key, value in ours.values.items():
        assert (value.items() if isinstance(value, Array) else value) == pytest.approx(theirs.fields[key].contents())
    places = {name: (one.type, one.shape[::-1], one.offset, one.size) for name, one in ours.tensors.items()}
    assert places == {
        one.name: (one.tensor_type, tuple(one.shape), one.data_offset, one.n_bytes) for one in theirs.tensors
    }


def test_a_split_file_is_loaded_from_its_first_part(write, tmp_path):
    write("m.gguf", split_max_tensors=15)
    first, second, third = sorted(tmp_path.glob("m-*"))
    assert logits_of(first).equal(logits_of(write()))
    with pytest.raises(MidspanError, match=f"part 2 of 3; give the first, {first.name}"):
        deploy(second)
    third.unlink()
    os.utime(first, (0, 0))
    with pytest.raises(MidspanError, match=f"cannot read .*{third.name}"):
        deploy(first)


def test_two_sites_need_the_same_tensors_under_any_name(write, tensors):
    def identity(path, role):
        deployment = deploy(path)
        return deployment.identity(name_stages(deployment, role).files)

    edge = identity(write(kind=Type.Q8_0), "edge")
    renamed = write("other.gguf", {"tokenizer.chat_template": "another"}, kind=Type.Q8_0)
    assert not mismatch(identity(renamed, "cloud"), edge, "edge")
    assert mismatch(identity(write("q4.gguf", kind=Type.Q4_0), "cloud"), edge, "edge")
    tuned = write("tuned.gguf", changed={"blk.2.ffn_up.weight": 2 * tensors["blk.2.ffn_up.weight"]}, kind=Type.Q8_0)
    assert "model.gguf" in mismatch(identity(tuned, "cloud"), edge, "edge")


def test_a_gguf_does_not_pair_with_its_original(write, original):
    assert "(GGUF in F32)" in mismatch(deploy(write()).identity(), deploy(original).identity(), "edge")


@pytest.mark.parametrize(
    ("kind", "settings", "held_as"),
    [
        (Type.Q4_0, {"dtype": "auto"}, "int8"),
        (Type.Q4_0, {"dtype": "auto", "quantize": "int4"}, "int4"),
        (Type.Q4_0, {"dtype": "float32"}, "none"),
        (Type.BF16, {"dtype": "auto"}, "none"),
    ],
)
def test_a_quantised_file_is_held_as_other_quantised_checkpoints_are(write, kind, settings, held_as):
    assert deploy(write(kind=kind), **settings).settings.quantize == held_as


@pytest.mark.parametrize(("kind", "bits"), [(Type.Q4_0, 4.75), (Type.Q4_1, 8.5), (Type.Q8_0, 8.5)])
def test_q4_0_alone_stays_in_four_bits(write, kind, bits):
    deployment = deploy(write(kind=kind), dtype="auto")
    graphs = Model(deployment.config, Weights(deployment.checkpoint)).layers(deployment.middle)
    backend = NativeBackend(library.Engine(library.load(), 1), torch.float32, library.Format.INT8)
    backend.compile(graphs)
    assert backend.weight_bytes == count_parameters(graphs) * bits / 8


def test_a_draft_model_can_be_a_gguf(write):
    draft = write("draft.gguf", kind=Type.Q4_0)
    deployment = deploy(write(), draft_model=str(draft))
    matrices = [
        one
        for graph in name_stages(deployment, "edge").graphs["draft"]
        for node in graph.nodes
        for one in node.op.matrices()
    ]
    assert {matrix.weight.origin for matrix in matrices} == {str(draft)}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"general.type": "adapter"}, "general.type to 'adapter'"),
        ({"llama.block_count": None}, "lacks llama.block_count"),
        ({"llama.block_count": 3}, "the tensor 'blk.3"),
        ({"llama.block_count": 5}, "no tensor model.layers.4"),
        ({"llama.feed_forward_length": 32}, r"is \[96, 64\]"),
        ({"llama.attention.head_count_kv": [2, 2, 1, 1]}, "llama.attention.head_count_kv to a list of 4"),
        ({"llama.attention.scale": 0.5}, "llama.attention.scale to 0.5"),
        ({"llama.attention.causal": False}, "llama.attention.causal"),
        ({"llama.rope.dimension_count": 8}, "llama.rope.dimension_count"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope'"),
        ({"tokenizer.ggml.pre": "falcon"}, "tokenizer.ggml.pre is 'falcon'"),
        ({"tokenizer.ggml.pre": None}, "lacks tokenizer.ggml.pre"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer.ggml.model is 't5'"),
        ({"general.sampling.mirostat": 2}, "general.sampling.mirostat"),
    ],
)
def test_metadata_that_is_not_implemented_is_refused_by_name(write, values, cause):
    with pytest.raises(MidspanError, match=cause):
        name_stages(deploy(write(values=values)), "edge")


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"blk.0.attn_sinks.weight": np.ones(4, np.float32)}, "the tensor 'blk.0.attn_sinks.weight'"),
        ({"blk.0.attn_q_norm.weight": np.ones(16, np.float32)}, "the tensor 'blk.0.attn_q_norm.weight'"),
        ({"rope_freqs.weight": np.arange(1, 9, dtype=np.float32)}, "rope_freqs.weight is not Llama 3's"),
        ({"output.weight": np.ones((VOCAB_SIZE, 64), np.int8)}, "output.weight is stored as I8"),
    ],
)
def test_so_is_a_tensor(write, changed, cause):
    with pytest.raises(MidspanError, match=cause):
        deploy(write(changed=changed))


def test_so_is_an_architecture_a_byte_order_and_an_adapter(write, tmp_path):
    with pytest.raises(MidspanError, match="its architecture is 'mamba', not one of gemma3, llama"):
        deploy(write_gguf(tmp_path / "mamba.gguf", "mamba", {}, {}))
    with pytest.raises(MidspanError, match="big-endian"):
        deploy(write("big.gguf", endianess=gguf.GGUFEndian.BIG))
    with pytest.raises(MidspanError, match="PEFT's format"):
        name_stages(deploy(write(), edge_adapter=str(write("lora.gguf"))), "edge")


def test_a_file_that_is_cut_short_anywhere_says_so(write):
    path = write()
    for size in path.stat().st_size - 100, 20000, *range(7000, 4, -397), 4:
        os.truncate(path, size)
        with pytest.raises(MidspanError, match="is damaged or cut short"):
            deploy(path)


def test_a_damaged_header_is_read_or_refused_and_never_crashes(write, tmp_path):
    whole = write(kind=Type.Q4_0).read_bytes()
    header_bytes = whole.rindex(b".weight")
    chance = random.Random(0)
    refused = 0
    for number in range(150):
        damaged = bytearray(whole)
        damaged[chance.randrange(4, header_bytes)] = chance.choice([0, 1, 127, 255])
        path = tmp_path / str(number)
        path.write_bytes(damaged)
        try:
            Checkpoint(str(path)).json("tokenizer.json")
        except MidspanError:
            refused += 1
        path.unlink()
    assert refused > 75


def test_a_scale_that_is_not_a_number_stops_the_load(write):
    blocks = np.full((VOCAB_SIZE, 2 * 34), 255, np.uint8)
    weights = Weights(Checkpoint(str(write(changed={"output.weight": blocks}, kind=Type.Q8_0))))
    with pytest.raises(ValueError, match=r"lm_head\.weight is not finite"):
        weights("lm_head.weight", VOCAB_SIZE, 64).read()


def test_a_scheduler_opens_one_without_torch(write):
    code = f"""
import sys
from midspan.services.scheduler.text.tokens.vocabulary import Vocabulary
from midspan.shared.loader.checkpoint import Checkpoint
from midspan.shared.models.families import read_config
checkpoint = Checkpoint({str(write())!r})
read_config(checkpoint)
print(len(Vocabulary(checkpoint).encode_prompt("hello")), "torch" in sys.modules, "transformers" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "2 False False\n"
