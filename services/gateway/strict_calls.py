"""Checks the calls that a model chose to make to `strict` tools. No grammar holds those, as one does a forced call."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from midspan.shared.json_schema.validation import check_json
from midspan.shared.protocol.jobs import Choice

NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class CallPiece(Protocol):
    name: str | None
    """Only a call's first piece has it."""
    arguments: str


class StrictCalls:
    def __init__(self, schemas: Mapping[str, dict[str, Any] | None]) -> None:
        self._schemas = schemas
        self._open: dict[int, list[tuple[str, list[str]]]] = {}
        self.finished: list[tuple[str, list[str]]] = []
        """Each call's name and the pieces of its arguments, from when its choice ends until it is checked."""

    def note(self, choice: Choice, pieces: Iterable[CallPiece]) -> None:
        if not self._schemas:
            return
        calls = self._open.setdefault(choice.index, [])
        for piece in pieces:
            if piece.name:
                calls.append((piece.name, []))
            calls[-1][1].append(piece.arguments)
        # An answer that ran out of tokens says so itself.
        if choice.finish_reason == "stop":
            self.finished += (call for call in calls if call[0] in self._schemas)

    async def check(self) -> None:
        """Raises `invalid_output` for a call that breaks its schema."""
        while self.finished:
            name, arguments = self.finished.pop(0)
            await check_json(f"the call to {name!r}", self._schemas[name] or NO_ARGUMENTS, "".join(arguments))
