"""Tensors in a checkpoint's safetensors files, named at first and read only when a back end asks."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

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


class Weights:
    """Finds tensors by name, downloading a shard when one of its tensors is first named."""

    def __init__(self, checkpoint: Checkpoint, prefix: str = "") -> None:
        self._prefix = prefix
        self._checkpoint = checkpoint
        self.shards: dict[str, tuple[Path, dict[str, tuple[str, tuple[int, ...]]]]] = {}

    def __call__(self, name: str, *shape: int) -> StoredWeight:
        model, shard = self._checkpoint.model, self._checkpoint.shard_of(name)
        if shard not in self.shards:
            path = self._checkpoint.file(shard)
            try:
                with safe_open(path, "pt") as file:
                    slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                    self.shards[shard] = path, {key: (s.get_dtype(), tuple(s.get_shape())) for key, s in slices.items()}
            except (SafetensorError, OSError) as error:
                raise MidspanError(f"{path} is damaged or cut short: {error}") from None
        path, tensors = self.shards[shard]
        if name not in tensors:
            raise MidspanError(f"the model {model} has no tensor {name}")
        dtype, stored_shape = tensors[name]
        if stored_shape != shape:
            raise MidspanError(f"{name} of {model} is {list(stored_shape)}, but its config.json implies {list(shape)}")
        if dtype not in _DTYPES:
            raise MidspanError(f"{name} of {model} is stored as {dtype}; only {', '.join(_DTYPES)} are supported")
        return StoredWeight(path, self._prefix + name, shape, _DTYPES[dtype], self._prefix)
