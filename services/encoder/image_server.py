"""Answers the scheduler's requests about images: first each one's layout, and then its rows."""

import asyncio
import logging
from functools import partial

import msgspec
import torch
from nats.aio.msg import Msg

from midspan.services.encoder.pictures import decode_picture
from midspan.services.encoder.vision_tower import VisionTower
from midspan.shared.host.background import in_background
from midspan.shared.loader.checkpoint import Checkpoint
from midspan.shared.protocol.encoder import ImageReply, ImageRequest, VisionHeartbeat
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Failure
from midspan.shared.protocol.messages import HEARTBEAT_SECONDS, Subjects
from midspan.shared.split.vision import tower_identity
from midspan.shared.transport.bus import Bus

log = logging.getLogger(__name__)


class ImageServer:
    def __init__(self, checkpoint: Checkpoint, subjects: Subjects) -> None:
        self._subjects = subjects
        self._tower = VisionTower(checkpoint)
        self.heartbeat = VisionHeartbeat(tower_identity(checkpoint))
        # Layouts take their own turns, so that a bad image is refused while the tower works on another.
        self._turns = {"layout": asyncio.Lock(), "rows": asyncio.Lock()}
        self._answering: set[asyncio.Task[None]] = set()

    async def listen(self, bus: Bus, queue_group: str) -> None:
        self._bus = bus
        await bus.connection.subscribe(self._subjects.images(self.heartbeat.tower), queue_group, cb=self._take)

    async def drain(self) -> None:
        while self._answering:
            await asyncio.wait(self._answering)

    async def _take(self, message: Msg) -> None:
        task = asyncio.create_task(self._answer(msgspec.msgpack.decode(message.data, type=ImageRequest)))
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

    async def _answer(self, request: ImageRequest) -> None:
        subject = self._subjects.image_replies(request.ticket)
        work = asyncio.create_task(self._in_turn(request))
        while not work.done():
            self._bus.send(subject, b"")
            await self._bus.flush()
            await asyncio.wait([work], timeout=HEARTBEAT_SECONDS)
        self._bus.send(subject, work.result())
        await self._bus.flush()

    async def _in_turn(self, request: ImageRequest) -> ImageReply:
        try:
            async with self._turns[request.wanted]:
                return await in_background(partial(self._read, request))
        except MidspanError as error:
            return ImageReply(failure=Failure(error.code, error.message))
        except Exception as error:
            # Another library's message is left out, since it may quote the image.
            message = f"the encoder could not read the image: {type(error).__name__}"
            log.error("%s", message)
            return ImageReply(failure=Failure("unavailable", message))

    def _read(self, request: ImageRequest) -> ImageReply:
        picture = decode_picture(request.data, request.max_pixels)
        if request.wanted == "layout":
            return ImageReply(layout=self._tower.layout(picture, request.tiled))
        rows = self._tower.rows(picture, request.tiled).to(getattr(torch, request.dtype))
        return ImageReply(rows=rows.view(torch.uint8).numpy().tobytes())
