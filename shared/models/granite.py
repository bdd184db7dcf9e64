"""Granite: Llama, with multipliers on its embeddings, attention scores, residuals and logits. Dense or as an MoE."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from midspan.kernels.graph import Buffer
from midspan.kernels.primitives import Linear, Route, Tap
from midspan.shared.models.builder import Builder
from midspan.shared.models.config import ExpertCount, Positive, Size, top_k_problems
from midspan.shared.models.decoder import Decoder


class GraniteDecoder(Decoder, frozen=True, kw_only=True):
    fixed: ClassVar[Mapping[str, Any]] = {"sliding_window": 0}

    attention_bias: bool = False
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def embed(self, b: Builder, tokens: Buffer) -> Buffer:
        return b.scale(super().embed(b, tokens), self.embedding_multiplier)

    def attention(self, b: Builder, x: Buffer, index: int) -> Buffer:
        bias = self.attention_bias
        h = b.attention(x, b.rope(), scale=self.attention_multiplier, qkv_bias=bias, output_bias=bias)
        return b.scale(h, self.residual_multiplier)

    def scored(self, b: Builder, states: Buffer, table: Linear) -> Buffer:
        """The states are scaled in place of the logits, which are far wider."""
        b.emit(Tap(), states)
        return b.apply(table, b.scale(states, 1 / self.logits_scaling))


class Granite(GraniteDecoder, frozen=True, kw_only=True):
    model_type = "granite"
    architecture = "GraniteForCausalLM"

    mlp_bias: bool = False

    def feed_forward(self, b: Builder, x: Buffer, index: int) -> Buffer:
        return b.scale(b.at("mlp").gated_mlp(x, self.intermediate_size, self.mlp_bias), self.residual_multiplier)


class GraniteMoe(GraniteDecoder, frozen=True, kw_only=True):
    model_type = "granitemoe"
    architecture = "GraniteMoeForCausalLM"
    fixed: ClassVar[Mapping[str, Any]] = {"sliding_window": 0, "shared_intermediate_size": 0}

    num_experts: ExpertCount = 8
    num_experts_per_tok: Size = 2

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from top_k_problems(self.num_experts_per_tok, self.num_experts)

    def feed_forward(self, b: Builder, x: Buffer, index: int) -> Buffer:
        """The residual multiplier goes into the experts' weights, so that the addition can be fused with them."""
        b = b.at("block_sparse_moe")
        route = Route(self.num_experts_per_tok, normalise=True, scale=self.residual_multiplier)
        picks = b.apply(route, b.scores(x, "router.layer", self.num_experts))
        experts = b.stacked_experts(self.intermediate_size, "input_linear.weight", "output_linear.weight")
        return b.apply(experts, x, picks)
