"""gpt-oss: attention sinks, a sliding window on every other layer, and clamped experts that are published in MXFP4."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from midspan.kernels.graph import Buffer
from midspan.kernels.primitives import Experts, Linear, Route
from midspan.shared.loader.views import Cut, EveryOther, Transposed, Unstacked
from midspan.shared.models.builder import Builder
from midspan.shared.models.config import (
    ExpertCount,
    LayerTypes,
    Positive,
    Size,
    Values,
    layer_types_of,
    top_k_problems,
    window_of,
)
from midspan.shared.models.decoder import Decoder

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Decoder, frozen=True, kw_only=True):
    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"
    fixed: ClassVar[Mapping[str, Any]] = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}

    dtype: Literal["float32", "bfloat16", "float16"] = "bfloat16"
    """The published configs state none."""
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    sliding_window: Size | None = 128
    layer_types: LayerTypes
    num_experts: ExpertCount = 128
    num_experts_per_tok: Size = 4

    @classmethod
    def modernise(cls, values: Values) -> Values:
        if not values.get("rope_parameters") and not values.get("rope_scaling"):
            values = values | {"rope_scaling": YARN}
        values = super().modernise({"rope_theta": 150000.0} | values)
        return values | {"layer_types": layer_types_of(values, lambda layer: layer % 2 == 0)}

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from top_k_problems(self.num_experts_per_tok, self.num_experts)

    def window(self, layer: int) -> int:
        return window_of(self.layer_types, self.sliding_window, layer)

    def attention(self, b: Builder, x: Buffer, index: int) -> Buffer:
        bias = self.attention_bias
        sinks = b.weight("sinks", self.num_attention_heads)
        return b.attention(x, b.rope(), self.window(index), qkv_bias=bias, output_bias=bias, sinks=sinks)

    def feed_forward(self, b: Builder, x: Buffer, index: int) -> Buffer:
        b = b.at("mlp")
        router = replace(b.matrix("router", self.num_experts, x.width, bias=True), exact=True)
        picks = b.apply(Route(self.num_experts_per_tok, normalise=True), b.apply(router, x))
        both = self._stack(b, "experts.gate_up_proj", 2 * self.intermediate_size, x.width)
        gates, ups = (tuple(_every_other(one, first) for one in both) for first in (0, 1))
        downs = self._stack(b, "experts.down_proj", x.width, self.intermediate_size)
        return b.apply(Experts(gates, ups, downs, self.num_experts, "clamped_swiglu"), x, picks)

    def _stack(self, b: Builder, name: str, outputs: int, inputs: int) -> tuple[Linear, ...]:
        """One matrix for each expert. Unquantised, they are stored with their inputs first."""
        count = self.num_experts
        biases = b.weight(f"{name}_bias", count, outputs)
        if any(scheme.layout == "mxfp4" for scheme in self.schemes):
            rows = b.weight(f"{name}_blocks", count * outputs, inputs)
            cuts = (Cut(rows, 0, range(at * outputs, (at + 1) * outputs)) for at in range(count))
            return tuple(Linear(cut, Unstacked(biases, at), grid="mxfp4") for at, cut in enumerate(cuts))
        stack = b.weight(name, count, inputs, outputs)
        return tuple(Linear(Transposed(Unstacked(stack, at)), Unstacked(biases, at)) for at in range(count))


def _every_other(both: Linear, first: int) -> Linear:
    """Gates and ups alternate."""
    assert both.bias
    return replace(both, weight=EveryOther(both.weight, first), bias=EveryOther(both.bias, first))
