"""Replaces the identifiers in some texts that belong together, such as those of one request."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Container, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from cachetools import LRUCache

from midspan.services.scheduler.pseudonyms.finding.finder import Finder, Found
from midspan.services.scheduler.pseudonyms.finding.finds import Find
from midspan.services.scheduler.pseudonyms.finding.lists import RequestList
from midspan.services.scheduler.pseudonyms.finding.passages import passages_of, recased
from midspan.services.scheduler.pseudonyms.reading.phrases import atoms_of
from midspan.services.scheduler.pseudonyms.reading.view import Syntax, View
from midspan.services.scheduler.pseudonyms.reading.words import Edit, edited
from midspan.services.scheduler.pseudonyms.replacing.restorer import Restorer
from midspan.services.scheduler.pseudonyms.replacing.secret import Secret
from midspan.services.scheduler.pseudonyms.replacing.stand_ins import StandIns
from midspan.shared.config.pseudonyms import PseudonymSettings
from midspan.shared.protocol.encoder import Tag
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Preview, Replacement

Tagger: TypeAlias = Callable[[list[str]], Awaitable[list[list[Tag]]]]
"""Runs the name model on passages."""

MAX_CHARACTERS = 2_000_000
CACHED_ITEMS = 200_000
"""The tags or finds that each cache holds, with one more counted for each text. They are offsets, and no text."""
BATCH_CHARACTERS = 4000
"""What the name model is given at once, so that other requests get their turn."""


@dataclass
class Replaced:
    previews: list[Preview]
    """For each text."""
    restorer: Restorer


class Pseudonymiser:
    def __init__(
        self, settings: PseudonymSettings, secret: Secret, tagger: Tagger, markers: Container[str] = ()
    ) -> None:
        """`markers` are the spellings of the served model's own tokens."""
        self._markers = markers
        self._finder = Finder(settings)
        self._secret = secret
        self._tagger = tagger
        self._model: object = None
        self._tags: LRUCache[bytes, list[Tag]] = LRUCache(CACHED_ITEMS, _size)
        self._finds: LRUCache[bytes, Found] = LRUCache(CACHED_ITEMS, lambda found: _size(*found))

    def warm_up(self) -> None:
        """Loads the word lists, which the first request would otherwise wait for."""
        text = (
            "Dear Ms Zorblat, call Acme Ltd on 020 7946 0958 about passport 533380006 and key sk-0123456789abcdefghij."
        )
        self._replace([View(text)], [self._finder.find_in(text, text, [])], keeps_lengths=False, hide=())

    def view(self, text: str, syntax: Syntax = "text") -> View:
        return View(text, syntax, self._markers)

    def follow_model(self, model: object) -> None:
        """Forgets what another name model found."""
        if model != self._model:
            self._model = model
            self._tags.clear()
            self._finds.clear()

    async def replace(
        self, views: Sequence[View], scope: str = "", keeps_lengths: bool = False, hide: Sequence[str] = ()
    ) -> Replaced:
        """What was found earlier is reused only within a `scope`, since a quick answer shows that a text was seen.

        The terms in `hide` are applied after the caches, so no other request can meet them.
        """
        size = sum(len(view.text) for view in views)
        if size > MAX_CHARACTERS:
            message = f"the text has {size:,} characters, and identifiers are looked for in up to {MAX_CHARACTERS:,}"
            raise MidspanError(message, "prompt_too_long")
        keys = [_digest(scope, view.text) for view in views]
        found = {key: self._finds[key] for key in keys if key in self._finds}
        new = {key: view.text for key, view in zip(keys, views, strict=True) if key not in found}
        if new:
            found |= zip(new, await self._find(list(new.values()), scope), strict=True)
            self._finds.update({key: found[key] for key in new})
        return await asyncio.to_thread(self._replace, views, [found[key] for key in keys], keeps_lengths, hide)

    async def preview(self, text: str, hide: Sequence[str] = (), owner: str = "") -> Preview:
        view = await asyncio.to_thread(self.view, text)
        replaced = await self.replace([view], f"preview {owner}", hide=hide)
        return replaced.previews[0]

    async def _find(self, texts: list[str], scope: str) -> list[Found]:
        def cut() -> list[tuple[str, list[tuple[int, int]]]]:
            return [(recased(text), list(passages_of(text))) for text in texts]

        def find() -> list[Found]:
            finds = []
            for text, (cased, spans) in zip(texts, prepared, strict=True):
                moved = [_moved(tag, start) for start, end in spans for tag in tags[cased[start:end]]]
                finds.append(self._finder.find_in(text, cased, moved))
            return finds

        prepared = await asyncio.to_thread(cut)
        tags = await self._tag([cased[start:end] for cased, spans in prepared for start, end in spans], scope)
        return await asyncio.to_thread(find)

    async def _tag(self, passages: list[str], scope: str) -> dict[str, list[Tag]]:
        keys = {passage: _digest(scope, passage) for passage in passages}
        tags = {passage: self._tags[key] for passage, key in keys.items() if key in self._tags}
        waiting = sorted(keys.keys() - tags.keys(), key=lambda passage: (len(passage), passage))
        while waiting:
            batch = [waiting.pop()]
            while waiting and len(batch[0]) * (len(batch) + 1) <= BATCH_CHARACTERS:
                batch.append(waiting.pop())
            tags |= zip(batch, await self._tagger(batch), strict=True)
            self._tags.update({keys[passage]: tags[passage] for passage in batch})
        return tags

    def _replace(self, views: Sequence[View], found: list[Found], keeps_lengths: bool, hide: Sequence[str]) -> Replaced:
        atoms = [atoms_of(view.text) for view in views]
        stand_ins = StandIns(self._secret, atoms, keeps_lengths)
        settled = self._finder.settle(views, atoms, found, RequestList(hide))
        previews = [_preview(view, finds, stand_ins) for view, finds in zip(views, settled, strict=True)]
        return Replaced(previews, stand_ins.restorer)


def _preview(view: View, finds: list[Find], stand_ins: StandIns) -> Preview:
    replacements = []
    for find in finds:
        edits = stand_ins.edits(view.text[find.start : find.end], find.kind)
        written = [
            Edit(*view.written_span(find.start + edit.start, find.start + edit.end), edit.text) for edit in edits
        ]
        if written:
            start, end = view.written_span(find.start, find.end)
            replacements.append(Replacement(start, end, find.kind, edited(view.written, written, start, end)))
    return Preview(
        edited(view.written, (Edit(one.start, one.end, one.pseudonym) for one in replacements)), replacements
    )


def _digest(scope: str, text: str) -> bytes:
    return hashlib.sha256(f"{len(scope)} {scope}{text}".encode("utf-8", "surrogatepass")).digest()


def _moved(tag: Tag, offset: int) -> Tag:
    return Tag(tag.start + offset, tag.end + offset, tag.label, tag.score, tag.private_score)


def _size(*lists: Sequence[object]) -> int:
    return min(sum(map(len, lists)) + 1, CACHED_ITEMS)
