"""A checkpoint's config.json, checked. An option that is not implemented is refused by name, never ignored."""

import hashlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from midspan.shared.loader.checkpoint import SHARD_INDEX, SINGLE_SHARD, Checkpoint
from midspan.shared.loader.quantisation import Scheme, read_schemes
from midspan.shared.models.architectures import ARCHITECTURES, NEEDED, Architecture
from midspan.shared.protocol.errors import MidspanError

Size = Annotated[int, Meta(ge=1, lt=2**31)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[float, Meta(gt=0, le=1e38)]
Finite = Annotated[float, Meta(ge=-1e38, le=1e38)]

MAX_CONTEXT = 2**31 - 1

_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}


class Rope(Struct, frozen=True, forbid_unknown_fields=True):
    rope_type: str = "default"
    rope_theta: Positive = 10000.0
    factor: Positive | None = None
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: Finite | None = None
    mscale_all_dim: Finite | None = None
    truncate: bool = True
    partial_rotary_factor: float = 1.0


class ModelConfig(Struct, frozen=True):
    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    rope_parameters: Rope
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: str = "silu"
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"

    # From here on, an option is read only for the architectures that have it.
    attention_bias: bool = False
    mlp_bias: bool = False
    qkv_bias: bool = True
    sliding_window: Count = 0
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()
    num_experts: Count = 0
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Count = 0
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()
    shared_expert_intermediate_size: Count = 0
    first_k_dense_replace: Count = 0
    n_shared_experts: Count = 0
    routed_scaling_factor: Positive = 1.0
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "greedy"
    n_group: Size = 1
    topk_group: Size = 1
    q_lora_rank: Count = 0
    kv_lora_rank: Count = 0
    qk_nope_head_dim: Count = 0
    qk_rope_head_dim: Count = 0
    v_head_dim: Count = 0
    rope_interleave: bool = True
    num_nextn_predict_layers: Count = 0

    schemes: tuple[Scheme, ...] = ()
    """Empty unless the checkpoint comes quantised."""

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        """The dimensions of a head that are turned: all of them, unless attention is latent."""
        return self.qk_rope_head_dim or self.head_dim or self.hidden_size // self.num_attention_heads

    def window(self, layer: int) -> int:
        return self.sliding_window if not self.layer_types or self.layer_types[layer] == "sliding_attention" else 0

    def digest(self) -> str:
        """The same for the same model, however its config.json spells it."""
        filled = msgspec.structs.replace(self, num_key_value_heads=self.kv_heads, head_dim=self.head_size)
        return hashlib.sha256(msgspec.json.encode(filled)).hexdigest()[:12]


_COMMON = ModelConfig.__struct_fields__[: ModelConfig.__struct_fields__.index("attention_bias")]
_NEVER: dict[str, Any] = {
    "attention_chunk_size": None,
    "dual_chunk_attention_config": {},
    "index_topk": None,
    "is_causal": True,
    "llama_4_scaling": None,
    "logit_scale": 1,
    "num_kv_shared_layers": 0,
    "per_layer_config": {},
    "qk_norm": False,
}
"""Options that transformers or vLLM obey in these families, each with the only value that is implemented."""
_SYNONYMS = {
    "torch_dtype": "dtype",
    "n_routed_experts": "num_experts",
    "num_local_experts": "num_experts",
    "num_mtp_layers": "num_nextn_predict_layers",
}


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    """Its `max_position_embeddings` is the context, after any RoPE scaling."""
    try:
        config = _checked(checkpoint)
    except MidspanError:
        checkpoint.refuse_other_formats()  # A GGUF release may keep a stub of a config.
        raise
    return msgspec.structs.replace(_stretched(config), schemes=read_schemes(checkpoint))


def _stretched(config: ModelConfig) -> ModelConfig:
    """YaRN and linear scaling multiply the trained length. A config may state the product already, as DeepSeek's do.

    Llama 3's factor is no measure of its context. Dynamic scaling would turn a token by its sequence's final length,
    which a KV cache cannot follow, so its context ends where it would begin.
    """
    rope, stated = config.rope_parameters, config.max_position_embeddings
    if rope.rope_type not in ("yarn", "linear") or not rope.factor:
        return config
    trained = rope.original_max_position_embeddings or stated
    context = min(int(trained * rope.factor), MAX_CONTEXT)
    if context <= stated:
        return config
    rope = msgspec.structs.replace(rope, original_max_position_embeddings=trained)
    return msgspec.structs.replace(config, rope_parameters=rope, max_position_embeddings=context)


