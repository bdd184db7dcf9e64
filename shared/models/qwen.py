"""Qwen2 and 2.5, which bias their heads, and Qwen3, which norms them. Each comes dense or with experts."""

from dataclasses import replace

from midspan.kernels.ops import Attending, Norm, Op, Routing
from midspan.shared.models.llama import Llama


class Qwen2(Llama):
    def _attention(self, index: int, name: str, norm: Norm) -> Attending:
        return self._plain_attention(index, name, norm, self._config.qkv_bias, False)

    def _feed_forward(self, index: int, layer: str, norm: Norm) -> Op:
        config, name = self._config, f"{layer}.mlp"
        if not config.num_experts or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return super()._feed_forward(index, layer, norm)
        experts = self._experts(name, norm, Routing(config.num_experts_per_tok, normalise=config.norm_topk_prob))
        if not (inner := config.shared_expert_intermediate_size):
            return experts
        shared = self._mlp(f"{name}.shared_expert", norm, inner)
        return replace(experts, shared=shared, shared_gate=self._scorer(f"{name}.shared_expert_gate", 1))


class Qwen3(Qwen2):
    def _attention(self, index: int, name: str, norm: Norm) -> Attending:
        bias, size = self._config.attention_bias, self._config.head_size
        query_norm, key_norm = self._norm(f"{name}.q_norm", size), self._norm(f"{name}.k_norm", size)
        return replace(self._plain_attention(index, name, norm, bias, bias), query_norm=query_norm, key_norm=key_norm)
