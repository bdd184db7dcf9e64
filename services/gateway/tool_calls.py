"""Finds tool calls, in any family's form, in an answer as it is written. Deltas may end anywhere.

Whatever turns out not to be a call to an offered tool stays text.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

from midspan.services.gateway.dialect import Json
from midspan.services.gateway.parameters import member, strict_json
from midspan.services.gateway.stream_buffer import StreamBuffer, Waits
from midspan.shared.protocol import markers

FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END = "<function=", "</function>", "<parameter=", "</parameter>"
_OPENERS, _CLOSERS = (*markers.OPENERS, FUNCTION), (*markers.CLOSERS, FUNCTION_END)
_HEADING = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_SPACE, _BETWEEN_CALLS = re.compile(r"\s*"), re.compile(r"[\s,;\]]*")
_WORD, _NAME, _VALUE = re.compile(r"[^\s<\[]*"), re.compile(r"[^\n<>\[{`]*"), re.compile(r"[^<\n]*")
_UNQUOTED, _QUOTED = re.compile(r'[^{}"<]*'), re.compile(r'[^"\\]*')


@dataclass(slots=True)
class Call:
    """A call's start, which has its name, or more of its arguments."""

    number: int
    name: str | None
    arguments: str


class CallReader:
    def __init__(self, schemas: Mapping[str, Json | None], parallel: bool = True) -> None:
        self._schemas = schemas
        self._parallel = parallel
        self.calls = 0
        self._buffer = StreamBuffer()
        self._in_arguments = False
        self._pieces: list[str | Call] = []
        self._parser = self._answer()

    def read(self, text: str, last: bool) -> list[str | Call]:
        if not self._schemas:
            return [text] if text else []
        self._buffer.feed(text, last)
        next(self._parser, None)
        if self._in_arguments:
            self._tell(self._buffer.release())
        pieces, self._pieces = self._pieces, []
        return [_joined(list(run)) for _, run in groupby(pieces, lambda one: getattr(one, "number", None))]

    def _say(self) -> None:
        if text := self._buffer.release():
            self._pieces.append(text)

    def _tell(self, arguments: str, name: str | None = None) -> None:
        self.calls += bool(name)
        if arguments and (self.calls == 1 or self._parallel):
            self._pieces.append(Call(self.calls - 1, name, arguments))

    def _begin(self, name: str) -> bool:
        """If the tool is on offer, what has been held was the heading of a call to it."""
        if name in self._schemas:
            self._buffer.release()
            self._tell("{", name)
        return name in self._schemas

    def _answer(self) -> Waits[None]:
        buffer = self._buffer
        yield from buffer.run(_SPACE)
        yield from self._calls((yield from buffer.take("{", *_OPENERS)))
        while True:
            yield from buffer.run(_SPACE)  # Space before a call is not part of the text.
            if opener := (yield from buffer.take(*_OPENERS)):
                yield from self._calls(opener)
            elif (yield from buffer.letter()):
                buffer.at_hand(_WORD)
            else:
                return self._say()
            self._say()

    def _calls(self, opener: str) -> Waits[None]:
        buffer = self._buffer
        while opener and (yield from self._call(opener)):
            yield from buffer.run(_BETWEEN_CALLS)
            while (yield from buffer.take(*_CLOSERS)):
                yield from buffer.run(_BETWEEN_CALLS)
            if not (yield from buffer.sees("{", *_OPENERS)) and buffer.ends_within(*_OPENERS, *_CLOSERS):
                while (yield from buffer.letter()):  # The answer was cut off in a marker.
                    pass
            buffer.release()
            opener = yield from buffer.take("{", *_OPENERS)

    # Each form returns whether it found a call. If it did not, all that it took is still held.

    def _call(self, opener: str) -> Waits[bool]:
        buffer = self._buffer
        if opener == "{":
            return (yield from self._object())
        if opener == FUNCTION:
            return (yield from self._function())
        if opener == markers.CALL_BEGIN:
            return (yield from self._deepseek())
        yield from buffer.run(_SPACE)
        if not (yield from buffer.sees(*_OPENERS)) and (yield from buffer.take("[")):
            yield from buffer.run(_SPACE)
        if inner := (yield from buffer.take("{", FUNCTION, markers.CALL_BEGIN)):
            return (yield from self._call(inner))
        return opener == markers.TOOL_CALLS and (yield from self._mistral())

    def _name(self) -> Waits[str]:
        return (yield from self._buffer.run(_NAME)).strip()

    def _mistral(self) -> Waits[bool]:
        name = yield from self._name()
        if (yield from self._buffer.take(markers.CALL_ID)):
            yield from self._name()
        yield from self._buffer.take(markers.ARGS)
        return (yield from self._named(name))

    def _deepseek(self) -> Waits[bool]:
        """V3.1 has the name before the separator. V3 and R1 have "function" there, and fence the arguments."""
        buffer, name = self._buffer, (yield from self._name())
        if not (yield from buffer.take(markers.SEPARATOR)):
            return False
        if name == "function":
            name = (yield from self._name()) or name
        yield from buffer.run(_SPACE)
        fenced = yield from buffer.take("```json", "```")
        if (found := (yield from self._named(name))) and fenced:
            yield from buffer.run(_SPACE)
            yield from buffer.take("```", "``", "`")
        return found

    def _function(self) -> Waits[bool]:
        """Qwen3-Coder's. An argument is told once it is whole, when its type is known."""
        buffer, name = self._buffer, (yield from self._name())
        if not ((yield from buffer.take(">")) and name in self._schemas):
            return False
        yield from buffer.run(_SPACE)
        if not (yield from buffer.sees(PARAMETER, *_CLOSERS)):
            return (yield from self._named(name))
        self._begin(name)
        comma = ""
        while (yield from buffer.take(PARAMETER)):
            key = yield from self._name()
            yield from buffer.take(">")
            if (value := (yield from self._value())) is None:
                return True
            self._tell(comma + member(self._schemas[name], key, value))
            comma = ", "
            yield from buffer.run(_SPACE)
        self._tell("}")
        return True

    def _value(self) -> Waits[str | None]:
        """None if the answer ends in it."""
        buffer = self._buffer
        buffer.release()
        # The model sometimes leaves out the closing tag.
        while not (yield from buffer.sees(PARAMETER_END, f"\n{PARAMETER}", f"\n{FUNCTION_END}")):
            if not (yield from buffer.letter()):
                return None
            buffer.at_hand(_VALUE)
        value = buffer.release().removeprefix("\n")
        return value.removesuffix("\n") if (yield from buffer.take(PARAMETER_END)) else value

    def _named(self, name: str) -> Waits[bool]:
        yield from self._buffer.run(_SPACE)
        if found := bool((yield from self._buffer.take("{"))) and self._begin(name):
            yield from self._arguments()
        return found

    def _object(self) -> Waits[bool]:
        """JSON with a `name`, and `arguments` or `parameters`."""
        start = len(self._buffer.held) - 1
        depth = 1 + (change := (yield from self._brace()))
        if change > 0 and (heading := _HEADING.fullmatch(self._buffer.held, start)) and self._begin(heading[1]):
            yield from self._arguments()
            yield from self._close(1)
            return True
        return bool(change) and (yield from self._close(depth)) and self._whole_object(self._buffer.held[start:])

    def _whole_object(self, text: str) -> bool:
        """Its keys came in another order, or its arguments are missing or a string."""
        try:
            call = json.loads(text)
            arguments = call.get("arguments", call.get("parameters")) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            written = strict_json(arguments)
        except (ValueError, RecursionError):
            return False
        if not (isinstance(name := call.get("name"), str) and isinstance(arguments, dict) and self._begin(name)):
            return False
        self._tell(written[1:])
        return True

    def _arguments(self) -> Waits[None]:
        self._in_arguments = True
        yield from self._close(1)
        self._in_arguments = False
        self._tell(self._buffer.release())

    def _close(self, depth: int) -> Waits[bool]:
        """Takes the rest of that many open objects, and says whether it was all there."""
        while depth and (change := (yield from self._brace())):
            depth += change
        return not depth

    def _brace(self) -> Waits[int]:
        """Takes JSON up to its next brace, and returns the change in depth: 0 at the end, or where a tag cuts in."""
        buffer = self._buffer
        while True:
            yield from buffer.run(_UNQUOTED)
            if (mark := (yield from buffer.take("{", "}", '"'))) != '"':
                return (mark == "{") - (mark == "}")
            yield from buffer.run(_QUOTED)
            while (yield from buffer.letter()) == "\\":
                yield from buffer.letter()
                yield from buffer.run(_QUOTED)


def _joined(run: list[str | Call]) -> str | Call:
    text = "".join(piece if isinstance(piece, str) else piece.arguments for piece in run)
    return text if isinstance(first := run[0], str) else Call(first.number, first.name, text)
