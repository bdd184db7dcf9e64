"""MiniMax-M2: queries and keys normed across their heads, partial RoPE, and experts picked by a biased sigmoid."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from midspan.kernels.graph import Buffer
from midspan.kernels.primitives import Route
from midspan.shared.models.builder import Builder
from midspan.shared.models.config import ExpertCount, Size, Values, top_k_problems
from midspan.shared.models.decoder import Decoder

HEAD_DIM = 128
FULL_ATTENTION = 1


class MiniMaxM2(Decoder, frozen=True, kw_only=True):
    model_type = "minimax_m2"
    architecture = "MiniMaxM2ForCausalLM"
    fixed: ClassVar[Mapping[str, Any]] = {
        "attention_bias": False,
        "qk_norm_type": "per_layer",
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
        "sliding_window": 0,
        "use_qk_norm": True,
        "use_routing_bias": True,
    }
    partial_rope = True

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = HEAD_DIM
    max_position_embeddings: Size = 196608
    num_experts: ExpertCount = 256
    num_experts_per_tok: Size = 8

    @classmethod
    def modernise(cls, values: Values) -> Values:
        if any(kind != FULL_ATTENTION for kind in values.get("attn_type_list") or ()):
            raise ValueError("its attn_type_list has linear attention, which is not implemented")
        defaults = {"rope_theta": 5e6}
        if rotary_dim := values.get("rotary_dim"):
            defaults["partial_rotary_factor"] = rotary_dim / values.get("head_dim", HEAD_DIM)
        return super().modernise(defaults | values)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from top_k_problems(self.num_experts_per_tok, self.num_experts)

    def attention(self, b: Builder, x: Buffer, index: int) -> Buffer:
        return b.attention(x, b.rope(), qk_norm=True, norm_across_heads=True)

    def feed_forward(self, b: Builder, x: Buffer, index: int) -> Buffer:
        b = b.at("block_sparse_moe")
        bias = b.weight("e_score_correction_bias", self.num_experts)
        route = Route(self.num_experts_per_tok, sigmoid=True, bias=bias, normalise=True)
        return b.experts(x, route, self.intermediate_size, names=("w1", "w3", "w2"))
