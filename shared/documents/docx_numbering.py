"""Counts clause numbers as Word does. A DOCX holds only the rules for them, and yet its clauses cite each other."""

import re
from collections import defaultdict
from xml.etree.ElementTree import Element

from midspan.shared.documents.docx_package import is_on, value_at

LEVELS = 9
OTHER_NUMERALS = "Some clause numbers are given as 1, 2, 3, where the file writes them in another way."
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}


class Numbering:
    def __init__(self, numbering: Element, styles: Element, notes: list[str]) -> None:
        self._lists = {one.get("numId"): one for one in numbering.findall("num")}
        self._schemes = {one.get("abstractNumId"): one for one in numbering.findall("abstractNum")}
        self._styles = {one.get("styleId"): one for one in styles.findall("style")}
        self._notes = notes
        self._counts: dict[Element, dict[int, int]] = defaultdict(dict)
        """The last number at each level. Lists that share a scheme count on from each other."""
        self._begun: set[tuple[str | None, int]] = set()

    def next_label(self, paragraph: Element) -> str:
        """Counts the paragraph, and gives its number or bullet, if it has one."""
        sources = [paragraph, *self._styles_of(paragraph)]
        list_id = _first(sources, "pPr/numPr/numId")
        scheme = self._scheme(list_id)
        if scheme is None:
            return ""
        depth = int(_first(sources, "pPr/numPr/ilvl") or _depth_of_style(scheme, sources))
        level = self._level(list_id, scheme, depth)
        if level is None:
            return ""
        self._count(list_id, scheme, depth)
        if value_at(level, "numFmt") == "bullet":
            return "  " * min(depth, LEVELS) + "-"

        def spell(placeholder: re.Match[str]) -> str:
            cited = int(placeholder[1]) - 1
            cited_level = self._level(list_id, scheme, cited)
            if cited_level is None:
                return ""
            style = value_at(cited_level, ".//numFmt") or "decimal"
            if is_on(level, "isLgl") and style != "decimalZero":
                style = "decimal"
            return self._numeral(self._counts[scheme][cited] if cited <= depth else _start(cited_level), style)

        return re.sub(r"%([1-9])", spell, value_at(level, "lvlText") or "")

    def _styles_of(self, paragraph: Element) -> list[Element]:
        """Its style, and then those that it is based on."""
        chain: list[Element] = []
        name = value_at(paragraph, "pPr/pStyle")
        while name and name in self._styles and self._styles[name] not in chain:
            chain.append(self._styles[name])
            name = value_at(chain[-1], "basedOn")
        return chain

    def _scheme(self, list_id: str | None) -> Element | None:
        if list_id == "0" or list_id not in self._lists:
            return None
        scheme = self._schemes.get(value_at(self._lists[list_id], "abstractNumId"))
        if scheme is not None and (link := value_at(scheme, "numStyleLink")):
            return next((one for one in self._schemes.values() if value_at(one, "styleLink") == link), scheme)
        return scheme

    def _level(self, list_id: str | None, scheme: Element, depth: int) -> Element | None:
        own = self._lists[list_id].find(f"lvlOverride[@ilvl='{depth}']/lvl")
        return scheme.find(f"lvl[@ilvl='{depth}']") if own is None else own

    def _count(self, list_id: str | None, scheme: Element, depth: int) -> None:
        counts = self._counts[scheme]
        for other in range(LEVELS):
            level = self._level(list_id, scheme, other)
            if level is None:
                continue
            if other > depth:
                # `lvlRestart` names the deepest level that starts this one again, counting from 1.
                if depth < int(value_at(level, "lvlRestart") or other):
                    counts.pop(other, None)
                continue
            override = value_at(self._lists[list_id], f"lvlOverride[@ilvl='{other}']/startOverride")
            starts_anew = override and other == depth and (list_id, depth) not in self._begun
            if starts_anew or other not in counts:
                counts[other] = int(override) if override else _start(level)
            elif other == depth:
                counts[other] += 1
        self._begun.add((list_id, depth))

    def _numeral(self, number: int, style: str) -> str:
        if style in ("none", "bullet"):
            return ""
        if style == "decimalZero":
            return f"{number:02}"
        if style in ("lowerLetter", "upperLetter", "lowerRoman", "upperRoman") and 0 < number < 4000:
            numeral = _letters(number) if style.endswith("Letter") else _roman(number)
            return numeral.upper() if style.startswith("upper") else numeral
        if style != "decimal":
            self._notes.append(OTHER_NUMERALS)
        return str(number)


def _first(sources: list[Element], path: str) -> str | None:
    return next(filter(None, (value_at(source, path) for source in sources)), None)


def _depth_of_style(scheme: Element, sources: list[Element]) -> str:
    """A level may name the style whose paragraphs it numbers."""
    depths = {value_at(level, "pStyle"): level.get("ilvl", "0") for level in scheme.findall("lvl[pStyle]")}
    return next((depths[source.get("styleId")] for source in sources if source.get("styleId") in depths), "0")


def _start(level: Element) -> int:
    return int(value_at(level, "start") or 0)


def _letters(number: int) -> str:
    """After z, Word counts aa, bb, cc."""
    rounds, place = divmod(number - 1, 26)
    return chr(ord("a") + place) * (rounds + 1)


def _roman(number: int) -> str:
    numeral = ""
    for letters, worth in _ROMAN.items():
        times, number = divmod(number, worth)
        numeral += letters * times
    return numeral
