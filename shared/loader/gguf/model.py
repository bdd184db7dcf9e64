"""A model in one GGUF file or in several parts, opened once a process. It needs no torch."""

import hashlib
import os
import re
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path

import msgspec
from gguf import GGMLQuantizationType

from midspan.shared.loader.gguf.architectures import translate
from midspan.shared.loader.gguf.header import DamagedError, Header, read_header
from midspan.shared.loader.gguf.metadata import Metadata
from midspan.shared.loader.gguf.tensors import FLOATS
from midspan.shared.loader.gguf.tokenizer import GgufTokenizer
from midspan.shared.protocol.errors import MidspanError

DIGEST_BYTES = 256
"""Of each tensor."""
OPEN_MODELS = 4
"""Enough for the served model, its draft model and a private one."""


class GgufModel:
    def __init__(self, path: Path) -> None:
        self.path = path
        with _blaming(path):
            header = _with_other_parts(path, read_header(path))
            config, self.sources = translate(header)
            tokenizer = GgufTokenizer(header.values)
        self._tensors = header.tensors
        types = {tensor.type for tensor in header.tensors.values()}
        self.types = sorted(kind.name for kind in types)
        self.is_quantised = not types.issubset(FLOATS)
        # llama.cpp computes in float32, so an F16 file is no sign that its model's activations fit in float16.
        dtype = "float32" if types == {GGMLQuantizationType.F32} else "bfloat16"
        self.config = config | tokenizer.config() | {"dtype": dtype}
        self._contents = {
            "config.json": self.config.copy,
            "generation_config.json": tokenizer.generation_config,
            "tokenizer.json": tokenizer.tokenizer,
            "tokenizer_config.json": tokenizer.tokenizer_config,
        }
        self._texts: dict[str, str] = {}
        self._descriptors: dict[str, int] = {}

    def text(self, name: str) -> str | None:
        """Of the checkpoint's file by that name, if the GGUF stands for one."""
        if name in self._contents and name not in self._texts:
            with _blaming(self.path):
                self._texts[name] = msgspec.json.encode(self._contents[name]()).decode()
        return self._texts.get(name)

    def written(self, name: str) -> Path | None:
        """The same, for a reader that takes a path. The file has no name, so it goes however this process ends."""
        text = self.text(name)
        if text is None:
            return None
        if name not in self._descriptors:
            try:
                with tempfile.TemporaryFile() as file:
                    file.write(text.encode())
                    self._descriptors[name] = os.dup(file.fileno())
            except OSError as error:
                raise MidspanError(f"cannot write the {name} of {self.path} to a temporary file: {error}") from None
            weakref.finalize(self, os.close, self._descriptors[name])
        os.lseek(self._descriptors[name], 0, os.SEEK_SET)  # On macOS, whoever opens this path shares our position.
        return Path(f"/dev/fd/{self._descriptors[name]}")

    @cached_property
    def digest(self) -> str:
        """Of a sample of every tensor, so that it depends neither on the metadata nor on how the file is split."""
        digest = hashlib.sha256()
        with _blaming(self.path):
            for name, tensor in sorted(self._tensors.items()):
                size = min(tensor.size, DIGEST_BYTES)
                digest.update(f"{name} {tensor.type.name}".encode())
                digest.update(tensor.read((tensor.size - size) // 2, size))
        return digest.hexdigest()[:12]


def open_model(path: Path) -> GgufModel:
    status = path.stat()
    return _opened(path.absolute(), status.st_size, status.st_mtime_ns)


@lru_cache(OPEN_MODELS)
def _opened(path: Path, size: int, modified: int) -> GgufModel:
    return GgufModel(path)


def _with_other_parts(path: Path, first: Header) -> Header:
    """The first part has the metadata, and the others lie beside it under numbered names."""
    keys = Metadata(first.values, "split.")
    count = keys.get("count", int) or 1
    if count == 1:
        return first
    ending = f"-00001-of-{count:05}.gguf"
    if number := keys.get("no", int):
        stem = re.sub(r"-\d{5}-of-\d{5}\.gguf$", "", path.name)
        raise ValueError(f"it is part {number + 1} of {count}; give the first, {stem}{ending}")
    if not path.name.endswith(ending):
        raise ValueError(f"it is the first of {count} parts, which are found by name; it must end in {ending}")
    tensors = dict(first.tensors)
    for number in range(2, count + 1):
        part = path.with_name(f"{path.name.removesuffix(ending)}-{number:05}-of-{count:05}.gguf")
        with _blaming(part):
            tensors |= read_header(part).tensors
    stated = keys.need("tensors.count", int)
    if len(tensors) != stated:
        raise DamagedError(f"its parts have {len(tensors)} tensors, not {stated}")
    return Header(first.values, tensors)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MidspanError(f"cannot read {path}: {error.strerror or error}") from None
    except DamagedError as error:
        raise MidspanError(f"{path} is damaged or cut short: {error}") from None
    except ValueError as error:
        raise MidspanError(f"the GGUF file {path} is not supported: {error}") from None
