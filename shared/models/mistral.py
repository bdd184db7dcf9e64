"""Mistral, which may have a sliding window on every layer, and Mixtral, which has experts too."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from midspan.kernels.graph import Buffer
from midspan.kernels.primitives import Route
from midspan.shared.models.builder import Builder
from midspan.shared.models.config import Count, ExpertCount, Positive, Size, Values, top_k_problems
from midspan.shared.models.decoder import Decoder


class Mistral(Decoder, frozen=True, kw_only=True):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    fixed: ClassVar[Mapping[str, Any]] = {"layer_types": None}

    max_position_embeddings: Size = 131072
    num_key_value_heads: Size | None = 8
    sliding_window: Count | None = 4096

    def window(self, layer: int) -> int:
        return self.sliding_window or 0


class Mixtral(Mistral, frozen=True, kw_only=True):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    fixed: ClassVar[Mapping[str, Any]] = {}

    sliding_window: Count | None = None
    rms_norm_eps: Positive = 1e-5
    num_experts: ExpertCount = 8
    num_experts_per_tok: Size = 2

    @classmethod
    def modernise(cls, values: Values) -> Values:
        return super().modernise({"rope_theta": 1e6} | values)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from top_k_problems(self.num_experts_per_tok, self.num_experts)

    def feed_forward(self, b: Builder, x: Buffer, index: int) -> Buffer:
        route = Route(self.num_experts_per_tok, normalise=True)
        return b.at("block_sparse_moe").experts(x, route, self.intermediate_size, names=("w1", "w3", "w2"))
