"""Follows the whitespace of a JSON answer, so that jump-forward can repeat the layout that the model has chosen."""

from dataclasses import dataclass, replace
from typing import NamedTuple

_QUOTE, _BACKSLASH, _NEWLINE = b'"\\\n'
_WHITESPACE = b" \t\r\n"


class _Bracket(NamedTuple):
    is_object: bool
    indent: bytes
    """That of the line on which it opened."""
    gap: bytes | None
    """The whitespace before its first member, once that has begun."""
    outer: "_Bracket | None"


@dataclass(slots=True)
class JsonLayout:
    """What the text so far shows. It is never changed once made, so a rollback just returns to an earlier one."""

    bracket: _Bracket | None = None
    in_string: bool = False
    escaped: bool = False
    last: int = 0
    """The last byte that was neither whitespace nor within a string."""
    gap: bytes = b""
    """The whitespace since then."""
    indent: bytes = b""
    spaced: bool = False
    """There is whitespace within the JSON, so it is not compact."""

    def after(self, text: bytes) -> "JsonLayout":
        if self.in_string and not self.escaped and _QUOTE not in text and _BACKSLASH not in text:
            return self
        layout = replace(self)
        for byte in text:
            layout._take(byte)
        return layout

    def _take(self, byte: int) -> None:
        if self.in_string:
            self.in_string = self.escaped or byte != _QUOTE
            self.escaped = not self.escaped and byte == _BACKSLASH
            return
        if byte in _WHITESPACE:
            self.gap += bytes([byte])
            self.spaced = self.spaced or self.bracket is not None
            return
        if _NEWLINE in self.gap:
            self.indent = self.gap.rpartition(b"\n")[2]
        if self.bracket and self.bracket.gap is None:
            self.bracket = self.bracket._replace(gap=self.gap)
        if byte in b"{[":
            self.bracket = _Bracket(byte == ord("{"), self.indent, None, self.bracket)
        elif byte in b"}]" and self.bracket:
            self.bracket = self.bracket.outer
        self.in_string = byte == _QUOTE
        self.last = byte
        self.gap = b""

    @property
    def in_object(self) -> bool:
        return not self.in_string and self.bracket is not None and self.bracket.is_object

    @property
    def awaits_key(self) -> bool:
        return self.in_object and self.last in b"{,"

    @property
    def ended_value(self) -> bool:
        """Or a key. A number has ended only once something follows it."""
        return self.in_object and self.last not in b"{,:" and (bool(self.gap) or self.last in b'"}]el')

    @property
    def awaits_space(self) -> bool:
        """After a colon."""
        return self.in_object and self.last == ord(":") and self.spaced and not self.gap

    def before_key(self) -> bytes | None:
        """The whitespace that is still to come, or None if the model has yet to show it."""
        assert self.bracket
        first = self.bracket.gap
        if first is None:
            if not self.gap.endswith(b" "):
                return None
            # Tokenizers leave an indent's last space to the token with the quote, and indents are even.
            return b" " if _NEWLINE in self.gap and self.gap.count(b" ") % 2 else b""
        if _NEWLINE in first:
            return self._rest_of(first)
        return self._rest_of(b" " if self.spaced else b"")

    def before_closing(self) -> bytes:
        assert self.bracket
        first = self.bracket.gap or b""
        line_break, newline, _ = first.partition(b"\n")
        return self._rest_of(line_break + newline + self.bracket.indent if newline else first)

    def _rest_of(self, gap: bytes) -> bytes:
        return gap.removeprefix(self.gap) if gap.startswith(self.gap) else b""
