"""A narrow random model of the same family, with all the real one's layers and options."""

import re
from typing import Any

import torch
from msgspec.structs import replace
from transformers import AutoConfig, PreTrainedConfig

from midspan.shared.transformers_backend import skeleton
from midspan.shared.transformers_backend.config import SPELLINGS, TransformersDecoder

VOCAB_SIZE = 64
HEADS = 2
INNER_SIZE = 8
WINDOW = 5
MAX_PARAMETERS = 250_000_000
_INNER = re.compile(r"intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_ff")
_WIDTH = re.compile(r"hidden|emb|d_model")


def shrink(ours: TransformersDecoder, theirs: PreTrainedConfig) -> tuple[TransformersDecoder, PreTrainedConfig]:
    """Heads keep their size, so that every option of RoPE still fits."""
    tiny = replace(
        ours,
        vocab_size=VOCAB_SIZE,
        hidden_size=HEADS * ours.head_size,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS if ours.kv_heads == ours.num_attention_heads else 1,
        sliding_window=min(ours.sliding_window, WINDOW),
    )
    options = {name: _shrunk(name, value, ours, tiny) for name, value in theirs.to_dict().items()}
    return tiny, AutoConfig.for_model(**options)


def _shrunk(name: str, value: Any, ours: TransformersDecoder, tiny: TransformersDecoder) -> Any:
    if type(value) is not int:
        return value
    for size in ("hidden_size", "num_attention_heads", "num_key_value_heads"):
        if name in (size, *SPELLINGS[size]):
            return getattr(tiny, size)
    if "vocab_size" in name:
        return VOCAB_SIZE
    if name.endswith("token_id"):
        return 0
    if "window" in name and "layers" not in name and "pattern" not in name:
        return min(value, WINDOW)
    if _INNER.search(name):
        return min(value, INNER_SIZE)
    if _WIDTH.search(name) and value == ours.hidden_size and "position" not in name and "layers" not in name:
        return tiny.hidden_size
    return value


def random_model(config: PreTrainedConfig) -> Any:
    """No weight keeps its initial value, since a bias of zero or a scale of one would hide a mistake."""
    model = skeleton.build(config, "eager")
    if sum(parameter.numel() for parameter in model.parameters()) > MAX_PARAMETERS:
        raise ValueError("we cannot make it small enough to check")
    generator = torch.Generator().manual_seed(0)
    made: dict[int, torch.Tensor] = {}
    for name, blank in model.state_dict(keep_vars=True).items():
        if not blank.is_floating_point():
            raise ValueError(f"its {name} is a table of integers, such as routes by token id")
        if id(blank) not in made:  # Tied weights stay tied.
            noise = torch.randn(blank.shape, generator=generator)
            is_scale = blank.dim() == 1 and not name.endswith("bias")
            made[id(blank)] = 1 + 0.3 * noise if is_scale else noise * config.hidden_size**-0.5
        skeleton.put(model, name, made[id(blank)])
    return model
