"""The rewrite that puts stand-ins into a request. Unlike the others it waits for another service."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from midspan.services.scheduler.pseudonyms.pseudonymiser import Pseudonymiser
from midspan.services.scheduler.pseudonyms.reading.view import Syntax, View
from midspan.services.scheduler.pseudonyms.replacing.restorer import Restorer
from midspan.services.scheduler.text.grammar.constraint import forces_call
from midspan.services.scheduler.text.output.restoring import RestoringFilter
from midspan.services.scheduler.text.request_texts import TextChanger
from midspan.shared.protocol.errors import invalid
from midspan.shared.protocol.jobs import IdentifierKind, Request


@dataclass(frozen=True)
class Disguise:
    request: Request
    """As the model is to read it."""
    restorer: Restorer | None
    """None if nothing was replaced."""
    counts: dict[IdentifierKind, int]

    def new_filter(self) -> RestoringFilter | None:
        return RestoringFilter(self.restorer) if self.restorer else None


async def disguise(request: Request, pseudonymiser: Pseudonymiser) -> Disguise:
    views, order, limits_spelling = await asyncio.to_thread(_texts_of, request, pseudonymiser)
    replaced = await pseudonymiser.replace(views, request.cache_scope.decode(), limits_spelling, request.hide or ())
    counts = dict(Counter(one.kind for index in order for one in replaced.previews[index].replacements))
    if not counts:
        return Disguise(request, None, counts)
    texts = (replaced.previews[index].text for index in order)
    changed = await asyncio.to_thread(TextChanger(lambda text, syntax: next(texts)).request, request)
    return Disguise(changed, replaced.restorer, counts)


def _texts_of(request: Request, pseudonymiser: Pseudonymiser) -> tuple[list[View], list[int], bool]:
    """The different texts, which of them stands at each place, and whether stand-ins must keep their lengths."""
    indexes: dict[tuple[str, Syntax], int] = {}
    order = []

    def note(text: str, syntax: Syntax) -> str:
        order.append(indexes.setdefault((text, syntax), len(indexes)))
        return text

    changer = TextChanger(note)
    try:
        changer.request(request)
    except RecursionError:
        raise invalid("the request is nested too deeply") from None
    return [pseudonymiser.view(*key) for key in indexes], order, changer.limits_spelling and _is_constrained(request)


def _is_constrained(request: Request) -> bool:
    has_strict_tool = any(tool.function.strict for tool in request.tools or ())
    return bool(request.structured_outputs or request.response_format) or has_strict_tool or forces_call(request)
