"""The architectures that are implemented, and the options that each reads from its config.json. It needs no torch."""

from typing import Any, NamedTuple

NEEDED = object()
"""Of an option with no default."""


class Architecture(NamedTuple):
    name: str
    options: dict[str, Any]
    """Those past the common ones, with the value that transformers takes where the file has none."""
    fixed: dict[str, Any] = {}  # noqa: RUF012
    """Options of which only this value is implemented."""


_WINDOWS = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28, "layer_types": None}
_EXPERTS = dict.fromkeys(("num_experts", "num_experts_per_tok", "moe_intermediate_size"), NEEDED)
_QWEN = {"max_position_embeddings": 32768}
_QWEN_EXPERTS = _QWEN | _EXPERTS | {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": ()}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_DEEPSEEK = _EXPERTS | {"attention_bias": False, "q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128}
_DEEPSEEK |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}

ARCHITECTURES = {
    "llama": Architecture(
        "LlamaForCausalLM",
        {"attention_bias": False, "mlp_bias": False},
        {"sliding_window": 0, "rope_interleaved": False},
    ),
    "mistral": Architecture("MistralForCausalLM", _MISTRAL | {"sliding_window": 4096}, {"layer_types": None}),
    "mixtral": Architecture(
        "MixtralForCausalLM",
        _MISTRAL
        | {"sliding_window": None, "num_experts": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    ),
    "qwen2": Architecture("Qwen2ForCausalLM", _QWEN | _WINDOWS, {"use_mrope": False}),
    "qwen2_moe": Architecture(
        "Qwen2MoeForCausalLM",
        _QWEN_EXPERTS | {"qkv_bias": True, "shared_expert_intermediate_size": NEEDED},
        {"use_sliding_window": False},
    ),
    "qwen3": Architecture("Qwen3ForCausalLM", _QWEN | _WINDOWS | {"attention_bias": False, "head_dim": 128}),
    "qwen3_moe": Architecture(
        "Qwen3MoeForCausalLM", _QWEN_EXPERTS | {"attention_bias": False}, {"use_sliding_window": False}
    ),
    "deepseek_v2": Architecture(
        "DeepseekV2ForCausalLM",
        _DEEPSEEK
        | {"mlp_bias": False, "first_k_dense_replace": 0, "n_shared_experts": 2, "routed_scaling_factor": 1.0}
        | {"topk_method": "greedy", "n_group": 1, "topk_group": 1},
        {"scoring_func": "softmax", "moe_layer_freq": 1, "sliding_window": 0, "norm_topk_prob": False},
    ),
    "deepseek_v3": Architecture(
        "DeepseekV3ForCausalLM",
        _DEEPSEEK
        | {"first_k_dense_replace": 3, "n_shared_experts": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
        | {"topk_method": "noaux_tc", "n_group": 8, "topk_group": 4, "rope_interleave": True}
        | {"num_nextn_predict_layers": 1, "max_position_embeddings": 4096},
        {"scoring_func": "sigmoid", "moe_layer_freq": 1, "sliding_window": 0, "topk_method": "noaux_tc"},
    ),
}
