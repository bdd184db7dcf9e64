"""nats-py's client, for a caller on any event loop, whose socket may die under a write."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from midspan.shared.protocol.parts import Headers


@contextlib.contextmanager
def _keeping_cancellation() -> Iterator[None]:
    """nats-py swallows a cancellation that comes as an answer does. A job would then run on with no one waiting."""
    task = asyncio.current_task()
    assert task
    requests = task.cancelling()
    yield
    if task.cancelling() > requests:
        raise asyncio.CancelledError


class Connection(Client):
    """On a plain uvloop such a write raises RuntimeError, where callers expect one of nats-py's own errors."""

    async def publish(self, *arguments: Any, **options: Any) -> None:
        try:
            with _keeping_cancellation():
                await super().publish(*arguments, **options)
        except RuntimeError as error:
            raise errors.ConnectionClosedError from error

    async def flush(self, *arguments: Any, **options: Any) -> None:
        try:
            with _keeping_cancellation():
                await super().flush(*arguments, **options)
        except RuntimeError as error:
            raise errors.ConnectionClosedError from error

    async def request(self, *arguments: Any, **options: Any) -> Msg:
        with _keeping_cancellation():
            return await super().request(*arguments, **options)

    async def request_alone(self, subject: str, payload: bytes, timeout: float, headers: Headers | None) -> Msg:
        """On a subscription of its own, which it then ends. nats-py's `old_style` would drop the headers."""
        answers: asyncio.Queue[Msg] = asyncio.Queue()
        subscription = await self.subscribe(self.new_inbox(), cb=answers.put)
        try:
            await self.publish(subject, payload, reply=subscription.subject, headers=headers)
            async with asyncio.timeout(timeout):
                answer = await answers.get()
        except TimeoutError:
            raise errors.TimeoutError from None
        finally:
            with contextlib.suppress(errors.Error, RuntimeError), _keeping_cancellation():
                await subscription.unsubscribe()
        if not answer.data:  # The broker's word that nobody listens.
            raise errors.NoRespondersError
        return answer

    async def close(self) -> None:
        """What is still unsent is lost with a socket that has died, which is no reason to fail."""
        with contextlib.suppress(OSError, RuntimeError):
            await super().close()
