"""RoPE's frequencies, with the scalings that stretch a model's context."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Struct

from midspan.kernels.primitives import Rope

if TYPE_CHECKING:
    import torch

Positive = Annotated[float, Meta(gt=0, le=1e38)]
Finite = Annotated[float, Meta(ge=-1e38, le=1e38)]

_NEEDED = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}


class RopeConfig(Struct, frozen=True, forbid_unknown_fields=True):
    rope_type: str = "default"
    rope_theta: Positive = 10000.0
    factor: Positive | None = None
    original_max_position_embeddings: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: Finite | None = None
    mscale_all_dim: Finite | None = None
    truncate: bool = True
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0

    def problems(self, may_be_partial: bool = False, may_be_proportional: bool = False) -> Iterator[str]:
        if may_be_proportional and self.rope_type == "proportional":
            return
        if self.rope_type not in _NEEDED:
            yield f"its rope_type is {self.rope_type!r}, not one of {', '.join(_NEEDED)}"
        elif missing := [name for name in _NEEDED[self.rope_type] if getattr(self, name) is None]:
            yield f"its {self.rope_type} RoPE scaling lacks {', '.join(missing)}"
        if self.partial_rotary_factor != 1 and not may_be_partial:
            yield "its config.json sets partial_rotary_factor"

    def primitive(self, rotary_dim: int, head_dim: int, context: int) -> Rope:
        frequencies = Frequencies(self, rotary_dim, self.original_max_position_embeddings or context)
        return Rope(frequencies, head_dim, self._scale())

    def yarn_growth(self, mscale: float = 1.0) -> float:
        return 1.0 if self.rope_type == "default" else 1 + 0.1 * mscale * math.log(max(self.factor or 1.0, 1.0))

    def _scale(self) -> float:
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.yarn_growth(self.mscale) / self.yarn_growth(self.mscale_all_dim)
        return self.yarn_growth()


def modernise_rope(values: dict[str, Any]) -> Any:
    """The `rope_parameters` that a config.json stands for."""
    values = _without_nulls(values)
    newer = values.get("rope_parameters")
    rope = values.get("rope_scaling") or newer or {}
    if not isinstance(rope, dict):
        return rope
    # Model cards say to add rope_scaling, even to a file that keeps its rope_theta in rope_parameters.
    known = values | _without_nulls(newer) if isinstance(newer, dict) else values
    outer = {key: known.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = _without_nulls(outer | {"rope_type": rope.get("type")}) | _without_nulls(rope)
    rope = {key: value for key, value in rope.items() if key not in ("type", "finetuned")}
    if rope.get("rope_type") in ("llama3", "yarn") and "original_max_position_embeddings" in values:
        rope["original_max_position_embeddings"] = values["original_max_position_embeddings"]
    trained = rope.get("original_max_position_embeddings")
    if rope.get("rope_type") == "yarn" and "factor" not in rope and trained and "max_position_embeddings" in values:
        rope["factor"] = values["max_position_embeddings"] / trained
    return rope


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


@dataclass(frozen=True)
class Frequencies:
    """A weight that is computed. Only reading it takes torch."""

    rope: RopeConfig
    rotary_dim: int
    trained_context: int
    divisors: tuple[float, ...] = ()
    """LongRoPE's, one for each frequency."""

    origin = ""
    version = ""

    @cached_property
    def name(self) -> str:
        return repr(self)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rotary_dim // 2,)

    @property
    def dtype(self) -> torch.dtype:
        return self.read().dtype

    def read(self, first: int = 0, end: int | None = None) -> torch.Tensor:
        import torch

        rope = self.rope
        size = self.rotary_dim
        # In float32, as models are trained: a last bit of a frequency is a visible angle far into a context.
        periods = rope.rope_theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
        frequencies: torch.Tensor = 1.0 / (periods * torch.tensor(self.divisors or (1.0,), dtype=torch.float32))

        # Each scaling divides some share of each frequency by the factor. Dynamic scaling starts only past
        # max_position_embeddings, where requests end.
        slowed = torch.zeros_like(frequencies)
        if rope.rope_type == "linear":
            slowed += 1
        elif rope.rope_type == "proportional":
            # The frequencies are those of a whole head, and the slowest of them stand still.
            frequencies[int(rope.partial_rotary_factor * size // 2) :] = 0
            slowed += 1
        elif rope.rope_type == "llama3":
            assert rope.low_freq_factor and rope.high_freq_factor
            turns = self.trained_context * frequencies / math.tau
            slowed = ((rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        elif rope.rope_type == "yarn":
            start, stop = self._yarn_ramp()
            slowed = ((torch.arange(size // 2) - start) / (stop - start or 0.001)).clamp(0, 1)
        return (frequencies * (1 - slowed) + frequencies / (rope.factor or 1.0) * slowed)[first:end]

    def _yarn_ramp(self) -> tuple[float, float]:
        """The frequencies between which the scaling goes from none to all."""
        rope = self.rope
        start, stop = (
            self.rotary_dim / 2 * math.log(self.trained_context / (beta * math.tau), rope.rope_theta)
            for beta in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            start = math.floor(start)
            stop = math.ceil(stop)
        return max(start, 0), min(stop, self.rotary_dim - 1)
