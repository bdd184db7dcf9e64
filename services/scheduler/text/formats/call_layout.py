"""The fixed text around a format's calls. It is what a forced call's grammar holds, and what a prompt shows."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

NAME = "\0"
"""Stands for the tool's name in a heading."""
QUOTED_NAME = "\1"
"""Stands for the name as a JSON string."""
NUMBER = "\2"
"""Stands for the call's number. Under a grammar, the model chooses it."""
OBJECT_HEADING = f'{{"name": {QUOTED_NAME}, "arguments": '
_NUMBER_PATTERN = "[0-9]{1,4}"

Mark: TypeAlias = Callable[[str], str]
"""Marks the control tokens in trusted text, so that they are tokenized as such."""


def lark_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _with_name(text: str, name: str) -> str:
    return text.translate({ord(NAME): name, ord(QUOTED_NAME): json.dumps(name, ensure_ascii=False)})


def lark_symbols(text: str, marker_ids: Mapping[str, int], name: str = "") -> str:
    """Fixed text in Lark. To llguidance a marker's token does not match the marker's text, so it is named by its id.

    The tool's name goes in afterwards, so that it stays text whatever it spells.
    """
    symbols = []
    for part in re.split(f"({'|'.join(map(re.escape, [NUMBER, *marker_ids]))})", text):
        if part in marker_ids:
            symbols.append(f"<[{marker_ids[part]}]>")
        elif part == NUMBER:
            symbols.append(f"/{_NUMBER_PATTERN}/")
        elif part:
            symbols.append(lark_literal(_with_name(part, name)))
    return " ".join(symbols)


class CallLayout(NamedTuple):
    """`first`, then each call as `heading`, its arguments and `ending`, with `between` between them, then `last`."""

    heading: str
    ending: str = ""
    first: str = ""
    between: str = ""
    last: str = ""
    parallel: bool = True
    """Whether an answer can have several calls."""

    def heading_pattern(self, name: str) -> re.Pattern[str]:
        parts = [re.escape(_with_name(part, name)) for part in self.heading.split(NUMBER)]
        return re.compile(_NUMBER_PATTERN.join(parts))

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """Each call is a name, and its arguments in JSON."""
        written = [
            _with_name(self.heading.replace(NUMBER, str(number)), name) + arguments + self.ending
            for number, (name, arguments) in enumerate(calls)
        ]
        return self.first + self.between.join(written) + self.last

    def marked(self, mark: Mark) -> "CallLayout":
        return CallLayout(
            mark(self.heading), mark(self.ending), mark(self.first), mark(self.between), mark(self.last), self.parallel
        )

    def lark_rules(self, names: Sequence[str], marker_ids: Mapping[str, int], parallel: bool) -> list[str]:
        """Rules that begin at `calls`. `json0`, `json1` and so on stand for the arguments of each name in turn."""

        def fixed(text: str, name: str = "") -> str:
            return lark_symbols(text, marker_ids, name)

        more = f"({fixed(self.between)} call)*" if parallel and self.parallel else ""
        calls = [f"{fixed(self.heading, name)} json{index}" for index, name in enumerate(names)]
        return [
            f"calls: {fixed(self.first)} call {more} {fixed(self.last)}",
            f"call: ({' | '.join(calls)}) {fixed(self.ending)}",
        ]

    def mark_history(self, content: str, names: Collection[str], mark: Mark) -> str | None:
        """An earlier answer with its markers marked, if it ends in whole calls to offered tools in this layout."""
        heading = re.escape(self.heading)
        heading = heading.replace(NAME, r"([^\s<\[]{1,256})").replace(QUOTED_NAME, r'"([^"]{1,256})"')
        found = re.compile(re.escape(self.first) + heading).search(content)
        if not found:
            return None
        next_heading = re.compile(re.escape(self.between) + heading)
        before = content[: found.start()]
        calls = []
        end = 0
        while found:
            try:
                _, end = json.JSONDecoder().raw_decode(content, found.end())
            except (ValueError, RecursionError):
                return None
            if found[1] not in names or not content.startswith(self.ending, end):
                return None
            calls.append((found[1], content[found.end() : end]))
            end += len(self.ending)
            found = next_heading.match(content, end)
        if content[end:].rstrip() != self.last:
            return None
        return before + self.marked(mark).write(calls) + content[end + len(self.last) :]
