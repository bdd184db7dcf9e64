"""The keys under one prefix of a GGUF's metadata. Those that nothing has read can then be refused by name."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from midspan.shared.loader.gguf.header import Array

T = TypeVar("T")


class Metadata:
    def __init__(self, values: Mapping[str, Any], prefix: str) -> None:
        self.prefix = prefix
        self._values = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        self._unread = set(self._values)

    def get(self, key: str, kind: type[T]) -> T | None:
        self._unread.discard(key)
        if key not in self._values:
            return None
        value = self._values[key]
        try:
            return msgspec.convert(value.items() if isinstance(value, Array) else value, kind)
        except msgspec.ValidationError:
            raise self.refusal(key) from None

    def need(self, key: str, kind: type[T]) -> T:
        value = self.get(key, kind)
        if value is None:
            raise ValueError(f"it lacks {self.prefix}{key}")
        return value

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(key), Array)

    def allow(self, key: str, *implemented: object) -> None:
        """The key may be absent, or have one of these values."""
        self._unread.discard(key)
        if key in self._values and self._values[key] not in implemented:
            raise self.refusal(key)

    def refuse_unread(self) -> None:
        if self._unread:
            raise self.refusal(min(self._unread))

    def refusal(self, key: str) -> ValueError:
        return ValueError(f"it sets {self.prefix}{key} to {self._values[key]!r:.80}, which is not implemented")
