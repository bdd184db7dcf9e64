import pytest
from checkpoints import SMOL

from midspan.bench import divergence
from midspan.bench.divergence import measure_divergence
from midspan.shared.config.settings import Settings
from midspan.shared.split.deployment import Deployment

pytestmark = pytest.mark.slow


def test_int4_keeps_a_real_model_close_to_float32(tmp_path):
    settings = Settings(model=SMOL, quantize="int4", cache_dir=tmp_path, device="cpu")
    assert 0.05 < measure_divergence(Deployment(settings), None)["midspan"] < 0.3


@pytest.fixture
def short_text(monkeypatch):
    topics = {"with": divergence.topics["with"]}
    for name, value in {"NUM_PASSAGES": 1, "PASSAGE_TOKENS": 128, "SCORED_TOKENS": 63, "topics": topics}.items():
        monkeypatch.setattr(divergence, name, value)


@pytest.mark.usefixtures("short_text")
def test_the_int4_wire_keeps_a_real_model_close_to_float32():
    settings = Settings(model=SMOL, wire="int4", dtype="float32", device="cpu")
    assert 0.001 < measure_divergence(Deployment(settings), None)["midspan"] < 0.02


@pytest.mark.usefixtures("short_text")
@pytest.mark.parametrize("split", ["1,1", "0,0"])
def test_each_narrower_wire_costs_more(tiny, split):
    def cost(**settings):
        settings = Settings(model=str(tiny), edge_layers=split, device="cpu", threads=1, **settings)
        return measure_divergence(Deployment(settings), None)["midspan"]

    assert 0 == cost(wire="auto") < cost(wire="int8") < cost(wire="int4") / 50
