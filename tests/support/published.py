"""What well-known models' config.json files say, in their own spelling, and the parameters that their makers count."""

SHARED = {"attention_dropout": 0.0, "hidden_act": "silu", "initializer_range": 0.02, "use_cache": True}
SHARED |= {"tie_word_embeddings": False, "torch_dtype": "bfloat16"}


def sizes(*numbers):
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    return dict(zip(names, numbers, strict=True))


def family(model_type, name, vocabulary, context, epsilon, theta, ends):
    return SHARED | {
        **{"model_type": model_type, "architectures": [f"{name}ForCausalLM"], "vocab_size": vocabulary},
        **{"max_position_embeddings": context, "rms_norm_eps": epsilon, "rope_theta": theta},
        **{"bos_token_id": ends[0], "eos_token_id": ends[1]},
    }


def llama(factor=8.0):
    scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return family("llama", "Llama", 128256, 131072, 1e-5, 500000.0, (128000, 128001)) | {
        **{"attention_bias": False, "mlp_bias": False, "pretraining_tp": 1},
        "rope_scaling": scaling | {"original_max_position_embeddings": 8192},
    }


def qwen3(model_type, name, *numbers):
    return family(model_type, name, 151936, 40960, 1e-6, 1000000, (151643, 151645)) | {
        **{"attention_bias": False, "head_dim": 128, "rope_scaling": None, **sizes(*numbers)},
        **{"sliding_window": None, "use_sliding_window": False, "max_window_layers": numbers[0]},
    }


def qwen3_moe(inner, *numbers):
    return qwen3("qwen3_moe", "Qwen3Moe", *numbers) | {
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": inner, "norm_topk_prob": True},
        **{"decoder_sparse_step": 1, "mlp_only_layers": []},
        **{"output_router_logits": False, "router_aux_loss_coef": 0.001},
    }


def deepseek(version, vocabulary, ends, mscale):
    name, scaling = f"DeepseekV{version}", {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1}
    return family(f"deepseek_v{version}", name, vocabulary, 163840, 1e-6, 10000, ends) | {
        **{"attention_bias": False, "moe_layer_freq": 1},
        **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
        "rope_scaling": scaling
        | {"mscale": mscale, "mscale_all_dim": mscale, "original_max_position_embeddings": 4096},
        "auto_map": {
            "AutoConfig": f"configuration_deepseek.{name}Config",
            "AutoModel": f"modeling_deepseek.{name}Model",
            "AutoModelForCausalLM": f"modeling_deepseek.{name}ForCausalLM",
        },
    }


def routed(*values):
    names = "n_routed_experts", "n_shared_experts", "num_experts_per_tok", "moe_intermediate_size", "topk_method"
    return dict(zip((*names, "n_group", "topk_group", "routed_scaling_factor"), values, strict=True))


MISTRAL = family("mistral", "Mistral", 32000, 32768, 1e-5, 10000.0, (1, 2)) | {"sliding_window": 4096}
MIXTRAL = family("mixtral", "Mixtral", 32000, 32768, 1e-5, 1000000.0, (1, 2)) | {"sliding_window": None}
MIXTRAL |= {"num_local_experts": 8, "num_experts_per_tok": 2, "output_router_logits": False}
MIXTRAL |= {"router_aux_loss_coef": 0.02}
QWEN2 = family("qwen2", "Qwen2", 152064, 32768, 1e-6, 1000000.0, (151643, 151645))
QWEN2 |= {"sliding_window": 131072, "use_sliding_window": False}
V2 = deepseek(2, 102400, (100000, 100001), 0.707) | {"scoring_func": "softmax", "norm_topk_prob": False}
V2 |= {"first_k_dense_replace": 1, "aux_loss_alpha": 0.001, "seq_aux": True, "pretraining_tp": 1}
V3 = deepseek(3, 129280, (0, 1), 1.0) | {"scoring_func": "sigmoid", "norm_topk_prob": True, "q_lora_rank": 1536}
V3 |= {"first_k_dense_replace": 3, "num_nextn_predict_layers": 1, "ep_size": 1}

FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"bits": 4, "group_size": 128, "modules_to_not_convert": None, "quant_method": "awq", "version": "gemm"}
AWQ |= {"zero_point": True}
GPTQ = {"bits": 4, "group_size": 128, "desc_act": False, "sym": True, "quant_method": "gptq", "damp_percent": 0.01}
GPTQ |= {"batch_size": 1, "cache_block_outputs": True, "true_sequential": True, "use_cuda_fp16": False}
GPTQ |= {"use_exllama": True, "exllama_config": {"version": 1}}
GPTQ |= dict.fromkeys(("block_name_to_quantize", "dataset", "max_input_length", "model_seqlen", "pad_token_id"))
GPTQ |= dict.fromkeys(("module_name_preceding_first_block", "modules_in_block_to_quantize", "tokenizer"))

SMOLLM3 = family("smollm3", "SmolLM3", 128256, 65536, 1e-6, 5000000.0, (128000, 128012)) | {
    **{"layer_types": ["full_attention"] * 36, "no_rope_layers": [1, 1, 1, 0] * 9, "no_rope_layer_interval": 4},
    **{"sliding_window": None, "use_sliding_window": False, "max_window_layers": 28, "tie_word_embeddings": True},
}
GEMMA3 = family("gemma3_text", "Gemma3", 262144, 32768, 1e-6, 1000000, (2, [1, 106])) | {
    **{"head_dim": 256, "query_pre_attn_scalar": 256, "hidden_activation": "gelu_pytorch_tanh"},
    **{"sliding_window": 512, "sliding_window_pattern": 6, "rope_local_base_freq": 10000, "rope_scaling": None},
    **{"attn_logit_softcapping": None, "final_logit_softcapping": None, "tie_word_embeddings": True},
}

# The counts are in billions, to as many places as are published.
PUBLISHED = {
    "Llama-3.2-1B": (
        "1.24",
        llama(32.0) | sizes(16, 2048, 8192, 32, 8) | {"head_dim": 64, "tie_word_embeddings": True},
    ),
    "Llama-3.1-8B": ("8.03", llama() | sizes(32, 4096, 14336, 32, 8)),
    "Llama-3.1-70B": ("70.6", llama() | sizes(80, 8192, 28672, 64, 8)),
    "Llama-3.1-405B": ("406", llama() | sizes(126, 16384, 53248, 128, 8)),
    "Mistral-7B-v0.1": ("7.24", MISTRAL | sizes(32, 4096, 14336, 32, 8)),
    "Mixtral-8x7B-v0.1": ("46.7", MIXTRAL | sizes(32, 4096, 14336, 32, 8)),
    "Qwen2.5-7B-Instruct": ("7.62", QWEN2 | sizes(28, 3584, 18944, 28, 4) | {"max_window_layers": 28}),
    "Qwen2.5-72B-Instruct": ("72.7", QWEN2 | sizes(80, 8192, 29568, 64, 8) | {"max_window_layers": 70}),
    "Qwen3-8B": ("8.2", qwen3("qwen3", "Qwen3", 36, 4096, 12288, 32, 8)),
    "Qwen3-32B": ("32.8", qwen3("qwen3", "Qwen3", 64, 5120, 25600, 64, 8)),
    "Qwen3-30B-A3B": ("30.5", qwen3_moe(768, 48, 2048, 6144, 32, 4)),
    "Qwen3-235B-A22B": ("235", qwen3_moe(1536, 94, 4096, 12288, 64, 4)),
    "SmolLM3-3B": ("3.1", SMOLLM3 | sizes(36, 2048, 11008, 16, 4)),
    "gemma-3-1b": ("1.000", GEMMA3 | sizes(26, 1152, 6912, 4, 1)),
    "DeepSeek-V2-Lite": (
        "15.7",
        V2 | sizes(27, 2048, 10944, 16, 16) | routed(64, 2, 6, 1408, "greedy", 1, 1, 1.0) | {"q_lora_rank": None},
    ),
    "DeepSeek-V2": (
        "236",
        V2
        | sizes(60, 5120, 12288, 128, 128)
        | routed(160, 2, 6, 1536, "group_limited_greedy", 8, 3, 16.0)
        | {"q_lora_rank": 1536},
    ),
    "DeepSeek-V3": (
        "671",
        V3
        | sizes(61, 7168, 18432, 128, 128)
        | routed(256, 1, 8, 2048, "noaux_tc", 8, 4, 2.5)
        | {"quantization_config": FP8},
    ),
}
