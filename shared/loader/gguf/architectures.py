"""Each GGUF architecture as one of our families: the config.json that it stands for, and its tensors' names.

What a file does not state is as llama.cpp has it for that architecture.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from midspan.shared.loader.gguf.header import Header, Tensor
from midspan.shared.loader.gguf.metadata import Metadata
from midspan.shared.loader.gguf.rope import DIVISORS, rope_parameters
from midspan.shared.loader.gguf.tensors import OUTPUT_TABLE, TOKEN_TABLE, Naming, Source, rename

Values: TypeAlias = dict[str, Any]
Tensors: TypeAlias = Mapping[str, Tensor]
Family: TypeAlias = tuple[Values, Naming]

GEMMA3_27B_LAYERS = 62


def _named(ending: str, **modules: str) -> dict[str, str]:
    return {f"{theirs}.{ending}": f"{ours}.{ending}" for theirs, ours in modules.items()}


_QKV = {"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj"}
_FFN = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
NORMS = _named("weight", attn_norm="input_layernorm", ffn_norm="post_attention_layernorm")
ATTENTION = _named("weight", **_QKV, attn_output="self_attn.o_proj")
QKV_BIASES = _named("bias", **_QKV)
ATTENTION_BIASES = QKV_BIASES | _named("bias", attn_output="self_attn.o_proj")
QK_NORMS = _named("weight", attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm")
MLP = _named("weight", **_FFN)
MLP_BIASES = _named("bias", **_FFN)
MIXTRAL_EXPERTS = _named(
    "weight",
    ffn_gate_inp="block_sparse_moe.gate",
    ffn_gate_exps="block_sparse_moe.experts.{}.w1",
    ffn_up_exps="block_sparse_moe.experts.{}.w3",
    ffn_down_exps="block_sparse_moe.experts.{}.w2",
)
QWEN_EXPERTS = _named(
    "weight",
    ffn_gate_inp="mlp.gate",
    ffn_gate_exps="mlp.experts.{}.gate_proj",
    ffn_up_exps="mlp.experts.{}.up_proj",
    ffn_down_exps="mlp.experts.{}.down_proj",
)
SHARED_EXPERT = _named(
    "weight",
    ffn_gate_inp_shexp="mlp.shared_expert_gate",
    ffn_gate_shexp="mlp.shared_expert.gate_proj",
    ffn_up_shexp="mlp.shared_expert.up_proj",
    ffn_down_shexp="mlp.shared_expert.down_proj",
)
GEMMA_NORMS = _named(
    "weight",
    attn_norm="input_layernorm",
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)


def translate(header: Header) -> tuple[Values, dict[str, Source]]:
    """Returns the config, and the tensors by transformers' names."""
    general = Metadata(header.values, "general.")
    general.allow("type", "model")
    architecture = general.need("architecture", str)
    if architecture not in ARCHITECTURES:
        raise ValueError(f"its architecture is {architecture!r:.80}, not one of {', '.join(ARCHITECTURES)}")
    keys = Metadata(header.values, f"{architecture}.")
    tensors = dict(header.tensors)
    config = _decoder(keys, tensors)
    config["rope_parameters"] = rope_parameters(keys, tensors.pop(DIVISORS, None), config["head_dim"])
    config, naming = ARCHITECTURES[architecture](keys, tensors, config)
    if "num_experts" not in config:
        keys.allow("expert_count", 0)
        keys.allow("expert_used_count", 0)
    keys.refuse_unread()
    return config, rename(tensors, naming, config["num_hidden_layers"], config["head_dim"])


