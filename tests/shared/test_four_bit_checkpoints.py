"""A checkpoint that comes with four bits is held with its own values, in under five."""

from array import array

import pytest
import torch
from checkpoints import edit_json, save_tiny
from packers import awq, compressed, gptq, is_projection, save_quantised
from random_graphs import held_values
from safetensors.torch import load_file, save_file
from thread_ranks import run_on_ranks
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from midspan import MidspanError
from midspan.kernels.batch import Chunk
from midspan.kernels.graph import matrices_of
from midspan.kernels.native import library
from midspan.kernels.native.backend import NativeBackend
from midspan.shared.config.settings import Settings
from midspan.shared.loader.weights import Weights
from midspan.shared.models.decoder import Model
from midspan.shared.runner.model_runner import ModelRunner
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.footprint import weight_bytes
from midspan.shared.split.parallel_layout import ParallelLayout
from midspan.shared.split.sharding import rank_graphs

TOKENS = list(range(3, 43))
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "tokenizer": False}


def deploy(folder, **settings):
    deployment = Deployment(Settings(model=str(folder), device="cpu", cache_dir=folder / "cache", **settings))
    return deployment, Model(deployment.config, Weights(deployment.checkpoint))


def assert_held_exactly(folder, four_bit_count):
    deployment, model = deploy(folder)
    graphs = model.layers(deployment.middle)
    engine = library.Engine(library.load(), 1)
    four_bit = [linear for linear in matrices_of(graphs[:1]) if linear.grid]
    assert len(four_bit) == four_bit_count
    for linear in four_bit:
        assert torch.equal(held_values(engine, library.Format.INT8, linear), linear.weight.read())
    return ModelRunner(deployment, [graphs]).weight_bytes[0], weight_bytes(deployment, "cloud")


@pytest.fixture
def gpt_oss(tmp_path):
    """As it is published, and transformers' logits for the values that transformers decodes from that."""
    plain = save_tiny(tmp_path / "plain", family="gpt_oss", **SIZES)
    packed = save_tiny(tmp_path / "packed", family="gpt_oss", **SIZES)
    decoded, stored = load_file(plain / "model.safetensors"), load_file(packed / "model.safetensors")
    for name in [name for name in stored if name.endswith("_proj")]:
        count, inputs, outputs = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    save_file(decoded, plain / "model.safetensors", {"format": "pt"})
    save_file(stored, packed / "model.safetensors")
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["a"]})
    with torch.no_grad():
        return packed, AutoModelForCausalLM.from_pretrained(plain)(torch.tensor([TOKENS])).logits[0]


@pytest.mark.parametrize("layout", [{}, {"tp": 2}, {"tp": 2, "cp": 2}, {"tp": 2, "ep": 2}], ids=str)
def test_gpt_oss_gives_transformers_logits_on_any_ranks(gpt_oss, layout):
    folder, expected = gpt_oss
    deployment, model = deploy(folder, dtype="float32")
    graphs = [model.embed(), *map(model.layer, range(4)), model.logits()]
    groups = deployment.cache_groups
    table = array("i", [0, 2, 1, 3])
    steps = [([Chunk(0, 39, 39, table)], TOKENS[:39]), ([Chunk(39, 1, 1, table)], TOKENS[39:])]

    def backend():
        return NativeBackend(library.Engine(library.load(), 1), torch.float32)

    logits = run_on_ranks(backend, ParallelLayout(**layout), graphs, steps, len(table), groups)
    torch.testing.assert_close(torch.cat(logits), expected, atol=1e-3, rtol=1e-4)


def test_the_experts_of_gpt_oss_stay_mxfp4(gpt_oss):
    held, forecast = assert_held_exactly(gpt_oss[0], 12)
    experts, attention, routers = 2 * 12 * 64 * 128, 2 * 192 * 64, 2 * 32 * 64
    assert held == experts * 4.5 / 8 + attention * 8.5 / 8 + routers * 4
    assert forecast == pytest.approx(held, rel=0.12)


def test_a_scale_that_is_not_finite_is_refused(gpt_oss):
    file = gpt_oss[0] / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.1.mlp.experts.down_proj_scales"][3, 5, 1] = 255
    save_file(tensors, file)
    deployment, model = deploy(gpt_oss[0])
    with pytest.raises(MidspanError, match=r"layers\.1\.mlp\.experts\.down_proj_scales is not finite"):
        ModelRunner(deployment, [[model.layer(1)]])


def w4a16(dtype):
    pack, options = compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False)
    return lambda matrix: pack(matrix.to(dtype)), options


@pytest.mark.parametrize(
    ("packer", "count"),
    [
        (lambda: awq(64), 7),
        (lambda: gptq(sym=False), 7),
        (lambda: gptq(2, -1), 7),
        (lambda: w4a16(torch.bfloat16), 7),
        (lambda: w4a16(torch.float32), 0),
        (lambda: awq(16), 0),
        (lambda: gptq(desc_act=True), 0),
        (lambda: gptq(8), 0),
    ],
    ids=["awq", "gptq", "gptq 2 bits by channel", "w4a16", "32-bit scales", "small groups", "reordered", "8 bits"],
)
def test_integers_of_four_bits_stay_so_where_whole_groups_share_a_scale(tmp_path, packer, count):
    source = save_tiny(tmp_path / "source", dtype=torch.bfloat16, num_key_value_heads=4, **SIZES)
    folder, _ = save_quantised(source, tmp_path, packer())
    held, forecast = assert_held_exactly(folder, count)
    assert held == 2 * 64 * (4 * 64 + 3 * 128) * (4.75 if count else 8.5) / 8
    assert forecast == held or (forecast < held and not count), "a config does not give the scales' type"


def test_experts_of_which_one_is_left_unquantised_all_take_int8_and_run_natively(tmp_path):
    source = save_tiny(tmp_path / "source", family="mixtral", **SIZES)
    folder, _ = save_quantised(source, tmp_path, awq(32), lambda name: is_projection(name) and ".2.w2" not in name)
    assert_held_exactly(folder, 4)
    deployment, model = deploy(folder)
    assert "torch" not in ModelRunner(deployment, [[model.layer(1)]]).backend.name


def test_a_rank_whose_cut_falls_within_a_group_holds_that_matrix_in_int8(tmp_path):
    source = save_tiny(tmp_path / "source", head_dim=24, **SIZES)
    _, model = deploy(save_quantised(source, tmp_path, awq(32))[0])
    lacking = [
        [
            one.weight.name
            for one in matrices_of(rank_graphs([model.layer(1)], ParallelLayout(tp=2), rank))
            if not one.grid
        ]
        for rank in (0, 1)
    ]
    assert lacking == [[], ["model.layers.1.self_attn.o_proj.weight[:,48:96]"]]
