"""A GGUF file's metadata, and where its tensors lie.

The gguf package's own reader builds numpy arrays for every token of the vocabulary, which takes seconds in each
process, and it follows a damaged count without end. Here an array stays bytes until it is asked for.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from midspan.shared.loader.foreign import has_gguf_magic

VERSIONS = 2, 3
MAX_COUNT = 2**22
"""Of keys, of tensors, and of an array's items."""
MAX_STRING_BYTES = 2**26
MAX_AXES = 4

_LENGTH = struct.Struct("<Q")
_SCALARS: dict[int, str] = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}


class DamagedError(ValueError):
    """The bytes are not a whole GGUF file. A plain ValueError is for one that is sound, and not supported."""


class Tensor(NamedTuple):
    path: Path
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    offset: int

    @property
    def size(self) -> int:
        """In bytes."""
        block_values, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_values * block_bytes

    def read(self, start: int, size: int) -> bytearray:
        content = bytearray(size)
        with self.path.open("rb") as file:
            file.seek(self.offset + start)
            if file.readinto(content) != size:
                raise DamagedError(f"{self.path} has become shorter since it was opened")
        return content


@dataclass(frozen=True, repr=False)
class Array:
    kind: int
    count: int
    content: bytes

    def __repr__(self) -> str:
        return f"a list of {self.count}"

    def items(self) -> list[Any]:
        if self.kind != GGUFValueType.STRING:
            return list(np.frombuffer(self.content, _SCALARS[self.kind]).tolist())
        cursor = _Cursor(self.content)
        return [cursor.string() for _ in range(self.count)]


class Header(NamedTuple):
    values: dict[str, Any]
    tensors: dict[str, Tensor]


def read_header(path: Path) -> Header:
    """Every tensor is checked to lie within the file."""
    if not has_gguf_magic(path):
        raise DamagedError(f"it has {path.stat().st_size:,} bytes, which do not start with GGUF")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pages:
        cursor = _Cursor(pages)
        cursor.take(4)
        _check_version(cursor.number("<I"))
        tensor_count = cursor.count()
        key_count = cursor.count()
        values: dict[str, Any] = {}
        for _ in range(key_count):
            key = cursor.new_name(values)
            values[key] = cursor.value()
        tensors: dict[str, Tensor] = {}
        for _ in range(tensor_count):
            name = cursor.new_name(tensors)
            tensors[name] = cursor.tensor(path, name)
        file_bytes = len(pages)
    alignment = values.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise DamagedError(f"its general.alignment is {alignment!r:.80}")
    start = cursor.position + -cursor.position % alignment
    tensors = {name: tensor._replace(offset=start + tensor.offset) for name, tensor in tensors.items()}
    _check_places(tensors, alignment, file_bytes)
    return Header(values, tensors)


def _check_version(version: int) -> None:
    if version in [known << 24 for known in VERSIONS]:
        raise ValueError("it is big-endian")
    if version not in VERSIONS:
        raise ValueError(f"it is in version {version} of GGUF, not 2 or 3")


def _check_places(tensors: dict[str, Tensor], alignment: int, file_bytes: int) -> None:
    """Tensors follow one another, with only padding between them."""
    names = sorted(tensors, key=lambda name: tensors[name].offset)
    for name, following in pairwise(names):
        end = tensors[name].offset + tensors[name].size
        if tensors[following].offset != end + -end % alignment:
            raise DamagedError(f"{following} does not start where {name} ends")
    needed = max((tensor.offset + tensor.size for tensor in tensors.values()), default=0)
    if needed > file_bytes:
        raise DamagedError(f"it has {file_bytes:,} bytes, and its tensors need {needed:,}")


class _Cursor:
    def __init__(self, content: bytes | mmap.mmap) -> None:
        self._content = content
        self.position = 0

    def take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if self.position > len(self._content):
            raise DamagedError("it ends within its header")
        return self._content[start : self.position]

    def number(self, layout: str) -> Any:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def count(self, limit: int = MAX_COUNT) -> int:
        count = int.from_bytes(self.take(_LENGTH.size), "little")
        if count > limit:
            raise DamagedError(f"its header has a length of {count:,}")
        return count

    def string(self) -> str:
        try:
            return self.take(self.count(MAX_STRING_BYTES)).decode()
        except UnicodeDecodeError:
            raise DamagedError("its header has text that is not UTF-8") from None

    def new_name(self, known: dict[str, Any]) -> str:
        name = self.string()
        if name in known:
            raise DamagedError(f"it has {name!r:.80} twice")
        return name

    def value(self) -> Any:
        kind = self.number("<I")
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind == GGUFValueType.ARRAY:
            return self._array()
        value = self.number(_layout_of(kind))
        # The shortest decimal that rounds to this float32 is what the original config had: 1e-05, say.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def _array(self) -> Array:
        kind = self.number("<I")
        count = self.count()
        if kind != GGUFValueType.STRING:
            return Array(kind, count, self.take(count * struct.calcsize(_layout_of(kind))))
        end = self.position
        try:
            for _ in range(count):
                end += _LENGTH.size + _LENGTH.unpack_from(self._content, end)[0]
        except (struct.error, OverflowError):
            raise DamagedError("it ends within its header") from None
        return Array(kind, count, self.take(end - self.position))

    def tensor(self, path: Path, name: str) -> Tensor:
        axes = self.number("<I")
        if not 1 <= axes <= MAX_AXES:
            raise DamagedError(f"{name!r:.80} has {axes} axes")
        sizes = [self.number("<Q") for _ in range(axes)]
        number = self.number("<I")
        if number not in GGML_QUANT_SIZES:
            raise ValueError(f"{name} has the type number {number}, which the installed gguf package does not know")
        kind = GGMLQuantizationType(number)
        if not all(sizes) or sizes[0] % GGML_QUANT_SIZES[kind][0]:
            raise DamagedError(f"{name} has the sizes {sizes}, which {kind.name} cannot have")
        return Tensor(path, kind, tuple(reversed(sizes)), self.number("<Q"))


def _layout_of(kind: int) -> str:
    if kind not in _SCALARS:
        raise DamagedError(f"its header has a value of type {kind}")
    return _SCALARS[kind]
