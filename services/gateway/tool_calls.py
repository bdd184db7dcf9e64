"""Finds tool calls in an answer as it is written. It reads a character at a time, so deltas may end anywhere.

A call is a JSON object with a `name` and `arguments` or `parameters`. It stands within <tool_call> tags, alone or in
a list, or bare at the very start. Whatever turns out not to be a call to an offered tool stays text.
"""

import json
import re
from collections.abc import Callable, Set
from dataclasses import dataclass

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_HEADING = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


@dataclass(slots=True)
class Call:
    """A call's start, which has its name, or more of its arguments."""

    number: int
    name: str | None
    arguments: str


class CallReader:
    def __init__(self, names: Set[str], parallel: bool = True) -> None:
        self._names = names
        self._parallel = parallel
        self.calls = 0
        self._state: Callable[[str], None] = self._at_start
        self._held = ""
        """What is not yet known to be text."""
        self._object_at = self._depth = 0
        self._quoted = self._escaped = False
        self._pieces: list[str | Call] = []

    def read(self, text: str, last: bool) -> list[str | Call]:
        if not self._names:
            return [text] if text else []
        for letter in text:
            self._state(letter)
        if last and self._state != self._after_call:
            self._say(self._held)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _say(self, text: str) -> None:
        if self._pieces and isinstance(before := self._pieces[-1], str):
            self._pieces[-1] = before + text
        elif text:
            self._pieces.append(text)

    def _tell(self, name: str | None, arguments: str) -> None:
        self.calls += bool(name)
        if self.calls > 1 and not self._parallel:
            return
        if not name and self._pieces and isinstance(before := self._pieces[-1], Call):
            before.arguments += arguments
        else:
            self._pieces.append(Call(self.calls - 1, name, arguments))

    def _back_to_text(self, letter: str = "") -> None:
        self._say(self._held)
        self._held, self._state = "", self._in_text
        if letter:
            self._in_text(letter)

    def _open_object(self) -> None:
        self._object_at, self._depth, self._quoted = len(self._held), 1, False
        self._held, self._state = self._held + "{", self._in_object

    def _follow(self, letter: str) -> int:
        """Keeps the depth of JSON's objects, and returns how this character changes it."""
        change = 0 if self._quoted else (letter == "{") - (letter == "}")
        if letter == '"' and not self._escaped:
            self._quoted = not self._quoted
        self._escaped = self._quoted and letter == "\\" and not self._escaped
        self._depth += change
        return change

    # The states.

    def _at_start(self, letter: str) -> None:
        if letter == "{":
            return self._open_object()
        if not letter.isspace():
            self._state = self._in_text
        return self._in_text(letter)

    def _in_text(self, letter: str) -> None:
        # Space before a call is not part of the text.
        if (tag := (self._held + letter).lstrip()) == OPEN:
            self._state = self._before_object
        elif not OPEN.startswith(tag):
            self._say(self._held)
            self._held = ""
            if letter != "<" and not letter.isspace():
                return self._say(letter)
        self._held += letter
        return None

    def _before_object(self, letter: str) -> None:
        if letter == "{":
            self._open_object()
        elif letter.isspace() or letter == "[":
            self._held += letter
        else:
            self._back_to_text(letter)

    def _in_object(self, letter: str) -> None:
        self._held += letter
        if self._follow(letter) > 0 and (found := _HEADING.fullmatch(self._held, self._object_at)):
            if found[1] in self._names:
                self._tell(found[1], "{")
                self._held, self._state = "", self._in_arguments
        elif not self._depth:
            self._take_whole_object()

    def _take_whole_object(self) -> None:
        """Its keys came in another order, or its arguments are missing or a string."""
        try:
            call = json.loads(self._held[self._object_at :])
            arguments = call.get("arguments", call.get("parameters")) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
        except (ValueError, RecursionError):
            return self._back_to_text()
        if not (isinstance(name := call.get("name"), str) and name in self._names and isinstance(arguments, dict)):
            return self._back_to_text()
        self._tell(name, written)
        self._held, self._state = "", self._after_call
        return None

    def _in_arguments(self, letter: str) -> None:
        self._tell(None, letter)
        if self._follow(letter) and self._depth == 1:
            self._state = self._after_arguments

    def _after_arguments(self, letter: str) -> None:
        self._follow(letter)
        if not self._depth:
            self._state = self._after_call
        elif letter == "<" and not self._quoted:  # The model left out a brace.
            self._held, self._state = letter, self._after_call

    def _after_call(self, letter: str) -> None:
        if not self._held and (letter.isspace() or letter in ",;]"):
            return
        if not self._held and letter == "{":
            self._open_object()
        elif (tag := self._held + letter) == OPEN:
            self._held, self._state = tag, self._before_object
        elif CLOSE.startswith(tag) or OPEN.startswith(tag):
            self._held = "" if tag == CLOSE else tag
        else:
            self._back_to_text(letter)
