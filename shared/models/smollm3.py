"""SmolLM3: Llama, with no RoPE on every fourth layer (NoPE)."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from midspan.kernels.graph import Buffer
from midspan.shared.models.builder import Builder
from midspan.shared.models.config import MAX_LAYERS, LayerTypes, Size, Values, layer_types_of, window_of
from midspan.shared.models.llama import Llama


class SmolLM3(Llama, frozen=True, kw_only=True):
    model_type = "smollm3"
    architecture = "SmolLM3ForCausalLM"
    fixed: ClassVar[Mapping[str, Any]] = {}

    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    tie_word_embeddings: bool = True
    no_rope_layers: tuple[bool, ...]
    """Despite its name, true for each layer that has RoPE."""
    sliding_window: Size | None = None
    layer_types: LayerTypes

    @classmethod
    def modernise(cls, values: Values) -> Values:
        values = super().modernise({"rope_theta": 2e6} | values)
        interval = int(values.get("no_rope_layer_interval", 4))
        layers = range(min(int(values.get("num_hidden_layers") or 0), MAX_LAYERS))
        has_rope = values.get("no_rope_layers") or [(layer + 1) % interval != 0 for layer in layers]
        window = values.get("sliding_window") if values.get("use_sliding_window") else None
        layer_types = layer_types_of(values, lambda layer: window and not any(has_rope[layer : layer + 1]))
        return values | {"no_rope_layers": has_rope, "sliding_window": window, "layer_types": layer_types}

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if len(self.no_rope_layers) < self.num_hidden_layers:
            yield "its no_rope_layers are not one for each layer"
        if "sliding_attention" in self.layer_types and not self.sliding_window:
            yield "its layer_types have sliding_attention, without use_sliding_window and a sliding_window"

    def window(self, layer: int) -> int:
        return window_of(self.layer_types, self.sliding_window, layer)

    def attention(self, b: Builder, x: Buffer, index: int) -> Buffer:
        rope = b.rope() if self.no_rope_layers[index] else None
        return b.attention(x, rope, self.window(index), qkv_bias=self.attention_bias, output_bias=self.attention_bias)
