"""`/v1/batches`. A gateway follows each unfinished batch that it has created or been asked about."""

import asyncio
import logging
import time
from typing import Annotated, Literal

from msgspec import Meta, Struct
from starlette.requests import Request

from midspan.services.gateway.batches.batch import PREFIX, Batch, load_batch, save_batch
from midspan.services.gateway.batches.file_routes import Lifetime
from midspan.services.gateway.batches.input_file import read_lines
from midspan.services.gateway.batches.listing import Page, list_page, read_query
from midspan.services.gateway.batches.runner import ENDPOINTS, Runner, count
from midspan.services.gateway.catalogue import Catalogue
from midspan.services.gateway.dialect import Json
from midspan.services.gateway.relay import Relay
from midspan.services.gateway.storage.files import Files
from midspan.services.gateway.storage.object_store import Keeping, new_name
from midspan.shared.protocol.errors import MidspanError, invalid
from midspan.shared.protocol.jobs import decode_body

log = logging.getLogger(__name__)

MAX_FOLLOWED = 256
MAX_HEAVY_STEPS = 4
"""Each holds a batch's input in memory."""
MAX_WINDOW_HOURS = 720
MIN_POLL_SECONDS = 0.1
MAX_POLL_SECONDS = 10.0

Label = Annotated[str, Meta(max_length=512)]


class OutputLifetime(Struct, forbid_unknown_fields=True):
    seconds: Lifetime
    anchor: Literal["created_at"] = "created_at"


class BatchBody(Struct, forbid_unknown_fields=True):
    input_file_id: str
    endpoint: str
    completion_window: Annotated[str, Meta(pattern=r"^[1-9][0-9]{0,2}[hd]\Z")] = "24h"
    metadata: Annotated[dict[Label, Label], Meta(max_length=16)] | None = None
    output_expires_after: OutputLifetime | None = None


class Batches:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._followed: dict[str, asyncio.Task[None]] = {}
        self._heavy_steps = asyncio.Semaphore(MAX_HEAVY_STEPS)

    async def close(self) -> None:
        for task in self._followed.values():
            task.cancel()
        await asyncio.gather(*self._followed.values(), return_exceptions=True)

    async def create(self, relay: Relay, _: Request, body: bytes) -> Json:
        asked = decode_body(body, BatchBody)
        batch = _new_batch(asked)
        if len(self._followed) >= MAX_FOLLOWED:
            raise MidspanError(f"{MAX_FOLLOWED} batches are unfinished already", "overloaded")
        files = Files(relay.objects)
        file = await files.get(asked.input_file_id)
        if file.purpose != "batch":
            raise invalid(f"the file's purpose is {file.purpose}, and must be batch", "input_file_id")
        content = await files.content(file)
        lines, batch.errors = await asyncio.to_thread(read_lines, content, batch.endpoint)
        if batch.errors:
            batch.move_to("failed")
        else:
            batch.total = len(lines)
            batch.input = await relay.objects.write(content, Keeping(batch.seconds_left))
        await save_batch(relay.objects, batch, 0)
        self._follow(relay, batch)
        return batch.described()

    async def retrieve(self, relay: Relay, request: Request, _: bytes) -> Json:
        return await self._describe(relay, request.path_params["id"])

    async def list(self, relay: Relay, request: Request, _: bytes) -> Json:
        return await list_page(relay.objects, PREFIX, read_query(request, Page), lambda id: self._describe(relay, id))

    async def cancel(self, relay: Relay, request: Request, _: bytes) -> Json:
        while True:
            batch, revision = await load_batch(relay.objects, request.path_params["id"])
            if batch.status in ("cancelling", "cancelled"):
                break
            if batch.has_ended:
                raise invalid(f"the batch has {batch.status} already, and cannot be cancelled")
            batch.move_to("cancelling")
            if await save_batch(relay.objects, batch, revision):
                break
        return await self._describe(relay, batch.id)

    async def delete(self, relay: Relay, request: Request, _: bytes) -> Json:
        """The batch goes first, so that no gateway takes its missing jobs for failures and writes their output."""
        batch, _revision = await load_batch(relay.objects, request.path_params["id"])
        await relay.objects.delete(batch.id)
        runner = Runner(relay, self._catalogue, batch, self._heavy_steps)
        await runner.delete_output()
        await runner.clear_away()
        return {"id": batch.id, "object": "batch", "deleted": True}

    async def _describe(self, relay: Relay, id: str) -> Json:
        batch, revision = await load_batch(relay.objects, id)
        if not batch.has_ended:
            self._follow(relay, batch)
            count(batch, await relay.states(batch.job_ids))
            latest, latest_revision = await load_batch(relay.objects, id)
            if latest_revision != revision and latest.has_ended:  # Its jobs were cleared away while they were counted.
                batch = latest
        return batch.described()

    def _follow(self, relay: Relay, batch: Batch) -> None:
        if batch.has_ended or batch.id in self._followed:
            return
        task = asyncio.create_task(_follow(Runner(relay, self._catalogue, batch, self._heavy_steps), batch.id))
        self._followed[batch.id] = task
        task.add_done_callback(lambda _: self._followed.pop(batch.id))


def _new_batch(asked: BatchBody) -> Batch:
    if asked.endpoint not in ENDPOINTS:
        raise invalid(f"a batch's endpoint must be one of {', '.join(ENDPOINTS)}", "endpoint")
    window = asked.completion_window
    hours = int(window[:-1]) * (24 if window.endswith("d") else 1)
    if hours > MAX_WINDOW_HOURS:
        raise invalid(f"the longest window is {MAX_WINDOW_HOURS}h", "completion_window")
    now = int(time.time())
    return Batch(
        id=new_name(PREFIX),
        endpoint=asked.endpoint,
        input_file_id=asked.input_file_id,
        completion_window=window,
        metadata=asked.metadata,
        created_at=now,
        expires_at=now + 3600 * hours,
        output_seconds=asked.output_expires_after.seconds if asked.output_expires_after else None,
    )


async def _follow(runner: Runner, id: str) -> None:
    """It looks less often as the batch ages, which delays its end by a twentieth at most."""
    began = time.monotonic()
    has_warned = False
    while True:
        try:
            if not await runner.advance():
                return
            has_warned = False
        except MidspanError as error:
            if error.code == "unauthorized":
                return
            if not has_warned and error.code != "not_found":
                log.warning("%s waits: %s", id, error.message)
            has_warned = True
        await asyncio.sleep(min(max((time.monotonic() - began) / 20, MIN_POLL_SECONDS), MAX_POLL_SECONDS))
