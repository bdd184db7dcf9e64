"""Joins the finders: what identifies someone in each text of a request, with the operator's lists applied."""

from collections.abc import Sequence
from typing import NamedTuple

from midspan.services.scheduler.pseudonyms.finding.addresses import find_addresses
from midspan.services.scheduler.pseudonyms.finding.contacts import find_emails, find_ips, find_phones
from midspan.services.scheduler.pseudonyms.finding.credentials import find_credentials
from midspan.services.scheduler.pseudonyms.finding.earlier_answers import with_restored_words
from midspan.services.scheduler.pseudonyms.finding.finds import Find, coverage, without_overlaps
from midspan.services.scheduler.pseudonyms.finding.lists import OperatorList, RequestList
from midspan.services.scheduler.pseudonyms.finding.names import find_names, find_other_labels
from midspan.services.scheduler.pseudonyms.finding.numbers import find_cards, find_ibans, find_ids
from midspan.services.scheduler.pseudonyms.finding.public import PublicKnowledge
from midspan.services.scheduler.pseudonyms.finding.spreading import Mentions
from midspan.services.scheduler.pseudonyms.finding.tagged import tagged_words
from midspan.services.scheduler.pseudonyms.reading.generic_words import is_generic
from midspan.services.scheduler.pseudonyms.reading.phrases import Atom
from midspan.services.scheduler.pseudonyms.reading.view import View
from midspan.services.scheduler.pseudonyms.reading.words import WORD
from midspan.shared.config.pseudonyms import PseudonymSettings
from midspan.shared.protocol.encoder import Tag

_BY_SHAPE = find_credentials, find_emails, find_ibans, find_ips, find_cards, find_ids
"""The surest first, since that one names what two of them find."""
_NAMES = "person", "organisation", "address", "listed"


class Found(NamedTuple):
    private: list[Find]
    public: list[Find]


class Finder:
    """Its methods are safe to call from any thread."""

    def __init__(self, settings: PseudonymSettings) -> None:
        self._hides_public_names = settings.hide_public_names
        self._always = OperatorList(settings.always_hide, "--always-hide") if settings.always_hide else None
        self._never = OperatorList(settings.never_hide, "--never-hide") if settings.never_hide else None

    def find_in(self, text: str, recased: str, tags: list[Tag]) -> Found:
        """What one text shows by itself. It depends on no list, so it can be cached."""
        words = tagged_words(text, recased, tags)
        finds = [find for finder in _BY_SHAPE for find in finder(text)]
        addresses = list(find_addresses(text, words))
        in_address = coverage(text, addresses)
        for phone in find_phones(text):
            # A house number beside a postcode looks like a phone number.
            if 0 in in_address[phone.start : phone.end] or text[phone.start] in "+(0":
                finds.append(phone)
        finds += addresses
        knowledge = None if self._hides_public_names else PublicKnowledge(text)
        public = []
        for name in find_names(text, words):
            if knowledge and knowledge.has(name):
                public.append(name)
            else:
                finds.append(name)
        return Found(without_overlaps(text, [*finds, *find_other_labels(words)]), public)

    def settle(
        self, views: Sequence[View], atoms: Sequence[list[Atom]], found: Sequence[Found], hide: RequestList
    ) -> list[list[Find]]:
        """Applies the lists, the request's own too, and adds every other mention of a find, in any of the texts."""
        texts = [view.text for view in views]
        always = _listed(self._always, texts, atoms)
        spared = list(map(coverage, texts, _listed(self._never, texts, atoms)))
        mentions = Mentions()
        direct = []
        for index, text in enumerate(texts):
            finds = _unless_spared(text, found[index].private, spared[index])
            listed = _longest_first([*always[index], *hide.find(text, atoms[index])])
            direct.append(without_overlaps(text, _with_listed(text, finds, listed)))
            for find in direct[index]:
                mentions.learn(text[find.start : find.end], find.kind)
        settled = []
        for index, text in enumerate(texts):
            others = _unless_spared(text, list(mentions.find(text, atoms[index])), spared[index])
            others = _outside_public_names(text, others, found[index].public)
            settled.append(without_overlaps(text, _widest_first(text, direct[index], others)))
        return with_restored_words(views, atoms, settled)


def _listed(operator_list: OperatorList | None, texts: Sequence[str], atoms: Sequence[list[Atom]]) -> list[list[Find]]:
    if not operator_list:
        return [[] for _ in texts]
    entries = operator_list.entries()
    return [list(operator_list.find(text, its_atoms, entries)) for text, its_atoms in zip(texts, atoms, strict=True)]


def _longest_first(listed: list[Find]) -> list[Find]:
    """Puts two lists' phrases in the order that one list would give. Patterns keep theirs."""
    patterns = [find for find in listed if find.kind == "pattern"]
    phrases = [find for find in listed if find.kind != "pattern"]
    return patterns + sorted(phrases, key=lambda find: (find.start, -find.end))


def _with_listed(text: str, finds: list[Find], listed: list[Find]) -> list[Find]:
    """What was found anyway keeps its kind, so that a listed card number still gets a valid checksum."""
    patterns = [find for find in listed if find.kind == "pattern"]
    entries = [find for find in listed if find.kind != "pattern"]
    return _widest_first(text, without_overlaps(text, _widest_first(text, finds, patterns, over_codes=True)), entries)


def _widest_first(text: str, finds: list[Find], others: list[Find], over_codes: bool = False) -> list[Find]:
    """One of the `others` goes first if it holds the whole of each find that it touches, and more."""
    inside = coverage(text, (find._replace(start=find.start + 1) for find in finds)) + b"\0"
    """1 where a cut would part a find."""
    in_code = coverage(text, (find for find in finds if not over_codes and find.kind not in _NAMES))
    spans = {(find.start, find.end) for find in finds}
    wider = []
    for other in others:
        start, end, _ = other
        if not (inside[start] or inside[end] or (start, end) in spans or 1 in in_code[start:end]):
            wider.append(other)
    return wider + finds + others


def _unless_spared(text: str, finds: list[Find], spared: bytearray) -> list[Find]:
    """A find stays whole unless the list covers all that tells it apart. "Smith" does not spare "Jo Smith"."""

    def is_spared(find: Find) -> bool:
        others = (word[0] for word in WORD.finditer(text, find.start, find.end) if 0 in spared[slice(*word.span())])
        return 1 in spared[find.start : find.end] and all(map(is_generic, others))

    return [find for find in finds if not is_spared(find)]


def _outside_public_names(text: str, mentions: list[Find], public: list[Find]) -> list[Find]:
    """A client called Marie leaves Marie Curie as she is. One called Curie does not."""
    ends = {name.start: name.end for name in public if name.kind == "person"}
    return [one for one in mentions if ends.get(one.start, 0) <= one.end or not text.startswith(" ", one.end)]
