"""The services' event loop: uvloop, with asyncio's behaviour for a write to a socket that has died.

asyncio drops such a write, and nats-py counts on that. uvloop raises RuntimeError, which would end nats-py's
reconnecting task and leave the service without a broker for good.
"""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


class _Transport:
    """Stands for one of uvloop's transports."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def write(self, data: bytes) -> None:
        if not self.inner.is_closing():
            self.inner.write(data)

    def writelines(self, pieces: Iterable[bytes]) -> None:
        if not self.inner.is_closing():
            self.inner.writelines(pieces)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


class _Loop(uvloop.Loop):
    async def create_connection(self, *arguments: Any, **options: Any) -> Any:
        transport, protocol = await super().create_connection(*arguments, **options)
        return _Transport(transport), protocol

    async def start_tls(self, transport: Any, *arguments: Any, **options: Any) -> Any:
        inner = transport.inner if isinstance(transport, _Transport) else transport
        return _Transport(await super().start_tls(inner, *arguments, **options))


def run(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(main)
