"""Llama, as fused ops. The other families are this with what differs."""

from collections.abc import Callable, Iterable
from typing import Any

from midspan.kernels.ops import (
    Attending,
    Attention,
    Embed,
    Experts,
    GatedMlp,
    Linear,
    Logits,
    Norm,
    Op,
    Routing,
    Weight,
)
from midspan.shared.models.config import ModelConfig
from midspan.shared.models.rope import rotary_for

TOKEN_TABLE = "model.embed_tokens"
MLP_NAMES = "gate_proj", "up_proj", "down_proj"


class Llama:
    def __init__(self, config: ModelConfig, weights: Callable[..., Weight]) -> None:
        """`weights` takes a tensor's name and its sizes."""
        self._config = config
        self._weights = weights
        self._rotary = rotary_for(config)

    def embed(self) -> Op:
        return Embed(self._linear(TOKEN_TABLE, self._config.vocab_size, self._config.hidden_size))

    def layers(self, indices: range) -> list[Op]:
        return [op for index in indices for op in self._layer(index, f"model.layers.{index}")]

    def logits(self) -> Op:
        config = self._config
        table = TOKEN_TABLE if config.tie_word_embeddings else "lm_head"
        return Logits(self._norm("model.norm"), self._linear(table, config.vocab_size, config.hidden_size))

    def head(self, layers: range) -> list[Op]:
        return [self.embed(), *self.layers(layers)]

    def tail(self, layers: range) -> list[Op]:
        return [*self.layers(layers), self.logits()]

    def _layer(self, index: int, name: str) -> tuple[Op, Op]:
        before, after = self._norm(f"{name}.input_layernorm"), self._norm(f"{name}.post_attention_layernorm")
        return self._attention(index, f"{name}.self_attn", before), self._feed_forward(index, name, after)

    def _attention(self, index: int, name: str, norm: Norm) -> Attending:
        return self._plain_attention(index, name, norm, self._config.attention_bias, self._config.attention_bias)

    def _feed_forward(self, index: int, layer: str, norm: Norm) -> Op:
        return self._mlp(f"{layer}.mlp", norm, self._config.intermediate_size, self._config.mlp_bias)

    # What the families build with.

    def _plain_attention(self, index: int, name: str, norm: Norm, bias: bool, output_bias: bool) -> Attention:
        config, width = self._config, self._config.hidden_size
        queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
        return Attention(
            norm,
            self._linear(f"{name}.q_proj", queries, width, bias),
            self._linear(f"{name}.k_proj", keys, width, bias),
            self._linear(f"{name}.v_proj", keys, width, bias),
            self._linear(f"{name}.o_proj", width, queries, output_bias),
            self._rotary,
            narrow=index == config.num_hidden_layers - 1,
            window=config.window(index),
        )

    def _mlp(self, name: str, norm: Norm, inner: int, bias: bool = False, names: Iterable[str] = MLP_NAMES) -> GatedMlp:
        (gate, up, down), width = (f"{name}.{one}" for one in names), self._config.hidden_size
        matrices = (gate, inner, width), (up, inner, width), (down, width, inner)
        return GatedMlp(norm, *(self._linear(*matrix, bias) for matrix in matrices))

    def _experts(
        self, name: str, norm: Norm, routing: Routing, names: Iterable[str] = MLP_NAMES, **rest: Any
    ) -> Experts:
        config, inner = self._config, self._config.moe_intermediate_size or self._config.intermediate_size
        mlps = [self._mlp(f"{name}.experts.{number}", norm, inner, names=names) for number in range(config.num_experts)]
        stacks = tuple(one.gate for one in mlps), tuple(one.up for one in mlps), tuple(one.down for one in mlps)
        return Experts(norm, self._scorer(f"{name}.gate", config.num_experts), routing, *stacks, **rest)

    def _scorer(self, name: str, outputs: int) -> Linear:
        return Linear(self._weights(f"{name}.weight", outputs, self._config.hidden_size), exact=True)

    def _norm(self, name: str, size: int | None = None) -> Norm:
        return Norm(self._weights(f"{name}.weight", size or self._config.hidden_size), self._config.rms_norm_eps)

    def _linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        weight = self._weights(f"{name}.weight", outputs, inputs)
        return Linear(weight, self._weights(f"{name}.bias", outputs) if bias else None)
