"""Ministral 3: Mistral with YaRN, within the original context."""

from collections.abc import Iterator
from typing import Self

from msgspec.structs import replace

from midspan.shared.models.config import Count, Positive, Size, Values
from midspan.shared.models.mistral import Mistral
from midspan.shared.models.rope import Finite

DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3(Mistral, frozen=True, kw_only=True):
    model_type = "ministral3"
    architecture = "Ministral3ForCausalLM"

    head_dim: Size | None = 128
    max_position_embeddings: Size = 262144
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None
    llama_4_scaling_beta: Finite = 0.0

    @classmethod
    def modernise(cls, values: Values) -> Values:
        values = super().modernise(values | {"rope_parameters": values.get("rope_parameters") or DEFAULT_ROPE})
        rope = dict(values["rope_parameters"])
        rope.pop("max_position_embeddings", None)  # transformers writes a copy here, and never reads it.
        beta = rope.pop("llama_4_scaling_beta", None)
        return values | {"rope_parameters": rope, "llama_4_scaling_beta": beta}

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.llama_4_scaling_beta and not self.rope_parameters.original_max_position_embeddings:
            yield "its llama_4_scaling_beta lacks original_max_position_embeddings"

    def with_full_context(self) -> Self:
        """Past the original context a query is scaled by its position, which no primitive does. Before it, by 1."""
        trained = self.rope_parameters.original_max_position_embeddings
        if not self.llama_4_scaling_beta or not trained:
            return super().with_full_context()
        return replace(self, max_position_embeddings=min(self.max_position_embeddings, trained))
