"""DeepSeek V2 and V3: latent attention, a few dense layers, then shared and routed experts."""

from dataclasses import replace

from midspan.kernels.ops import Attending, LatentAttention, Linear, Logits, Norm, Op, Routing
from midspan.shared.loader.views import Cut, Transposed, Unpaired, inputs_of
from midspan.shared.models.llama import Llama
from midspan.shared.models.rope import yarn_growth

LATENT_EPSILON = 1e-6
"""The inner norms do not follow rms_norm_eps."""


class DeepSeek(Llama):
    def predictor(self) -> tuple[list[Op], list[Op], list[Op]]:
        """V3's multi-token-prediction layer, and the two stages whose sum is its input: of a token, and of the state
        that the token was drawn from. It shares the model's token tables."""
        index, width = self._config.num_hidden_layers, self._config.hidden_size
        name, logits = f"model.layers.{index}", self.logits()
        attention, feed_forward = self._layer(index, name)
        assert isinstance(attention, LatentAttention) and isinstance(logits, Logits)
        joining = self._linear(f"{name}.eh_proj", width, 2 * width)
        return (
            [
                replace(attention, narrow=True),
                feed_forward,
                Logits(self._norm(f"{name}.shared_head.norm"), logits.table),
            ],
            [self.embed(), Logits(self._norm(f"{name}.enorm"), inputs_of(joining, range(width)))],
            [Logits(self._norm(f"{name}.hnorm"), inputs_of(joining, range(width, 2 * width)))],
        )

    def _attention(self, index: int, name: str, norm: Norm) -> Attending:
        config, width, bias = self._config, self._config.hidden_size, self._config.attention_bias
        heads, rank, low = config.num_attention_heads, config.kv_lora_rank, config.q_lora_rank
        plain, turned, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        query = self._linear(f"{name}.{'q_b_proj' if low else 'q_proj'}", heads * (plain + turned), low or width)
        expand = self._linear(f"{name}.kv_b_proj", heads * (plain + value), rank).weight
        firsts = range(0, heads * (plain + value), plain + value)
        return LatentAttention(
            norm,
            self._unpaired(query, plain + turned),
            self._unpaired(self._linear(f"{name}.kv_a_proj_with_mqa", rank + turned, width, bias), rank + turned),
            self._inner_norm(f"{name}.kv_a_layernorm", rank),
            keys=tuple(Linear(Transposed(Cut(expand, 0, range(at, at + plain)))) for at in firsts),
            values=tuple(Linear(Cut(expand, 0, range(at + plain, at + plain + value))) for at in firsts),
            output=self._linear(f"{name}.o_proj", width, heads * value, bias),
            rotary=self._rotary,
            scale=(plain + turned) ** -0.5 * yarn_growth(rope := config.rope_parameters, rope.mscale_all_dim or 0) ** 2,
            narrow=index == config.num_hidden_layers - 1,
            query_down=self._linear(f"{name}.q_a_proj", low, width, bias) if low else None,
            query_norm=self._inner_norm(f"{name}.q_a_layernorm", low) if low else None,
        )

    def _feed_forward(self, index: int, layer: str, norm: Norm) -> Op:
        config, name = self._config, f"{layer}.mlp"
        if index < config.first_k_dense_replace or not config.num_experts:
            return super()._feed_forward(index, layer, norm)
        routing = Routing(
            config.num_experts_per_tok, normalise=config.norm_topk_prob, scale=config.routed_scaling_factor
        )
        if config.topk_method != "greedy":
            routing = replace(routing, groups=config.n_group, kept_groups=config.topk_group)
        if config.topk_method == "noaux_tc":
            bias = self._weights(f"{name}.gate.e_score_correction_bias", config.num_experts)
            routing = replace(routing, sigmoid=True, bias=bias, group_best=2)
        inner = config.n_shared_experts * config.moe_intermediate_size
        shared = self._mlp(f"{name}.shared_experts", norm, inner, config.mlp_bias) if inner else None
        return self._experts(name, norm, routing, shared=shared)

    def _inner_norm(self, name: str, size: int) -> Norm:
        return replace(self._norm(name, size), epsilon=LATENT_EPSILON)

    def _unpaired(self, linear: Linear, head_dim: int) -> Linear:
        if not self._config.rope_interleave:
            return linear
        sizes = head_dim, self._config.qk_rope_head_dim
        return Linear(Unpaired(linear.weight, *sizes), linear.bias and Unpaired(linear.bias, *sizes))
