"""`/v1/files`."""

import time
from collections.abc import AsyncGenerator
from typing import Annotated, Literal

import msgspec
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from midspan.services.gateway.batches.listing import Page, list_page, read_query
from midspan.services.gateway.dialect import Json
from midspan.services.gateway.relay import Relay
from midspan.services.gateway.storage.files import PREFIX, Files
from midspan.services.gateway.storage.object_store import Keeping
from midspan.shared.protocol.errors import invalid

MAX_NAME_CHARACTERS = 255
DOWNLOAD_HEADERS = {"content-disposition": "attachment", "x-content-type-options": "nosniff"}
"""A file is a user's text, which no browser may run as a page of ours."""

Lifetime = Annotated[int, msgspec.Meta(ge=1, le=366 * 86_400)]


class Form(msgspec.Struct, forbid_unknown_fields=True):
    purpose: Literal["batch", "user_data", "assistants"]
    anchor: Literal["created_at"] = msgspec.field(default="created_at", name="expires_after[anchor]")
    seconds: Lifetime | None = msgspec.field(default=None, name="expires_after[seconds]")


class FilePage(Page, forbid_unknown_fields=True):
    purpose: str | None = None


async def upload(relay: Relay, request: Request, body: bytes) -> Json:
    form, filename, content = await _read_form(request, body)
    blob = await relay.objects.write(content, Keeping(not_after=form.seconds and int(time.time()) + form.seconds))
    return (await Files(relay.objects).add(filename, form.purpose, blob)).described()


async def _read_form(request: Request, body: bytes) -> tuple[Form, str, bytes]:
    async def stream() -> AsyncGenerator[bytes, None]:
        yield body

    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise invalid("send the file as multipart/form-data, in the fields `file` and `purpose`")
    parser = MultiPartParser(request.headers, stream(), max_files=1, max_fields=8)
    parser.spool_max_size = len(body) + 1  # Its text must not pass through a temporary file.
    try:
        fields = dict(await parser.parse())
        file = fields.pop("file", None)
        form = msgspec.convert(fields, Form, strict=False)
    except (MultiPartException, ValueError, msgspec.ValidationError) as error:
        raise invalid(f"the form cannot be read: {str(error)[:300]}") from None
    if not isinstance(file, UploadFile) or not file.filename or len(file.filename) > MAX_NAME_CHARACTERS:
        raise invalid(f"give a file with a name of up to {MAX_NAME_CHARACTERS} characters", "file")
    content = await file.read()
    if not content:
        raise invalid("the file is empty", "file")
    return form, file.filename, content


async def list_files(relay: Relay, request: Request, _: bytes) -> Json:
    async def describe(id: str) -> Json | None:
        file = await Files(relay.objects).get(id)
        return file.described() if page.purpose in (None, file.purpose) else None

    page = read_query(request, FilePage)
    return await list_page(relay.objects, PREFIX, page, describe)


async def retrieve(relay: Relay, request: Request, _: bytes) -> Json:
    return (await Files(relay.objects).get(request.path_params["id"])).described()


async def download(relay: Relay, request: Request, _: bytes) -> Response:
    """With its length given, a download that breaks off is an error to the caller."""
    file = await Files(relay.objects).get(request.path_params["id"])
    headers = DOWNLOAD_HEADERS | {"content-length": str(file.blob.size)}
    return StreamingResponse(relay.objects.read(file.blob), headers=headers, media_type="application/octet-stream")


async def delete(relay: Relay, request: Request, _: bytes) -> Json:
    id = request.path_params["id"]
    await Files(relay.objects).delete(id)
    return {"id": id, "object": "file", "deleted": True}
