"""The MoE of DeepSeek and GLM: a few dense layers, then shared experts beside routed ones that come in groups."""

from collections.abc import Iterator
from dataclasses import replace

from midspan.kernels.graph import Buffer
from midspan.kernels.primitives import Route
from midspan.shared.models.builder import Builder
from midspan.shared.models.config import Count, ExpertCount, Positive, Size, top_k_problems
from midspan.shared.models.decoder import Decoder


class GroupedExperts(Decoder, frozen=True, kw_only=True):
    num_experts: ExpertCount | None
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    first_k_dense_replace: Count = 0
    n_shared_experts: Count | None = 2
    routed_scaling_factor: Positive = 1.0
    n_group: Size | None = 1
    topk_group: Size | None = 1

    @property
    def has_mlp_bias(self) -> bool:
        return False

    def routing(self) -> Route:
        raise NotImplementedError

    def sigmoid_routing(self, normalise: bool) -> Route:
        """DeepSeek-V3's."""
        return Route(
            self.num_experts_per_tok,
            sigmoid=True,
            groups=self.n_group or 1,
            kept_groups=self.topk_group or 1,
            group_best=2,
            normalise=normalise,
            scale=self.routed_scaling_factor,
        )

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if not self.num_experts:
            return
        route = self.routing()
        size, left_over = divmod(self.num_experts, route.groups)
        if left_over or route.kept_groups > route.groups or size < route.group_best:
            yield (
                f"its {self.num_experts} experts do not make n_group groups, {route.groups}, "
                f"of which to keep {route.kept_groups}"
            )
        yield from top_k_problems(route.top_k, route.kept_groups * size)

    def feed_forward(self, b: Builder, x: Buffer, index: int) -> Buffer:
        b = b.at("mlp")
        if index < self.first_k_dense_replace or not self.num_experts:
            return b.gated_mlp(x, self.intermediate_size, self.has_mlp_bias)
        route = self.routing()
        if route.sigmoid:
            route = replace(route, bias=b.weight("gate.e_score_correction_bias", self.num_experts))
        routed = b.experts(x, route, self.moe_intermediate_size)
        if not self.n_shared_experts:
            return routed
        inner = self.n_shared_experts * self.moe_intermediate_size
        return b.add(routed, b.at("shared_experts").gated_mlp(x, inner, self.has_mlp_bias))