def _decoder(keys: Metadata, tensors: Tensors) -> Values:
    hidden_size = keys.need("embedding_length", int)
    heads = keys.need("attention.head_count", int)
    if heads < 1:
        raise keys.refusal("attention.head_count")
    head_dim = keys.get("attention.key_length", int) or hidden_size // heads
    keys.allow("attention.value_length", head_dim)
    keys.allow("attention.causal", True)
    keys.get("vocab_size", int)  # The table decides, since a converter may drop its padding.
    return {
        "vocab_size": _rows(tensors, TOKEN_TABLE),
        "hidden_size": hidden_size,
        "intermediate_size": keys.need("feed_forward_length", int),
        "num_hidden_layers": keys.need("block_count", int),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv", int) or heads,
        "head_dim": head_dim,
        "max_position_embeddings": keys.need("context_length", int),
        "rms_norm_eps": keys.need("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": OUTPUT_TABLE not in tensors,
    }


def _rows(tensors: Tensors, name: str) -> int:
    if name not in tensors or len(tensors[name].shape) < 2:
        raise ValueError(f"it has no matrix {name}")
    return tensors[name].shape[-2]


def _has_any(tensors: Tensors, names: Mapping[str, str]) -> bool:
    return any(name.split(".", 2)[-1] in names for name in tensors)


def _experts(keys: Metadata, is_normalised: bool) -> Values:
    keys.allow("expert_weights_norm", is_normalised)
    return {"num_experts": keys.need("expert_count", int), "num_experts_per_tok": keys.need("expert_used_count", int)}


def _llama(keys: Metadata, tensors: Tensors, config: Values) -> Family:
    """Mistral and Mixtral are converted to this architecture too."""
    window = keys.get("attention.sliding_window", int)
    if keys.get("expert_count", int):
        own = {"model_type": "mixtral", "sliding_window": window} | _experts(keys, is_normalised=True)
        return config | own, Naming(NORMS | ATTENTION | MIXTRAL_EXPERTS, pairs_rotary_rows=True)
    if window:
        own = {"model_type": "mistral", "sliding_window": window}
        return config | own, Naming(NORMS | ATTENTION | MLP, pairs_rotary_rows=True)
    return _dense_llama(tensors, config | {"model_type": "llama"})


def _dense_llama(tensors: Tensors, config: Values) -> Family:
    own = {"attention_bias": _has_any(tensors, ATTENTION_BIASES), "mlp_bias": _has_any(tensors, MLP_BIASES)}
    return config | own, Naming(NORMS | ATTENTION | ATTENTION_BIASES | MLP | MLP_BIASES, pairs_rotary_rows=True)


def _smollm3(keys: Metadata, tensors: Tensors, config: Values) -> Family:
    own = {"model_type": "smollm3", "no_rope_layers": keys.get("attention.rope_pattern", list[bool])}
    return _dense_llama(tensors, config | own)


def _qwen2(keys: Metadata, tensors: Tensors, config: Values) -> Family:
    return config | {"model_type": "qwen2"}, Naming(NORMS | ATTENTION | QKV_BIASES | MLP)


def _qwen3(keys: Metadata, tensors: Tensors, config: Values) -> Family:
    own = {"model_type": "qwen3", "attention_bias": _has_any(tensors, ATTENTION_BIASES)}
    return config | own, Naming(NORMS | ATTENTION | ATTENTION_BIASES | QK_NORMS | MLP)


def _qwen_experts(keys: Metadata, tensors: Tensors, is_normalised: bool) -> Values:
    """Early files do not state the experts' sizes."""
    inner = _rows(tensors, "blk.0.ffn_up_exps.weight")
    keys.allow("expert_feed_forward_length", inner)
    return _experts(keys, is_normalised) | {"moe_intermediate_size": inner, "norm_topk_prob": is_normalised}


def _qwen2_moe(keys: Metadata, tensors: Tensors, config: Values) -> Family:
    shared = _rows(tensors, "blk.0.ffn_up_shexp.weight")
    keys.allow("expert_shared_feed_forward_length", shared)
    own = _qwen_experts(keys, tensors, is_normalised=False)
    own["model_type"] = "qwen2_moe"
    own["shared_expert_intermediate_size"] = shared
    own["qkv_bias"] = _has_any(tensors, QKV_BIASES)
    return config | own, Naming(NORMS | ATTENTION | QKV_BIASES | QWEN_EXPERTS | SHARED_EXPERT)


def _qwen3_moe(keys: Metadata, tensors: Tensors, config: Values) -> Family:
    keys.allow("expert_shared_feed_forward_length", 0)
    own = _qwen_experts(keys, tensors, is_normalised=True)
    own["model_type"] = "qwen3_moe"
    own["attention_bias"] = _has_any(tensors, ATTENTION_BIASES)
    return config | own, Naming(NORMS | ATTENTION | ATTENTION_BIASES | QK_NORMS | QWEN_EXPERTS)


def _gemma3(keys: Metadata, tensors: Tensors, config: Values) -> Family:
    local_rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float) or 10000.0}
    # No key holds the attention's scale. It follows from the head's size in every model but the largest.
    scalar = config["head_dim"]
    if config["num_hidden_layers"] == GEMMA3_27B_LAYERS:
        scalar = config["hidden_size"] // config["num_attention_heads"]
    own = {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": keys.get("final_logit_softcapping", float) or None,
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local_rope},
    }
    return config | own | _gemma3_windows(keys), Naming(GEMMA_NORMS | ATTENTION | QK_NORMS | MLP, norm_offset=1.0)


def _gemma3_windows(keys: Metadata) -> Values:
    pattern = "attention.sliding_window_pattern"
    window = keys.get("attention.sliding_window", int)
    if not window:
        return {"sliding_window_pattern": 1}
    if keys.is_list(pattern):
        kinds = ["sliding_attention" if slides else "full_attention" for slides in keys.need(pattern, list[bool])]
        return {"sliding_window": window, "layer_types": kinds}
    period = keys.get(pattern, int)
    return {"sliding_window": window, "sliding_window_pattern": 6 if period is None else period}


ARCHITECTURES: dict[str, Callable[[Metadata, Tensors, Values], Family]] = {
    "gemma3": _gemma3,
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen2moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "smollm3": _smollm3,
}
