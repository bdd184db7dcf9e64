"""Gemma 3's text model: a norm on both sides of each sublayer, and a sliding window on most layers."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from midspan.kernels.graph import Buffer
from midspan.kernels.primitives import SoftCap
from midspan.shared.models.builder import Builder
from midspan.shared.models.config import LayerTypes, Positive, Size, Values, layer_types_of, window_of
from midspan.shared.models.decoder import Decoder
from midspan.shared.models.rope import RopeConfig, modernise_rope


class Gemma3(Decoder, frozen=True, kw_only=True):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    fixed: ClassVar[Mapping[str, Any]] = {"attn_logit_softcapping": None, "use_bidirectional_attention": False}
    norm_offset = 1.0

    vocab_size: Size = 262208
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256
    final_logit_softcapping: Positive | None = None
    sliding_window: Size = 4096
    layer_types: LayerTypes
    local_rope_parameters: RopeConfig
    """For the windowed layers. `rope_parameters` is for the others."""

    @classmethod
    def modernise(cls, values: Values) -> Values:
        by_type = values.get("rope_parameters") or {}
        if not isinstance(by_type, dict) or not by_type.keys() <= {"full_attention", "sliding_attention"}:
            raise ValueError("its rope_parameters must be given for full_attention and sliding_attention")
        full = {"rope_theta": 1e6} | values | {"rope_parameters": by_type.get("full_attention")}
        local = {
            "rope_theta": values.get("rope_local_base_freq", 1e4),
            "rope_parameters": by_type.get("sliding_attention"),
        }
        pattern = int(values.get("sliding_window_pattern", 6))
        return values | {
            "rope_parameters": modernise_rope(full),
            "local_rope_parameters": modernise_rope(local),
            "layer_types": layer_types_of(values, lambda layer: (layer + 1) % pattern),
            "hidden_act": values.get("hidden_activation") or "gelu_pytorch_tanh",
        }

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from self.local_rope_parameters.problems()

    def with_full_context(self) -> Self:
        """Its configs state the context that their linear scaling gives."""
        return self

    def window(self, layer: int) -> int:
        return window_of(self.layer_types, self.sliding_window, layer)

    def embed(self, b: Builder, tokens: Buffer) -> Buffer:
        return b.scale(super().embed(b, tokens), self.hidden_size**0.5)

    def layer(self, b: Builder, x: Buffer, index: int) -> Buffer:
        h = self.attention(b.at("self_attn"), b.norm(x, "input_layernorm"), index)
        x = b.add(x, b.norm(h, "post_attention_layernorm"))
        h = self.feed_forward(b, b.norm(x, "pre_feedforward_layernorm"), index)
        return b.add(x, b.norm(h, "post_feedforward_layernorm"))

    def attention(self, b: Builder, x: Buffer, index: int) -> Buffer:
        window = self.window(index)
        rope = b.rope(self.local_rope_parameters if window else self.rope_parameters)
        scale = self.query_pre_attn_scalar**-0.5
        bias = self.attention_bias
        return b.attention(x, rope, window, scale, qkv_bias=bias, output_bias=bias, qk_norm=True)

    def logits(self, b: Builder, x: Buffer) -> Buffer:
        logits = super().logits(b, x)
        if self.final_logit_softcapping is None:
            return logits
        return b.apply(SoftCap(self.final_logit_softcapping), logits)
