"""Llama, and the many models that are published under its name."""

from collections.abc import Mapping
from typing import Any, ClassVar

from midspan.kernels.graph import Buffer
from midspan.shared.models.builder import Builder
from midspan.shared.models.decoder import Decoder


class Llama(Decoder, frozen=True, kw_only=True):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    fixed: ClassVar[Mapping[str, Any]] = {"sliding_window": 0, "rope_interleaved": False}

    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, b: Builder, x: Buffer, index: int) -> Buffer:
        return b.attention(x, b.rope(), qkv_bias=self.attention_bias, output_bias=self.attention_bias)

    def feed_forward(self, b: Builder, x: Buffer, index: int) -> Buffer:
        return b.at("mlp").gated_mlp(x, self.intermediate_size, self.mlp_bias)
