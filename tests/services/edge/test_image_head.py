from array import array
from types import SimpleNamespace

import pytest
import torch
from checkpoints import save_tiny
from safetensors.torch import load_file

from midspan.kernels.backend import Taps
from midspan.kernels.batch import Chunk
from midspan.services.edge.image_head import ImageHead, image_obstacle
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.messages import ImageRows
from midspan.shared.runner.model_runner import ModelRunner
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.stages import name_stages


@pytest.mark.parametrize("edge_layers", ["0,1", "2,1"])
def test_rows_that_are_some_tokens_embeddings_give_those_tokens_bits(tmp_path, edge_layers):
    tiny = save_tiny(tmp_path, dtype=torch.bfloat16, tokenizer=False, vocab_size=64)
    settings = Settings(model=str(tiny), dtype="bfloat16", edge_layers=edge_layers, kv_cache_tokens=64, device="cpu")
    deployment = Deployment(settings)
    runner = ModelRunner(deployment, [name_stages(deployment, "edge").graphs["head"]])
    runner.allocate()
    table = load_file(tiny / "model.safetensors")["model.embed_tokens.weight"]
    image = ImageRows(1, 6, table[20:25].view(torch.uint8).numpy().tobytes())
    sequences = [SimpleNamespace(admission=SimpleNamespace(images=images)) for images in ([], [image])]
    batch = [Chunk(0, 2, 0, array("i", [0])), Chunk(0, 4, 0, array("i", [1]))]
    expected, found = torch.zeros(2, 6, 48, dtype=torch.bfloat16)
    plain_taps, taps = Taps(), Taps()

    runner.stages[0].run(batch, [5, 6, 7, 20, 21, 22], expected, taps=plain_taps)
    step = SimpleNamespace(sequences=sequences, batch=batch, tokens=[5, 6, 7, 9, 9, 9])
    assert ImageHead(runner).run(step, found, taps) == 6
    assert torch.equal(found, expected) and len(taps.laps) == len(plain_taps.laps)


def test_an_edge_names_the_setting_that_keeps_images_out():
    assert image_obstacle(Settings()) is None
    assert "--edge-tp" in image_obstacle(Settings(edge_tp=2))
    assert "--edge-model" in image_obstacle(Settings(edge_model="mine"))
