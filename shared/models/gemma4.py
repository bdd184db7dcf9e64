"""Gemma 4's text model: wider heads on the full layers, experts beside the MLP, and last layers that share KV."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from midspan.kernels.graph import Buffer
from midspan.kernels.primitives import Attend, CacheSpec, RmsNorm, Route, Scale, SoftCap, WriteKV
from midspan.shared.models.builder import Builder
from midspan.shared.models.config import (
    Count,
    ExpertCount,
    LayerTypes,
    Positive,
    Size,
    Values,
    layer_types_of,
    window_of,
)
from midspan.shared.models.decoder import Decoder
from midspan.shared.models.rope import RopeConfig, modernise_rope

DEFAULT_ROPES = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_theta": 1e4},
}
PER_LAYER_OPTIONS = {"head_dim", "num_key_value_heads"}


class Gemma4(Decoder, frozen=True, kw_only=True):
    model_type = "gemma4_text"
    architecture = "Gemma4ForCausalLM"
    fixed: ClassVar[Mapping[str, Any]] = {"attn_logit_softcapping": None, "use_bidirectional_attention": "vision"}

    vocab_size: Size = 262144
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    final_logit_softcapping: Positive | None = None
    sliding_window: Size = 512
    layer_types: LayerTypes
    local_rope_parameters: RopeConfig
    """For the windowed layers. `rope_parameters` is for the others."""
    per_layer_config: tuple[dict[str, Size], ...]
    """For each layer, the sizes in which its attention differs."""
    attention_k_eq_v: bool = False
    """The full layers take their values from the keys' matrix."""
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Count | None = 256
    enable_moe_block: bool = False
    num_experts: ExpertCount = 0
    top_k_experts: Count = 0
    moe_intermediate_size: Count = 0

    @classmethod
    def modernise(cls, values: Values) -> Values:
        ropes = values.get("rope_parameters") or DEFAULT_ROPES
        if not isinstance(ropes, dict) or ropes.keys() != DEFAULT_ROPES.keys():
            raise ValueError("its rope_parameters must be given for full_attention and sliding_attention")
        if values.get("rope_scaling"):
            raise ValueError("its rope_scaling must be given in rope_parameters, for each type of layer")
        # transformers makes the last layer a full one, whatever the file says.
        layer_types = [*layer_types_of(values, lambda layer: (layer + 1) % 6)[:-1], "full_attention"]
        return values | {
            "rope_parameters": modernise_rope({"rope_parameters": ropes["full_attention"]}),
            "local_rope_parameters": modernise_rope({"rope_parameters": ropes["sliding_attention"]}),
            "layer_types": layer_types,
            "per_layer_config": _sizes_by_layer(values, layer_types),
            "hidden_act": values.get("hidden_activation") or "gelu_pytorch_tanh",
        }

    def problems(self) -> Iterator[str]:
        if self.hidden_size_per_layer_input:
            yield (
                "its hidden_size_per_layer_input makes every layer look up the token ids, which never reach the "
                "cloud; Gemma 4's 12B, 26B-A4B and 31B models have no such per-layer embeddings"
            )
        yield from super().problems()
        yield from self.local_rope_parameters.problems(may_be_proportional=True)
        for layer in range(self.num_hidden_layers):
            kv_heads, head_dim = self._heads(layer)
            if head_dim % 2 or self.num_attention_heads % kv_heads:
                yield f"its layer {layer} cannot have {kv_heads} KV heads of {head_dim} dimensions"
        if set(self.layer_types[: self._unshared_layers]) != set(self.layer_types):
            yield "its num_kv_shared_layers leaves a type of layer with no KV to share"
        if any(self._heads(layer) != self._heads(self.kv_source(layer)) for layer in range(self.num_hidden_layers)):
            yield "its per_layer_config gives other heads to layers that share their KV"
        if self.enable_moe_block and not (self.moe_intermediate_size and 0 < self.top_k_experts <= self.num_experts):
            yield "its enable_moe_block needs a moe_intermediate_size, and top_k_experts from 1 to num_experts"

    def rope_problems(self) -> Iterator[str]:
        return self.rope_parameters.problems(may_be_proportional=True)

    def with_full_context(self) -> Self:
        """Its configs state their context."""
        return self

    @property
    def rotary_dim(self) -> int:
        return self.head_size

    @property
    def expert_count(self) -> int:
        return self.num_experts if self.enable_moe_block else 0

    @property
    def _unshared_layers(self) -> int:
        return max(0, self.num_hidden_layers - self.num_kv_shared_layers)

    def _heads(self, layer: int) -> tuple[int, int]:
        """How many KV heads it has, and their size."""
        sizes = self.per_layer_config[layer]
        return sizes.get("num_key_value_heads", self.kv_heads), sizes.get("head_dim", self.head_size)

    def window(self, layer: int) -> int:
        return window_of(self.layer_types, self.sliding_window, layer)

    def kv_source(self, layer: int) -> int:
        if layer < self._unshared_layers:
            return layer
        return max(one for one in range(self._unshared_layers) if self.layer_types[one] == self.layer_types[layer])

    def embed(self, b: Builder, tokens: Buffer) -> Buffer:
        return b.scale(super().embed(b, tokens), self.hidden_size**0.5)

    def layer(self, b: Builder, x: Buffer, index: int) -> Buffer:
        h = self.attention(b.at("self_attn"), b.norm(x, "input_layernorm"), index)
        x = b.add(x, b.norm(h, "post_attention_layernorm"))
        h = self.feed_forward(b, b.norm(x, "pre_feedforward_layernorm"), index)
        if self.enable_moe_block:
            h = b.norm(h, "post_feedforward_layernorm_1")
            h = b.add(h, b.norm(self._experts(b, x), "post_feedforward_layernorm_2"))
        x = b.add(x, b.norm(h, "post_feedforward_layernorm"))
        return b.apply(Scale(1.0, b.weight("layer_scalar", 1)), x)

    def attention(self, b: Builder, x: Buffer, index: int) -> Buffer:
        window = self.window(index)
        kv_heads, size = self._heads(index)
        parameters = self.local_rope_parameters if window else self.rope_parameters
        rope = parameters.primitive(size, size, self.max_position_embeddings)
        bias = self.attention_bias
        source = self.kv_source(index)
        cache = CacheSpec(f"model.layers.{source}.self_attn.kv", kv_heads, size, window)

        queries = b.linear(x, "q_proj", self.num_attention_heads * size, bias)
        if source == index:
            keys = b.linear(x, "k_proj", kv_heads * size, bias)
            values = keys if self.attention_k_eq_v and not window else b.linear(x, "v_proj", kv_heads * size, bias)
            keys = b.apply(rope, b.norm(keys, "k_norm", size))
            b.emit(WriteKV(cache), keys, b.weightless_norm(values, size))
        queries = b.apply(rope, b.norm(queries, "q_norm", size))
        heads = b.apply(Attend(cache, self.num_attention_heads, scale=1.0), queries)
        return b.linear(heads, "o_proj", x.width, bias)

    def feed_forward(self, b: Builder, x: Buffer, index: int) -> Buffer:
        is_wide = self.use_double_wide_mlp and self.kv_source(index) != index
        return b.at("mlp").gated_mlp(x, self.intermediate_size * (2 if is_wide else 1))

    def _experts(self, b: Builder, x: Buffer) -> Buffer:
        """The router and the experts each norm the residual stream for themselves."""
        count = self.num_experts
        normed = b.apply(RmsNorm(b.weight("router.scale", x.width), self.rms_norm_eps), x)
        logits = b.scores(b.scale(normed, x.width**-0.5), "router.proj", count)
        route = Route(self.top_k_experts, normalise=True, expert_scales=b.weight("router.per_expert_scale", count))
        picks = b.apply(route, logits)
        experts = b.stacked_experts(self.moe_intermediate_size, "experts.gate_up_proj", "experts.down_proj")
        return b.apply(experts, b.norm(x, "pre_feedforward_layernorm_2"), picks)

    def logits(self, b: Builder, x: Buffer) -> Buffer:
        logits = super().logits(b, x)
        if self.final_logit_softcapping is None:
            return logits
        return b.apply(SoftCap(self.final_logit_softcapping), logits)


