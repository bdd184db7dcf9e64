"""Ministral 3: Mistral with YaRN, and queries that grow with their position past the original context."""

from collections.abc import Iterator
from typing import Self

from midspan.kernels.graph import Buffer
from midspan.kernels.primitives import QueryScale
from midspan.shared.models.builder import Builder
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

    @property
    def query_scale(self) -> QueryScale | None:
        trained = self.rope_parameters.original_max_position_embeddings
        return QueryScale(self.llama_4_scaling_beta, trained) if self.llama_4_scaling_beta and trained else None

    def with_full_context(self) -> Self:
        """With a query scale, its configs state their context."""
        return self if self.query_scale else super().with_full_context()

    def attention(self, b: Builder, x: Buffer, index: int) -> Buffer:
        return b.attention(x, b.rope(), self.window(index), query_scale=self.query_scale)
