"""Tensors in a checkpoint's safetensors files, named at first and read only when a back end asks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from midspan.kernels.ops import Op, Weight, linears, vectors
from midspan.shared.checkpoint import Checkpoint
from midspan.shared.errors import MidspanError

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class StoredWeight:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    prefix: str = ""
    """Starts its name, and is not in the file. It keeps two models apart in one back end."""

    @cached_property
    def origin(self) -> str:
        return str(self.path.resolve())

    @property
    def version(self) -> str:
        status = self.path.stat()
        return f"{status.st_size}-{status.st_mtime_ns}"

    def read(self, first: int = 0, end: int | None = None) -> torch.Tensor:
        # Opened anew each time: pages of a file that stayed mapped would count as resident memory.
        with safe_open(self.path, "pt") as file:
            rows: torch.Tensor = file.get_slice(self.name.removeprefix(self.prefix))[first:end]
            return rows


class Shard:
    """One safetensors file."""

    def __init__(self, checkpoint: Checkpoint, name: str, prefix: str = "") -> None:
        self._model, self._path, self._prefix = checkpoint.model, checkpoint.file(name), prefix
        try:
            with safe_open(self._path, "pt") as file:
                slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                self.tensors = {key: (part.get_dtype(), tuple(part.get_shape())) for key, part in slices.items()}
        except (SafetensorError, OSError) as error:
            raise MidspanError(f"{self._path} is damaged or cut short: {error}") from None

    def weight(self, name: str, *shape: int) -> StoredWeight:
        model = self._model
        if name not in self.tensors:
            raise MidspanError(f"the model {model} has no tensor {name}")
        dtype, stored_shape = self.tensors[name]
        if stored_shape != shape:
            raise MidspanError(f"{name} of {model} is {list(stored_shape)}, but its config.json implies {list(shape)}")
        if dtype not in _DTYPES:
            raise MidspanError(f"{name} of {model} is stored as {dtype}; only {', '.join(_DTYPES)} are supported")
        return StoredWeight(self._path, self._prefix + name, shape, _DTYPES[dtype], self._prefix)


class Weights:
    """Finds tensors by name, downloading a shard when one of its tensors is first named."""

    def __init__(self, checkpoint: Checkpoint, prefix: str = "") -> None:
        self._prefix = prefix
        self._checkpoint = checkpoint
        self.shards: dict[str, Shard] = {}

    def __call__(self, name: str, *shape: int) -> Weight:
        shard = self._checkpoint.shard_of(name)
        if shard not in self.shards:
            self.shards[shard] = Shard(self._checkpoint, shard, self._prefix)
        return self.shards[shard].weight(name, *shape)


def weights_of(ops: Iterable[Op]) -> Iterator[Weight]:
    for op in ops:
        yield from vectors(op)
        yield from (linear.weight for linear in linears(op))
