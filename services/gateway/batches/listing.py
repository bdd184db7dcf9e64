"""A page of a list of files or batches, in OpenAI's shape."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Literal, TypeVar

import msgspec
from starlette.requests import Request

from midspan.services.gateway.dialect import Json
from midspan.services.gateway.storage.object_store import ObjectStore
from midspan.shared.protocol.errors import MidspanError, invalid

MAX_PAGE = 100
"""A larger `limit` gets this many, and `has_more`."""


class Page(msgspec.Struct, forbid_unknown_fields=True):
    limit: Annotated[int, msgspec.Meta(ge=1)] = MAX_PAGE
    after: Annotated[str, msgspec.Meta(max_length=100)] | None = None
    order: Literal["asc", "desc"] = "desc"


Query = TypeVar("Query", bound=Page)


def read_query(request: Request, kind: type[Query]) -> Query:
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise invalid(str(error)[:500]) from None


async def list_page(
    objects: ObjectStore, prefix: str, page: Page, describe: Callable[[str], Awaitable[Json | None]]
) -> Json:
    """`describe` gives None for one that the query leaves out."""
    limit = min(page.limit, MAX_PAGE)
    found: list[Json] = []
    after = page.after
    while len(found) <= limit and (names := await objects.names(prefix, limit + 1, after, page.order == "desc")):
        after = names[-1]
        for name in names:
            try:
                if described := await describe(name):
                    found.append(described)
            except MidspanError as error:
                if error.code != "not_found":  # It may have expired just now.
                    raise
    shown = found[:limit]
    return {
        "object": "list",
        "data": shown,
        "first_id": shown[0]["id"] if shown else None,
        "last_id": shown[-1]["id"] if shown else None,
        "has_more": len(found) > limit,
    }
