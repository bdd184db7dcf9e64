"""Rotary frequencies, with the scalings that stretch a model's context."""

import math

import torch

from midspan.kernels.ops import Rotary
from midspan.shared.models.config import ModelConfig, Rope


def rotary_for(config: ModelConfig) -> Rotary:
    rope, size = config.rope_parameters, config.head_size
    # In float32, as models are trained: a last bit of a frequency is a visible angle far into a context.
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    trained = rope.original_max_position_embeddings or config.max_position_embeddings
    factor, scale = rope.factor or 1.0, 1.0

    # Each scaling divides some share of each frequency by the factor. Dynamic scaling starts only past
    # max_position_embeddings, where requests end.
    slowed = torch.zeros_like(frequencies)
    if rope.rope_type == "linear":
        slowed += 1
    elif rope.rope_type == "llama3":
        assert rope.low_freq_factor and rope.high_freq_factor
        turns = trained * frequencies / math.tau
        slowed = ((rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    elif rope.rope_type == "yarn":
        betas = rope.beta_fast, rope.beta_slow
        first, last = (size / 2 * math.log(trained / (beta * math.tau), rope.rope_theta) for beta in betas)
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        slowed = ((torch.arange(size // 2) - first) / (last - first or 0.001)).clamp(0, 1)
        scale = rope.attention_factor or _yarn_scale(rope)
    return Rotary(tuple((frequencies * (1 - slowed) + frequencies / factor * slowed).tolist()), scale)


def yarn_growth(rope: Rope, mscale: float = 1.0) -> float:
    return 1.0 if rope.rope_type == "default" else 1 + 0.1 * mscale * math.log(max(rope.factor or 1.0, 1.0))


def _yarn_scale(rope: Rope) -> float:
    if rope.mscale and rope.mscale_all_dim:
        return yarn_growth(rope, rope.mscale) / yarn_growth(rope, rope.mscale_all_dim)
    return yarn_growth(rope)
