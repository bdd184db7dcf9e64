"""The job store's calls to JetStream, each of which raises MidspanError if the broker cannot do it."""

import asyncio
import contextlib
from collections.abc import Iterator

import nats
from nats.aio.client import Client as Connection
from nats.js import api
from nats.js.errors import APIError, NoStreamResponseError, NotFoundError

from midspan.shared.protocol.errors import MidspanError

ANSWER_SECONDS = 3
WRITE_SECONDS = 1
"""A write that is not acknowledged within this time is looked for."""
_NOT_ENABLED = (None, 10039, 10076)
"""JetStream's error codes for a broker, or an account, that does not have it."""


class StoreError(MidspanError):
    def __init__(self, message: str) -> None:
        super().__init__(message, "unavailable")


class NoJetStream(StoreError):
    pass


class Missing(StoreError):
    """The broker does not have a stream that it had."""


class Unreadable(StoreError):
    """The broker does not give a message that it lists."""


class WriteRefused(StoreError):
    def __init__(self, reason: str | None) -> None:
        super().__init__(f"the job store's disk is full, or cannot be written (nats-server: {reason})")


@contextlib.contextmanager
def _as_store_errors(writes: bool = False) -> Iterator[None]:
    try:
        yield
    except (NotFoundError, NoStreamResponseError):
        raise Missing("JetStream does not have a part of the job store") from None
    except APIError as error:
        if error.err_code in _NOT_ENABLED:
            raise NoJetStream("submitted jobs need JetStream: it is not enabled on this broker") from None
        if writes:
            raise WriteRefused(error.description) from None
        raise StoreError(f"JetStream failed: {error.description}") from None
    except (nats.errors.Error, TimeoutError):
        raise StoreError("JetStream does not answer: the broker may be down, or its disk full") from None
    finally:
        # Under Python 3.11, nats-py loses a cancel that comes together with the answer.
        task = asyncio.current_task()
        if task and task.cancelling():
            raise asyncio.CancelledError


class Streams:
    def __init__(self, connection: Connection) -> None:
        self._jetstream = connection.jetstream(timeout=ANSWER_SECONDS)
        self._replicas = 1

    async def named(self, prefixes: tuple[str, ...]) -> dict[str, api.StreamInfo]:
        """The streams whose names begin so. New ones get as many replicas as an operator has given any of them."""
        everything: list[api.StreamInfo] = []
        with _as_store_errors():
            while page := await self._jetstream.streams_info(offset=len(everything)):
                everything += page
        by_name = {info.config.name or "": info for info in everything}
        found = {name: info for name, info in by_name.items() if name.startswith(prefixes)}
        self._replicas = max((info.config.num_replicas or 1 for info in found.values()), default=1)
        return found

    async def subjects(self, stream: str) -> list[str]:
        with _as_store_errors():
            info = await self._jetstream.stream_info(stream, subjects_filter=">")
        return list(info.state.subjects or ())

    async def count(self, stream: str) -> int:
        with _as_store_errors():
            info = await self._jetstream.stream_info(stream)
        return info.state.messages

    async def create(self, stream: str, subjects: str) -> api.StreamState:
        """Does nothing if it exists."""
        with _as_store_errors(writes=True):
            try:
                info = await self._jetstream.stream_info(stream)
            except NotFoundError:
                info = await self._jetstream.add_stream(name=stream, subjects=[subjects], num_replicas=self._replicas)
        return info.state

    async def append(self, stream: str, subject: str, data: bytes, count: int) -> None:
        """`count` is the number of messages that the stream has with this one."""
        with _as_store_errors(writes=True), contextlib.suppress(TimeoutError):
            await self._jetstream.publish(subject, data, timeout=WRITE_SECONDS)
            return
        # The disk is slow, or this is nats-server 2.15, which does not answer a write that fails.
        if await self.count(stream) >= count:
            return
        # A broker that was stalled may answer the question before it gets to the write.
        await asyncio.sleep(WRITE_SECONDS / 10)
        if await self.count(stream) < count:
            raise WriteRefused("it dropped a write")

    async def read(self, stream: str, subject: str) -> api.RawStreamMsg:
        with _as_store_errors(), contextlib.suppress(NotFoundError):
            return await self._jetstream.get_last_msg(stream, subject)
        await self.count(stream)  # Raises Missing if the whole stream has gone.
        raise Unreadable(f"nats-server cannot read a message of the job store's stream {stream}")

    async def read_after(self, stream: str, position: int) -> api.RawStreamMsg | None:
        with _as_store_errors(), contextlib.suppress(NotFoundError):
            return await self._jetstream.get_msg(stream, position + 1, ">", next=True)
        return None

    async def delete(self, stream: str) -> None:
        """Removes its files, which takes no room."""
        with _as_store_errors(), contextlib.suppress(NotFoundError):
            await self._jetstream.delete_stream(stream)
