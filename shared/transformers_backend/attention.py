"""The attention function that we give transformers. It refuses whatever `Attend` would not compute."""

from typing import Any

import torch
from torch import nn

NAME = "midspan"
HANDLER = "midspan_attention"
"""The attribute of a layer's modules that takes their queries, keys and values."""
IDLE_OPTIONS = "dropout", "position_ids", "cache_position", "position_embeddings", "sliding_window", "return_dict"
"""The window comes from the config. The comparison with the model's own forward pass shows whether it is right."""
KNOWN_OPTIONS = {"softcap": "a soft cap", "s_aux": "sinks", "position_bias": "a bias", "alibi": "ALiBi"}


def attention(
    module: nn.Module,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [rows, heads, 1, dimensions], and gives [rows, 1, heads, dimensions]."""
    # transformers builds no mask for an attention function of ours, so this one is the model's own.
    if attention_mask is not None:
        raise ValueError("its attention has a bias or a mask of its own")
    if options.pop("is_causal", None) is False:
        raise ValueError("its attention is not causal")
    for name, value in options.items():
        if name not in IDLE_OPTIONS and value is not None and value is not False:
            raise ValueError(f"its attention has {KNOWN_OPTIONS.get(name, 'an unknown option')} ({name})")
    usual = queries.shape[-1] ** -0.5
    if scaling is not None and scaling != usual:
        queries = queries * (scaling / usual)
    return getattr(module, HANDLER)(queries, keys, values), None
