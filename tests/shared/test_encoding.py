import struct
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from midspan.shared.config.settings import Settings
from midspan.shared.link.calibration import calibration_prompts
from midspan.shared.link.encoding import Codec, PayloadSpec, packed_bytes
from midspan.shared.split.deployment import Deployment

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def states(rows, width, seed=0):
    """Like a model's: each feature has its own mean and spread, and a few dwarf the rest."""
    features = torch.Generator().manual_seed(width)
    mean, spread = torch.randn(width, generator=features), 0.5 + torch.rand(width, generator=features)
    mean[7::100], spread[3::50] = 300, 40
    return mean + spread * torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


@cache
def fitted(width):
    return Codec.fit(states(200, width, seed=-1))


def crossed(codec, hidden, bits, unencoded=()):
    """Only the payload arrives, at a peer that was sent the codec."""
    payload_spec, width = PayloadSpec(len(hidden), bits, unencoded), hidden.shape[1]
    codec.pack(sent := hidden.clone(), payload_spec)
    size, received = packed_bytes(payload_spec, width, hidden.itemsize), torch.full_like(hidden, torch.nan)
    assert size <= hidden.nbytes
    received.view(-1).view(torch.uint8)[:size] = sent.view(-1).view(torch.uint8)[:size]
    Codec.loads(codec.dumps(), width).unpack(received, payload_spec)
    return received


@st.composite
def frames(draw):
    widths = st.integers(1, 70) | st.sampled_from([481, 576, 1000])
    firsts = draw(st.lists(st.booleans(), max_size=6))
    hidden = states(len(firsts), draw(widths), draw(st.integers(0, 99))).to(draw(st.sampled_from(DTYPES)))
    return hidden, draw(st.sampled_from([4, 8])), tuple(row for row, first in enumerate(firsts) if first)


@given(frames())
def test_a_row_crosses_the_same_in_any_frame_and_an_unencoded_one_exactly(frame):
    hidden, bits, unencoded = frame
    codec = fitted(hidden.shape[1])
    for index, (row, received) in enumerate(zip(hidden, crossed(codec, *frame), strict=True)):
        assert torch.equal(received, row if index in unencoded else crossed(codec, row[None], bits)[0])
        assert (received - row).float().norm() <= (0.2 if bits == 4 else 0.02) * (row.float().norm() + 3)
    assert torch.equal(crossed(codec, hidden, 0, unencoded), hidden)


@pytest.mark.parametrize(("bits", "most"), [(8, 0.006), (4, 0.09)])
def test_outlier_features_cost_the_others_little(bits, most):
    hidden = states(100, 960)
    errors = (crossed(fitted(960), hidden, bits) - hidden).square().mean(0) / hidden.var(0)
    assert errors.mean().sqrt() < most and errors.max().sqrt() < 3 * most


@pytest.mark.parametrize("width", [576, 768, 960, 2048, 4096, 5120, 8192, 16384])
@pytest.mark.parametrize(("bits", "share"), [(8, 0.55), (4, 0.3)])
def test_a_prompt_takes_a_share_of_bfloat16s_bytes(width, bits, share):
    assert packed_bytes(PayloadSpec(512, bits, (0,)), width, 2) <= share * 512 * width * 2


@given(frames(), st.sampled_from(["nan", "all ones", "inf", "-inf", "max", "min"]), st.integers(0, 999))
def test_an_extreme_value_stays_what_it_is_and_in_its_row(frame, extreme, feature):
    hidden, bits, _ = frame
    width, limits = hidden.shape[1], torch.finfo(hidden.dtype)
    codec, odd, feature = fitted(width), states(1, width).to(hidden.dtype), feature % width
    if extreme == "all ones":  # A NaN, as GPUs write it.
        odd.view(torch.int32 if hidden.itemsize == 4 else torch.int16)[0, feature] = -1
    else:
        odd[0, feature] = getattr(limits, extreme, None) or float(extreme)
    received = crossed(codec, torch.cat([odd, hidden]), bits)
    assert torch.equal(received[1:], crossed(codec, hidden, bits))
    assert received[0].isfinite().all() == odd.isfinite().all()
    if odd.isfinite().all():
        assert float(received[0, feature]) == pytest.approx(float(odd[0, feature]), rel=0.05)


@pytest.mark.filterwarnings("error")
@given(frames(), st.integers(0, 999))
def test_garbage_unpacks_quietly(frame, seed):
    hidden, bits, unencoded = frame
    hidden.view(torch.uint8).random_(generator=torch.Generator().manual_seed(seed))
    kept = hidden[: len(unencoded)].view(torch.uint8).clone()
    payload_spec, width = PayloadSpec(len(hidden), bits, unencoded), hidden.shape[1]
    fitted(width).unpack(hidden, payload_spec)
    if packed_bytes(payload_spec, width, hidden.itemsize) < hidden.nbytes:
        assert torch.equal(hidden[list(unencoded)].view(torch.uint8), kept)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "sample",
    [torch.ones(0, 64), torch.ones(1, 64), torch.zeros(9, 64), torch.full((3, 64), torch.nan), torch.eye(64)[:9]],
)
def test_a_poor_sample_still_gives_a_codec(sample):
    hidden = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    assert (crossed(Codec.fit(sample), hidden, 8) - hidden).abs().median() < 0.02


def test_broken_and_massive_rows_are_left_out_of_the_statistics():
    sample = states(50, 64)
    spoilt = torch.cat([sample, torch.tensor([[torch.inf], [torch.nan], [1e4], [3e38]]).expand(4, 64)])
    assert Codec.fit(spoilt).dumps() == Codec.fit(sample).dumps()


@pytest.mark.parametrize(
    "numbers", [(0,), (0, 1, 1), (torch.nan, 1), (0, torch.nan), (0, torch.inf), (0, 0), (0, -1), (1e30, 1)]
)
def test_an_unusable_codec_is_refused(numbers):
    with pytest.raises(ValueError, match="a codec"):
        Codec.loads(struct.pack(f"{len(numbers)}f", *numbers), 1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@given(frames())
def test_a_device_gives_the_same_bits(frame):
    hidden, *rest = frame
    codec = fitted(hidden.shape[1])
    assert torch.equal(crossed(codec, hidden.cuda(), *rest).cpu(), crossed(codec, *frame))


@pytest.mark.parametrize("step_tokens", [1, 20, 256])
def test_calibration_prompts_follow_the_secret_and_fit_a_step(tiny, step_tokens):
    deployment = Deployment(Settings(model=str(tiny), step_tokens=step_tokens))
    prompts = calibration_prompts(deployment, b"one")
    assert prompts == calibration_prompts(deployment, b"one") != calibration_prompts(deployment, b"two")
    assert [len(prompt) for prompt in prompts] == [min(64, step_tokens)] * 8
    assert all(0 <= token < deployment.config.vocab_size for prompt in prompts for token in prompt)
