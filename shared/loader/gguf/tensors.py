"""A GGUF's tensors under transformers' names, each with what llama.cpp's converter did to it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

from midspan.shared.loader.gguf.header import Tensor

FLOATS = GGMLQuantizationType.F32, GGMLQuantizationType.F16, GGMLQuantizationType.BF16
TOKEN_TABLE = "token_embd.weight"
OUTPUT_TABLE = "output.weight"

_OUTER = {TOKEN_TABLE: "model.embed_tokens.weight", "output_norm.weight": "model.norm.weight"}
_OUTER |= {OUTPUT_TABLE: "lm_head.weight"}
_IN_LAYER = re.compile(r"blk\.(0|[1-9][0-9]{0,8})\.(.+)")


@dataclass(frozen=True)
class Naming:
    layer: Mapping[str, str]
    """From llama.cpp's names within a layer to transformers'. `{}` stands for an expert's number."""
    pairs_rotary_rows: bool = False
    """The two rows of Q and K that RoPE rotates together were made neighbours."""
    norm_offset: float = 0.0
    """What was added to the norms' weights."""


class Source(NamedTuple):
    tensor: Tensor
    paired_head_dim: int = 0
    """Where its heads' rows are in rotary pairs."""
    added: float = 0.0


def rename(tensors: Mapping[str, Tensor], naming: Naming, layers: int, head_dim: int) -> dict[str, Source]:
    """Refuses a tensor that the family would leave unused."""
    sources = {}
    for name, tensor in tensors.items():
        in_layer = _IN_LAYER.fullmatch(name)
        if name in _OUTER:
            renamed = _OUTER[name]
        elif in_layer and int(in_layer[1]) < layers and in_layer[2] in naming.layer:
            renamed = f"model.layers.{in_layer[1]}.{naming.layer[in_layer[2]]}"
        else:
            raise ValueError(f"it has the tensor {name!r:.80}, which is not implemented")
        if not _can_decode(tensor.type):
            raise ValueError(f"{name} is stored as {tensor.type.name}, which the gguf package cannot dequantise")
        is_paired = naming.pairs_rotary_rows and (".attn_q." in name or ".attn_k." in name)
        added = naming.norm_offset if name.endswith("norm.weight") else 0.0
        for piece_name, piece in _pieces(renamed, tensor):
            sources[piece_name] = Source(piece, head_dim if is_paired else 0, added)
    return sources


def _pieces(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    if "{}" in name:  # A layer's experts are stacked: [experts, outputs, inputs].
        first = tensor._replace(shape=tensor.shape[1:])
        for expert in range(tensor.shape[0]):
            yield name.format(expert), first._replace(offset=first.offset + expert * first.size)
    elif name.endswith("shared_expert_gate.weight"):  # Its one row may be stored as a vector.
        yield name, tensor._replace(shape=(1, *tensor.shape)[-2:])
    else:
        yield name, tensor


@cache
def _can_decode(kind: GGMLQuantizationType) -> bool:
    try:
        dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
