"""A GGUF's tensor as a weight. Each read decodes only the rows that it is asked for."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from gguf import GGMLQuantizationType, dequantize

from midspan.kernels.primitives import Grid, Weight
from midspan.shared.loader.gguf.header import Tensor
from midspan.shared.loader.gguf.tensors import Source
from midspan.shared.loader.views import Unpaired

_DTYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}


@dataclass(frozen=True)
class GgufWeight:
    name: str
    tensor: Tensor
    added: float
    """What the converter added to its values."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.added else _DTYPES.get(self.tensor.type, torch.float32)

    @property
    def grid(self) -> Grid:
        return "int4" if self.tensor.type == GGMLQuantizationType.Q4_0 and not self.added else ""

    @cached_property
    def origin(self) -> str:
        return str(self.tensor.path.resolve())

    @property
    def version(self) -> str:
        status = self.tensor.path.stat()
        return f"{status.st_size}-{status.st_mtime_ns}"

    def read(self, first: int = 0, end: int | None = None) -> torch.Tensor:
        rows = range(self.shape[0])[first:end]
        if not rows:
            return torch.empty(0, *self.shape[1:], dtype=self.dtype)
        if len(self.shape) == 1:  # A vector's blocks lie along its only axis.
            return self._decode(self.tensor.read(0, self.tensor.size), 1)[0, first:end]
        row_bytes = self.tensor.size // self.shape[0]
        return self._decode(self.tensor.read(rows.start * row_bytes, len(rows) * row_bytes), len(rows))

    def _decode(self, content: bytearray, rows: int) -> torch.Tensor:
        kind = self.tensor.type
        if kind in _DTYPES:
            values = torch.frombuffer(content, dtype=_DTYPES[kind]).view(rows, -1)
        else:
            with np.errstate(all="ignore"):
                decoded = dequantize(np.frombuffer(content, np.uint8).reshape(rows, -1), kind)
            if not np.isfinite(decoded).all():
                raise ValueError(f"{self.name} is not finite, so {self.tensor.path} is damaged")
            values = torch.from_numpy(decoded)
        return values.float() - self.added if self.added else values


def gguf_weight(name: str, source: Source) -> Weight:
    """As the original checkpoint has it."""
    weight = GgufWeight(name, source.tensor, source.added)
    head_dim = source.paired_head_dim
    return Unpaired(weight, head_dim, head_dim) if head_dim else weight
