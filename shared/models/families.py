"""Which family's file builds a model."""

from collections.abc import Callable
from typing import TypeAlias

from midspan.kernels.ops import Weight
from midspan.shared.models.config import ModelConfig
from midspan.shared.models.deepseek import DeepSeek
from midspan.shared.models.llama import Llama
from midspan.shared.models.mistral import Mixtral
from midspan.shared.models.qwen import Qwen2, Qwen3

Model: TypeAlias = Llama

FAMILIES: dict[str, type[Model]] = {
    "llama": Llama,
    "mistral": Llama,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen2_moe": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3,
    "deepseek_v2": DeepSeek,
    "deepseek_v3": DeepSeek,
}


def build_model(config: ModelConfig, weights: Callable[..., Weight]) -> Model:
    return FAMILIES[config.model_type](config, weights)
