"""One safetensors file, or a GGUF in its place. Tensors are named at first, and read only when a back end asks."""

import math
import mmap
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from midspan.kernels.primitives import Weight
from midspan.shared.loader.checkpoint import Checkpoint, GgufCheckpoint, read_entries
from midspan.shared.protocol.errors import MidspanError

FLOATS = "F32", "BF16", "F16"
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F8_E4M3": torch.float8_e4m3fn}
_DTYPES |= {"U8": torch.uint8, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64}


@dataclass(frozen=True)
class StoredWeight:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int

    @cached_property
    def origin(self) -> str:
        return str(self.path.resolve())

    @property
    def version(self) -> str:
        status = self.path.stat()
        return f"{status.st_size}-{status.st_mtime_ns}"

    def read(self, first: int = 0, end: int | None = None) -> torch.Tensor:
        # Mapped anew each time: pages that stayed mapped would count as resident memory. safetensors would also
        # parse the header anew, and a quantised mixture of experts has tens of thousands of tensors in it.
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        size = math.prod(self.shape) * self.dtype.itemsize
        with self.path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), lead + size, access=mmap.ACCESS_COPY, offset=self.offset - lead)
        rows = torch.frombuffer(pages, dtype=torch.uint8, offset=lead).view(self.shape[0], -1)[first:end]
        return (rows.clone() if lead % self.dtype.itemsize else rows).view(self.dtype).view(len(rows), *self.shape[1:])


class SafetensorsFile:
    def __init__(self, checkpoint: Checkpoint, name: str, prefix: str = "") -> None:
        """`prefix` starts each weight's name, and is not in the file. It keeps two models apart in one back end."""
        self._model = checkpoint.model
        self._path = checkpoint.file(name)
        self._prefix = prefix
        self._gguf = None
        if isinstance(checkpoint, GgufCheckpoint):
            self._gguf = checkpoint.gguf
            self.tensors = checkpoint.entries()
            return
        try:
            with safe_open(self._path, "pt"):  # It checks that the header fits the file.
                self.tensors = read_entries(self._path)
        except (SafetensorError, OSError, ValueError) as error:
            raise MidspanError(f"{self._path} is damaged or cut short: {error}") from None

    def weight(self, name: str, *shape: int, dtypes: Collection[str] = FLOATS) -> Weight:
        model = self._model
        if name not in self.tensors:
            raise MidspanError(f"the model {model} has no tensor {name}")
        dtype, stored_shape, offset = self.tensors[name]
        if dtype not in dtypes:
            raise MidspanError(f"{name} of {model} is stored as {dtype}, but its config implies {' or '.join(dtypes)}")
        if stored_shape != shape and not math.prod(stored_shape) == math.prod(shape) == 1:
            raise MidspanError(f"{name} of {model} is {list(stored_shape)}, but its config.json implies {list(shape)}")
        if self._gguf:
            from midspan.shared.loader.gguf.weight import gguf_weight

            return gguf_weight(self._prefix + name, self._gguf.sources[name])
        return StoredWeight(self._path, self._prefix + name, shape, _DTYPES[dtype], offset)
