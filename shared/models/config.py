"""A checkpoint's config.json, checked. An option that is not implemented is refused by name, never ignored."""

import hashlib
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from midspan.shared.checkpoint import Checkpoint
from midspan.shared.errors import MidspanError

Size = Annotated[int, Meta(ge=1, lt=2**31)]
Positive = Annotated[float, Meta(gt=0)]

_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}


class Rope(Struct, frozen=True):
    rope_type: str = "default"
    rope_theta: Positive = 10000.0
    factor: Positive | None = None
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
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
    attention_bias: bool = False
    mlp_bias: bool = False
    hidden_act: str = "silu"
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def digest(self) -> str:
        """The same for the same model, however its config.json spells it."""
        filled = msgspec.structs.replace(self, num_key_value_heads=self.kv_heads, head_dim=self.head_size)
        return hashlib.sha256(msgspec.json.encode(filled)).hexdigest()[:12]


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    def refuse(reason: str) -> MidspanError:
        return MidspanError(f"the model {checkpoint.model} is not supported: {reason}")

    raw = _without_nulls(checkpoint.config)
    if raw.get("model_type") != "llama":
        raise refuse(f"its model_type is {raw.get('model_type')!r}, and only 'llama' is implemented")
    if raw.get("architectures", ["LlamaForCausalLM"]) not in (["LlamaForCausalLM"], ["LLaMAForCausalLM"]):
        raise refuse(f"its architectures are {raw['architectures']}, and only LlamaForCausalLM is implemented")
    for option in ("quantization_config", "sliding_window", "rope_interleaved"):
        if raw.get(option):
            raise refuse(f"its config.json sets {option}")
    try:
        config = msgspec.convert(_modernise(raw), ModelConfig, strict=False)
    except msgspec.ValidationError as error:
        raise MidspanError(f"config.json of {checkpoint.model} is wrong: {error}") from None

    rope = config.rope_parameters
    if config.hidden_act not in ("silu", "swish"):
        raise refuse(f"its hidden_act is {config.hidden_act!r}")
    if rope.rope_type not in _ROPE_NEEDS:
        raise refuse(f"its rope_type is {rope.rope_type!r}, not one of {', '.join(_ROPE_NEEDS)}")
    if missing := [name for name in _ROPE_NEEDS[rope.rope_type] if getattr(rope, name) is None]:
        raise refuse(f"its {rope.rope_type} RoPE scaling lacks {', '.join(missing)}")
    if rope.partial_rotary_factor != 1:
        raise refuse("its config.json sets partial_rotary_factor")
    if config.num_attention_heads % config.kv_heads:
        raise refuse("its num_attention_heads is not a multiple of num_key_value_heads")
    if config.head_size % 2 or not config.head_size:
        raise refuse(f"its head_dim, {config.head_size}, is not a positive even number")
    return config


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _modernise(raw: dict[str, Any]) -> dict[str, Any]:
    """Move what transformers 4 wrote to where transformers 5 writes it."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if isinstance(rope, dict):
        outer = {key: raw.get(key) for key in ("rope_theta", "partial_rotary_factor")} | {"rope_type": rope.get("type")}
        rope = _without_nulls(outer) | _without_nulls(rope)
    return _without_nulls({"dtype": raw.get("torch_dtype")}) | raw | {"rope_parameters": rope}
