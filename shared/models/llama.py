"""The Llama family, as fused ops."""

from midspan.kernels.ops import Attention, Embed, GatedMlp, Linear, Logits, Norm, Op
from midspan.shared.models.config import ModelConfig
from midspan.shared.models.rope import rotary_for
from midspan.shared.weights import Weights

TOKEN_TABLE = "model.embed_tokens"


class Llama:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self._config = config
        self._weights = weights
        self._rotary = rotary_for(config)

    def embed(self) -> Op:
        return Embed(self._linear(TOKEN_TABLE, self._config.vocab_size, self._config.hidden_size))

    def layers(self, indices: range) -> list[Op]:
        return [op for index in indices for op in (self._attention(index), self._mlp(index))]

    def logits(self) -> Op:
        config = self._config
        table = TOKEN_TABLE if config.tie_word_embeddings else "lm_head"
        return Logits(self._norm("model.norm"), self._linear(table, config.vocab_size, config.hidden_size))

    def head(self, layers: range) -> list[Op]:
        return [self.embed(), *self.layers(layers)]

    def tail(self, layers: range) -> list[Op]:
        return [*self.layers(layers), self.logits()]

    def _attention(self, index: int) -> Op:
        config, name = self._config, f"model.layers.{index}.self_attn"
        width, bias = config.hidden_size, config.attention_bias
        queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
        return Attention(
            self._norm(f"model.layers.{index}.input_layernorm"),
            self._linear(f"{name}.q_proj", queries, width, bias),
            self._linear(f"{name}.k_proj", keys, width, bias),
            self._linear(f"{name}.v_proj", keys, width, bias),
            self._linear(f"{name}.o_proj", width, queries, bias),
            self._rotary,
            narrow=index == config.num_hidden_layers - 1,
        )

    def _mlp(self, index: int) -> Op:
        config, name = self._config, f"model.layers.{index}.mlp"
        width, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        return GatedMlp(
            self._norm(f"model.layers.{index}.post_attention_layernorm"),
            self._linear(f"{name}.gate_proj", inner, width, bias),
            self._linear(f"{name}.up_proj", inner, width, bias),
            self._linear(f"{name}.down_proj", width, inner, bias),
        )

    def _norm(self, name: str) -> Norm:
        return Norm(self._weights(f"{name}.weight", self._config.hidden_size), self._config.rms_norm_eps)

    def _linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        weight = self._weights(f"{name}.weight", outputs, inputs)
        return Linear(weight, self._weights(f"{name}.bias", outputs) if bias else None)
