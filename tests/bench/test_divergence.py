from checkpoints import SMOL

from midspan.bench.divergence import measure_divergence
from midspan.shared.deployment import Deployment
from midspan.shared.settings import Settings


def test_int4_keeps_a_real_model_close_to_float32(tmp_path):
    settings = Settings(model=SMOL, quantize="int4", cache_dir=tmp_path, device="cpu")
    assert 0.05 < measure_divergence(Deployment(settings), None)["midspan"] < 0.3