def _checked(checkpoint: Checkpoint) -> ModelConfig:
    def refuse(reason: str) -> MidspanError:
        return MidspanError(f"the model {checkpoint.model} is not supported: {reason}")

    raw = checkpoint.config
    if not (architecture := ARCHITECTURES.get(str(raw.get("model_type")))):
        raise refuse(f"its model_type is {raw.get('model_type')!r}, not one of {', '.join(ARCHITECTURES)}")
    if str(names := raw.get("architectures") or [architecture.name]).lower() != str([architecture.name]).lower():
        raise refuse(f"its architectures are {names}, and only {architecture.name} is implemented")
    for option, value in (architecture.fixed | _NEVER).items():
        if raw.get(option) not in (None, value):
            raise refuse(f"its config.json sets {option} to {raw[option]!r:.80}")
    if raw.get("transformers_weights") not in (None, SINGLE_SHARD, SHARD_INDEX):
        raise refuse(f"its config.json sets transformers_weights to {raw['transformers_weights']!r:.80}")
    kinds = raw.get("layer_types")
    if isinstance(kinds, list) and "layer_types" not in architecture.options:
        for kind in kinds:
            if kind != "full_attention":
                raise refuse(f"its config.json has {kind!r:.80} among its layer_types")
    try:
        config = msgspec.convert(_modernise(raw, architecture), ModelConfig, strict=False)
    except (msgspec.ValidationError, TypeError, ValueError, OverflowError) as error:
        raise MidspanError(f"config.json of {checkpoint.model} is wrong: {error}") from None
    if reason := next(_problems(config), None):
        raise refuse(reason)
    return config


def _problems(config: ModelConfig) -> Iterator[str]:
    rope = config.rope_parameters
    if config.hidden_act not in ("silu", "swish"):
        yield f"its hidden_act is {config.hidden_act!r}"
    if rope.rope_type not in _ROPE_NEEDS:
        yield f"its rope_type is {rope.rope_type!r}, not one of {', '.join(_ROPE_NEEDS)}"
    if missing := [name for name in _ROPE_NEEDS[rope.rope_type] if getattr(rope, name) is None]:
        yield f"its {rope.rope_type} RoPE scaling lacks {', '.join(missing)}"
    if rope.partial_rotary_factor != 1:
        yield "its config.json sets partial_rotary_factor"
    if config.num_attention_heads % config.kv_heads:
        yield "its num_attention_heads is not a multiple of num_key_value_heads"
    if config.head_size % 2 or not config.head_size:
        yield f"its head_dim, {config.head_size}, is not a positive even number"
    if len(config.layer_types) not in (0, config.num_hidden_layers):
        yield "its layer_types are not one for each layer"
    if config.model_type.startswith("deepseek"):
        sizes = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "moe_intermediate_size"
        yield from (f"its {name} is missing or 0" for name in sizes if not getattr(config, name))
    if config.topk_method == "noaux_tc" and config.model_type != "deepseek_v3":
        yield "its topk_method is 'noaux_tc'"
    groups, kept = (1, 1) if config.topk_method == "greedy" else (config.n_group, config.topk_group)
    size, left_over = divmod(config.num_experts, groups)
    if config.num_experts and (left_over or kept > groups or (size < 2 and config.topk_method == "noaux_tc")):
        yield f"its {config.num_experts} experts do not make n_group groups, {groups}, of which to keep {kept}"
    if config.num_experts_per_tok > kept * size and (config.num_experts or config.model_type == "mixtral"):
        yield f"its num_experts_per_tok is over the {kept * size} that a token can pick from"


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _modernise(raw: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    """Fills in the defaults, and moves what transformers 4 wrote to where transformers 5 writes it."""
    older = {name: raw[synonym] for synonym, name in _SYNONYMS.items() if synonym in raw}
    values = _without_nulls(older) | _without_nulls(architecture.options | older | raw)
    if missing := [name for name, value in values.items() if value is NEEDED]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
    if isinstance(rope, dict):
        # Model cards say to add rope_scaling, even to a file that keeps its rope_theta in rope_parameters.
        known = values | _without_nulls(newer) if isinstance(newer := values.get("rope_parameters"), dict) else values
        outer = {key: known.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        rope = _without_nulls(outer | {"rope_type": rope.get("type")}) | _without_nulls(rope)
        rope = {key: value for key, value in rope.items() if key not in ("type", "finetuned")}
        if rope.get("rope_type") in ("llama3", "yarn") and "original_max_position_embeddings" in values:
            rope["original_max_position_embeddings"] = values["original_max_position_embeddings"]
        trained = rope.get("original_max_position_embeddings")
        if rope.get("rope_type") == "yarn" and "factor" not in rope and trained and "max_position_embeddings" in values:
            rope["factor"] = values["max_position_embeddings"] / trained
    if "use_sliding_window" in architecture.options:
        if not values.get("use_sliding_window"):
            values |= {"sliding_window": 0, "layer_types": ()}
        elif "layer_types" not in values:
            layers = range(min(int(values.get("num_hidden_layers", 0)), 4096))
            full = int(values.get("max_window_layers", 0))
            values["layer_types"] = ["sliding_attention" if layer >= full else "full_attention" for layer in layers]
    read = {*_COMMON, *architecture.options}
    return {name: value for name, value in values.items() if name in read} | {"rope_parameters": rope}
