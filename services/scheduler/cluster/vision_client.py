"""Asks an encoder for an image's layout and rows, and remembers both, since a chat sends its images every turn."""

import asyncio
import contextlib
import math
import time
import uuid
from typing import Literal

import msgspec
import nats
from cachetools import LRUCache

from midspan.services.scheduler.cluster.encoder_client import RETRY_SECONDS, SILENCE_SECONDS
from midspan.shared.protocol.encoder import ImageReply, ImageRequest, VisionHeartbeat
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Image
from midspan.shared.protocol.messages import Subjects
from midspan.shared.protocol.parts import Joiner
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.vision import tower_identity
from midspan.shared.transport.bus import Bus

CACHE_BYTES = 256 << 20
ENTRY_BYTES = 1024


class VisionClient:
    def __init__(self, bus: Bus, deployment: Deployment) -> None:
        self._bus = bus
        self._settings = deployment.settings
        self._dtype = deployment.dtype
        self._subjects = Subjects(self._settings.site)
        self._tower = tower_identity(deployment.checkpoint)
        self._heard = -math.inf
        self._cache: LRUCache[tuple[bytes, bytes, str], ImageReply] = LRUCache(CACHE_BYTES, _size_of)

    async def listen(self) -> None:
        await self._bus.subscribe(self._subjects.vision_heartbeats, VisionHeartbeat, self._hear)

    def _hear(self, heartbeat: VisionHeartbeat) -> None:
        if heartbeat.tower == self._tower:
            self._heard = time.monotonic()

    @property
    def is_present(self) -> bool:
        return time.monotonic() - self._heard < SILENCE_SECONDS

    async def ask(self, wanted: Literal["layout", "rows"], image: Image, digest: bytes, scope: bytes) -> ImageReply:
        """A quick answer shows that the image was sent before, so only requests of one `scope` share answers."""
        key = scope, digest, wanted
        if key in self._cache:
            return self._cache[key]
        max_pixels = self._settings.max_image_megapixels * 1_000_000
        reply = await self._ask(ImageRequest("", wanted, image.data, image.detail != "low", max_pixels, self._dtype))
        if reply.failure:
            raise MidspanError(reply.failure.message, reply.failure.code)
        if self._settings.prefix_cache and _size_of(reply) <= CACHE_BYTES:
            self._cache[key] = reply
        return reply

    async def _ask(self, request: ImageRequest) -> ImageReply:
        """Asks again whenever the encoder falls silent, for --recovery-timeout from the first time."""
        patience = self._settings.recovery_timeout
        deadline = math.inf
        while time.monotonic() < deadline:
            if self.is_present:
                with contextlib.suppress(nats.errors.Error, TimeoutError, ValueError):
                    return await self._ask_once(msgspec.structs.replace(request, ticket=uuid.uuid4().hex))
            deadline = min(deadline, time.monotonic() + patience)
            await asyncio.sleep(RETRY_SECONDS)
        raise MidspanError(f"no encoder read the image within {patience:g} seconds", "unavailable")

    async def _ask_once(self, request: ImageRequest) -> ImageReply:
        connection = self._bus.connection
        replies = await connection.subscribe(self._subjects.image_replies(request.ticket))
        try:
            await connection.publish(self._subjects.images(self._tower), msgspec.msgpack.encode(request))
            joiner = Joiner()
            while True:
                message = await replies.next_msg(SILENCE_SECONDS)
                if payload := joiner.add(message.data, message.headers):
                    return msgspec.msgpack.decode(payload, type=ImageReply)
        finally:
            with contextlib.suppress(nats.errors.Error):
                await replies.unsubscribe()


def _size_of(reply: ImageReply) -> int:
    return ENTRY_BYTES + len(reply.layout) + len(reply.rows)
