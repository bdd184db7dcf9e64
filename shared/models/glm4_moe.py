"""GLM-4.5: grouped-query attention with partial RoPE, and DeepSeek-V3's experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from midspan.kernels.graph import Buffer
from midspan.kernels.primitives import Route
from midspan.shared.models.builder import Builder
from midspan.shared.models.config import Count, Positive, Size, Values
from midspan.shared.models.grouped_experts import GroupedExperts


class Glm4Moe(GroupedExperts, frozen=True, kw_only=True):
    model_type = "glm4_moe"
    architecture = "Glm4MoeForCausalLM"
    fixed: ClassVar[Mapping[str, Any]] = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "sliding_window": 0}
    partial_rope = True

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = False
    use_qk_norm: bool = False
    first_k_dense_replace: Count = 1
    n_shared_experts: Count | None = 1
    norm_topk_prob: bool = True

    @classmethod
    def modernise(cls, values: Values) -> Values:
        return super().modernise({"partial_rotary_factor": 0.5} | values)

    def routing(self) -> Route:
        return self.sigmoid_routing(self.norm_topk_prob)

    def attention(self, b: Builder, x: Buffer, index: int) -> Buffer:
        return b.attention(x, b.rope(), qkv_bias=self.attention_bias, qk_norm=self.use_qk_norm)
