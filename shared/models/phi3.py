"""Phi-3, 3.5 and 4: fused matrices, partial RoPE, and LongRoPE within the original context."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from msgspec.structs import replace

from midspan.kernels.graph import Buffer
from midspan.kernels.primitives import GatedActivation, Rope
from midspan.shared.loader.views import split_outputs
from midspan.shared.models.builder import Builder
from midspan.shared.models.config import Count, Positive, Size, Values
from midspan.shared.models.decoder import Decoder
from midspan.shared.models.rope import Frequencies

LONGROPE_NAMES = "longrope", "su", "yarn"


class Phi3(Decoder, frozen=True, kw_only=True):
    model_type = "phi3"
    architecture = "Phi3ForCausalLM"
    fixed: ClassVar[Mapping[str, Any]] = {"attention_bias": False, "mlp_bias": False, "lm_head_bias": False}
    partial_rope = True

    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None
    short_factor: tuple[Positive, ...] | None = None
    """LongRoPE's divisors of the frequencies."""

    @classmethod
    def modernise(cls, values: Values) -> Values:
        values = super().modernise(values) | {"short_factor": None}
        rope = values["rope_parameters"]
        if not isinstance(rope, dict) or rope.get("rope_type") not in LONGROPE_NAMES:
            return values
        plain = {key: value for key, value in rope.items() if key not in ("short_factor", "long_factor")}
        plain["rope_type"] = "default"
        return values | {"rope_parameters": plain, "short_factor": rope.get("short_factor", ())}

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.rope_parameters.rope_type != "default":
            yield f"its rope_type is {self.rope_parameters.rope_type!r}, not default or longrope"
        if self.short_factor is not None and len(self.short_factor) != self.rotary_dim // 2:
            yield f"its short_factor does not have {self.rotary_dim // 2} numbers"
        if self.original_max_position_embeddings < 2:
            yield "its original_max_position_embeddings is under 2"

    def with_full_context(self) -> Self:
        """Past the original context LongRoPE rotates every earlier token anew, which a KV cache cannot follow.

        The length that the config states still sets the attention factor.
        """
        if not self.short_factor:
            return self
        rope = self.rope_parameters
        trained = self.original_max_position_embeddings
        factor = max(rope.factor or self.max_position_embeddings / trained, 1.0)
        scale = rope.attention_factor or math.sqrt(1 + math.log(factor) / math.log(trained))
        rope = replace(rope, factor=None, original_max_position_embeddings=None, attention_factor=scale)
        return replace(self, rope_parameters=rope, max_position_embeddings=min(self.max_position_embeddings, trained))

    def window(self, layer: int) -> int:
        window = self.sliding_window or 0
        return window if window < self.max_position_embeddings else 0

    def attention(self, b: Builder, x: Buffer, index: int) -> Buffer:
        query_width = self.num_attention_heads * self.head_size
        kv_width = self.kv_heads * self.head_size
        fused = b.matrix("qkv_proj", query_width + 2 * kv_width, x.width)
        qkv = split_outputs(fused, query_width, kv_width, kv_width)
        return b.attention(x, self._rope(b), self.window(index), qkv=qkv)

    def feed_forward(self, b: Builder, x: Buffer, index: int) -> Buffer:
        b = b.at("mlp")
        inner = self.intermediate_size
        gate, up = split_outputs(b.matrix("gate_up_proj", 2 * inner, x.width), inner, inner)
        activated = b.apply(GatedActivation(self.activation), b.apply(gate, x), b.apply(up, x))
        return b.linear(activated, "down_proj", x.width)

    def _rope(self, b: Builder) -> Rope:
        if not self.short_factor:
            return b.rope()
        rope = self.rope_parameters
        frequencies = Frequencies(rope, self.rotary_dim, self.original_max_position_embeddings, self.short_factor)
        return Rope(frequencies, self.head_size, rope.attention_factor or 1.0)
