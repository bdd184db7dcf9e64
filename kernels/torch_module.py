"""The primitive that calls a part of a transformers model, for a decoder that has no family of ours."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

from midspan.kernels.primitives import Primitive

if TYPE_CHECKING:
    import torch

Part: TypeAlias = Literal["embed", "before_attention", "after_attention", "logits"]
"""The second gives a layer's queries, keys and values. The third takes its input and its attention's output."""


class ModuleHost(Protocol):
    """Holds the model."""

    def load(self, op: TorchModule, device: torch.device) -> Mapping[str, torch.Tensor]:
        """Reads the part's weights, unless it has them already. Returns them by name."""

    def step_bytes(self, op: TorchModule) -> int:
        """The loaded weights that the part reads in every step."""

    def call(self, op: TorchModule, positions: Sequence[int], *inputs: torch.Tensor) -> Sequence[torch.Tensor]: ...


@dataclass(frozen=True)
class TorchModule(Primitive):
    name = "transformers"
    host: ModuleHost
    part: Part
    widths: tuple[int, ...]
    layer: int | None = None
    vocab_size: int = 0
    """Of the part that takes token ids."""

    @property
    def is_positional(self) -> bool:  # type: ignore[override]
        return self.part != "logits"

    @property
    def gives_float32(self) -> bool:
        return self.part == "logits"

    def output_widths(self, *inputs: int) -> tuple[int, ...]:
        return self.widths
