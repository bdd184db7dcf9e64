"""Llama 4's text model: chunked attention with RoPE, full attention without it, and one routed expert a token."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from midspan.kernels.graph import Buffer
from midspan.kernels.primitives import CacheSpec, Experts, Linear, QueryScale, Route, SigmoidGate
from midspan.shared.loader.views import Transposed, Unpaired, Unstacked, split_outputs
from midspan.shared.models.builder import Builder
from midspan.shared.models.config import MAX_LAYERS, Count, ExpertCount, Positive, Size, Values
from midspan.shared.models.decoder import Decoder
from midspan.shared.models.rope import Finite

CHUNK_SIZE = 8192


class Llama4(Decoder, frozen=True, kw_only=True):
    model_type = "llama4_text"
    architecture = "Llama4ForCausalLM"

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = False
    use_qk_norm: bool = True
    no_rope_layers: tuple[bool, ...]
    """Despite its name, true for each layer that has RoPE."""
    layer_types: tuple[Literal["full_attention", "chunked_attention"], ...]
    attention_chunk_size: Size | None = CHUNK_SIZE
    attn_temperature_tuning: bool = True
    floor_scale: Size = 8192
    attn_scale: Finite = 0.1
    intermediate_size_mlp: Size = 16384
    """Of the dense layers. `intermediate_size` is an expert's."""
    moe_layers: tuple[Count, ...]
    num_experts: ExpertCount = 16
    num_experts_per_tok: Size = 1

    @classmethod
    def modernise(cls, values: Values) -> Values:
        values = super().modernise({"rope_theta": 500000.0} | values)
        layers = range(min(int(values.get("num_hidden_layers") or 0), MAX_LAYERS))
        interval = int(values.get("no_rope_layer_interval", 4))
        has_rope = values.get("no_rope_layers") or [(layer + 1) % interval != 0 for layer in layers]
        has_chunks = values.get("attention_chunk_size", CHUNK_SIZE) is not None
        by_rule = ["chunked_attention" if own and has_chunks else "full_attention" for own in has_rope[: len(layers)]]
        moe_layers = values.get("moe_layers")
        if moe_layers is None:
            step = int(values.get("interleave_moe_layer_step", 1))
            moe_layers = [layer for layer in layers if (layer + 1) % step == 0]
        return values | {
            "no_rope_layers": has_rope,
            "layer_types": values.get("layer_types") or by_rule,
            "moe_layers": moe_layers,
            # The first published configs have a 4 here.
            "attn_temperature_tuning": bool(values.get("attn_temperature_tuning", True)),
        }

    def problems(self) -> Iterator[str]:
        if len(self.no_rope_layers) < self.num_hidden_layers:
            yield "its no_rope_layers are not one for each layer"
        yield from super().problems()
        if "chunked_attention" in self.layer_types and not self.attention_chunk_size:
            yield "its layer_types have chunked_attention, without an attention_chunk_size"
        if self.use_qk_norm and self.rope_parameters.rope_type == "yarn":
            yield "it has both use_qk_norm and yarn RoPE scaling"
        if self.moe_layers and self.num_experts_per_tok != 1:
            yield f"its num_experts_per_tok is {self.num_experts_per_tok}, and only 1 is implemented"
        if self.moe_layers and not self.num_experts:
            yield "it has moe_layers, and its num_local_experts is 0"

    @property
    def expert_count(self) -> int:
        return self.num_experts if self.moe_layers else 0

    def window(self, layer: int) -> int:
        """A row's chunk lies within a window of the chunk's size, so the blocks behind that are freed."""
        return (self.attention_chunk_size or 0) if self.layer_types[layer] == "chunked_attention" else 0

    def attention(self, b: Builder, x: Buffer, index: int) -> Buffer:
        size = self.head_size
        bias = self.attention_bias
        rope = b.rope() if self.no_rope_layers[index] else None
        queries = b.apply(self._unpaired(b.matrix("q_proj", self.num_attention_heads * size, x.width, bias)), x)
        keys = b.apply(self._unpaired(b.matrix("k_proj", self.kv_heads * size, x.width, bias)), x)
        values = b.linear(x, "v_proj", self.kv_heads * size, bias)
        if rope and self.use_qk_norm:
            # transformers norms after RoPE. A rotation keeps a head's length, and in this order RoPE can be fused.
            queries = b.weightless_norm(queries, size)
            keys = b.weightless_norm(keys, size)
        query_scale = None
        if not rope and self.attn_temperature_tuning:
            query_scale = QueryScale(self.attn_scale, self.floor_scale, offset=1)
        chunk_size = self.window(index)
        cache = CacheSpec("kv", self.kv_heads, size, window=chunk_size)
        heads = b.attend(cache, rope, size**-0.5, queries, keys, values, chunk_size=chunk_size, query_scale=query_scale)
        return b.linear(heads, "o_proj", x.width, bias)

    def _unpaired(self, linear: Linear) -> Linear:
        size = self.head_size
        bias = Unpaired(linear.bias, size, size) if linear.bias else None
        return replace(linear, weight=Unpaired(linear.weight, size, size), bias=bias)

    def feed_forward(self, b: Builder, x: Buffer, index: int) -> Buffer:
        """The router's weight goes on the expert's input. Normalised, a lone pick leaves the output as it is."""
        b = b.at("feed_forward")
        if index not in self.moe_layers:
            return b.gated_mlp(x, self.intermediate_size_mlp)
        logits = b.scores(x, "router", self.num_experts)
        picks = b.apply(Route(1, normalise=True), logits)
        weighted = b.apply(SigmoidGate(by_largest=True), x, logits)
        routed = b.apply(self._experts(b), weighted, picks)
        return b.add(routed, b.at("shared_expert").gated_mlp(x, self.intermediate_size))

    def _experts(self, b: Builder) -> Experts:
        """Quantised releases store each expert apart. The others have stacks, with their inputs first."""
        count = self.num_experts
        inner = self.intermediate_size
        if self.schemes:
            return b.separate_experts(inner)
        inputs = b.weight("experts.gate_up_proj", count, self.hidden_size, 2 * inner)
        outputs = b.weight("experts.down_proj", count, inner, self.hidden_size)
        halves = [split_outputs(Linear(Transposed(Unstacked(inputs, number))), inner, inner) for number in range(count)]
        gates, ups = zip(*halves, strict=True)
        downs = tuple(Linear(Transposed(Unstacked(outputs, number))) for number in range(count))
        return Experts(gates, ups, downs, count, self.activation)