class Gemma4Unified(Gemma4, frozen=True, kw_only=True):
    """The 12B model has a type of its own, without experts or per-layer embeddings."""

    model_type = "gemma4_unified_text"
    architecture = "Gemma4UnifiedForCausalLM"
    fixed: ClassVar[Mapping[str, Any]] = {**Gemma4.fixed, "enable_moe_block": False}

    max_position_embeddings: Size = 262144
    sliding_window: Size = 1024
    hidden_size_per_layer_input: Count | None = 0


def _sizes_by_layer(values: Values, layer_types: list[str]) -> list[Values]:
    """The published configs give the full layers' sizes as options, and transformers saves them by layer."""
    if "per_layer_config" in values:
        listed = {int(layer): dict(sizes) for layer, sizes in dict(values["per_layer_config"] or {}).items()}
        if unknown := set().union(*listed.values()) - PER_LAYER_OPTIONS:
            raise ValueError(f"its per_layer_config sets {', '.join(sorted(unknown))}, which is not implemented")
        return [listed.get(layer, {}) for layer in range(len(layer_types))]
    full = {"head_dim": values.get("global_head_dim", 512)}
    if values.get("attention_k_eq_v") and values.get("num_global_key_value_heads"):
        full["num_key_value_heads"] = values["num_global_key_value_heads"]
    return [full if kind == "full_attention" else {} for kind in layer_types]
