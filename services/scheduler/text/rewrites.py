"""The rewrites that a request goes through before it is templated. Each returns a request, and changes none."""

import re
from collections.abc import Callable
from typing import TypeAlias

from msgspec.structs import replace

from midspan.services.scheduler.text.grammar.constraint import answer_schema
from midspan.shared.protocol.jobs import Message, Request

RequestRewrite: TypeAlias = Callable[[Request], Request]
"""It may add messages only at the front, so that an error can still name a message by the caller's own index."""

_JSON = re.compile("json", re.IGNORECASE)


def developer_as_system(request: Request) -> Request:
    if not request.messages:
        return request
    messages = [replace(one, role="system") if one.role == "developer" else one for one in request.messages]
    return replace(request, messages=messages)


def ask_for_array(request: Request) -> Request:
    """A model that meant to write prose closes a forced "[" at once, so it is told that JSON is wanted."""
    schema = answer_schema(request)
    if not request.messages or not schema or schema.get("type") != "array":
        return request
    first = request.messages[0]
    last = request.messages[-1]
    if last.role != "user" or _JSON.search(first.content or "") or _JSON.search(last.content or ""):
        return request
    reminded = replace(last, content=f"{last.content or ''}\n\nAnswer with a JSON array.")
    return replace(request, messages=[*request.messages[:-1], reminded])


def describe_response_format(request: Request) -> Request:
    """The model does not see a schema, so the schema's description goes in the system message."""
    json_schema = request.response_format.json_schema if request.response_format else None
    if not request.messages or not json_schema or not json_schema.description:
        return request
    instruction = f"Answer in JSON. {json_schema.description}"
    first, *rest = request.messages
    if first.role != "system":
        return replace(request, messages=[Message("system", instruction), first, *rest])
    content = f"{first.content}\n\n{instruction}" if first.content else instruction
    return replace(request, messages=[replace(first, content=content), *rest])


REWRITES: list[RequestRewrite] = [developer_as_system, ask_for_array, describe_response_format]


def rewritten(request: Request) -> Request:
    for rewrite in REWRITES:
        request = rewrite(request)
    return request
