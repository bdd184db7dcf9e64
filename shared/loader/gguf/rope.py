"""A GGUF's RoPE scaling, as the `rope_parameters` of a config.json."""

import math
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from midspan.shared.loader.gguf.header import Tensor
from midspan.shared.loader.gguf.metadata import Metadata

DIVISORS = "rope_freqs.weight"
LLAMA3_LOW = 1.0
LLAMA3_HIGH = 4.0
LLAMA3_CONTEXTS = 8192, *(2**power for power in range(4, 21))
"""The trained lengths that are tried, with Meta's first."""


def rope_parameters(keys: Metadata, divisors: Tensor | None, head_dim: int) -> dict[str, Any]:
    keys.allow("rope.dimension_count", head_dim)
    keys.allow("rope.scaling.attn_factor", 1)
    keys.allow("rope.scaling.finetuned", False, True)
    theta = keys.get("rope.freq_base", float) or 10000.0
    scaling = _stated_scaling(keys)
    if divisors and scaling:
        raise ValueError(f"it has both {DIVISORS} and {scaling['rope_type']} RoPE scaling")
    if divisors:
        scaling = _llama3_scaling(divisors, theta, head_dim)
    return {"rope_type": "default", "rope_theta": theta} | scaling


def _stated_scaling(keys: Metadata) -> dict[str, Any]:
    keys.allow("rope.scaling.type", "none", "linear", "yarn")
    kind = keys.get("rope.scaling.type", str) or "linear"
    older_factor = keys.get("rope.scale_linear", float)
    factor = keys.get("rope.scaling.factor", float) or older_factor
    trained = keys.get("rope.scaling.original_context_length", int)
    if kind == "none" or not factor or (kind == "linear" and factor == 1):
        return {}
    scaling = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": trained}
    if kind == "yarn":
        scaling["beta_fast"] = keys.get("rope.scaling.yarn_beta_fast", float)
        scaling["beta_slow"] = keys.get("rope.scaling.yarn_beta_slow", float)
        scaling["truncate"] = keys.get("rope.scaling.yarn_truncate", bool)
    return scaling


def _llama3_scaling(tensor: Tensor, theta: float, head_dim: int) -> dict[str, Any]:
    """The file keeps only what each frequency is divided by. These are the parameters that give the same."""
    if tensor.type != GGMLQuantizationType.F32 or tensor.shape != (head_dim // 2,):
        raise ValueError(f"its {DIVISORS} is not {head_dim // 2} float32 numbers")
    divisors = np.frombuffer(tensor.read(0, tensor.size), "<f4")
    if (divisors == 1).all():
        return {}
    factor = float(str(divisors[-1]))
    frequencies = abs(theta) ** -(np.arange(0, head_dim, 2) / head_dim)
    for trained in LLAMA3_CONTEXTS if factor > 1 else ():
        turns = trained * frequencies / math.tau
        slowed = ((LLAMA3_HIGH - turns) / (LLAMA3_HIGH - LLAMA3_LOW)).clip(0, 1)
        if np.allclose(divisors * (1 - slowed + slowed / factor), 1, atol=1e-4):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": LLAMA3_LOW,
                "high_freq_factor": LLAMA3_HIGH,
                "original_max_position_embeddings": trained,
            }
    raise ValueError(f"its {DIVISORS} is not Llama 3's RoPE scaling")
