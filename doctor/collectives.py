"""A collective link between two processes here, as an edge and a cloud would build it."""

import contextlib
import ipaddress
import multiprocessing
import socket
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any

import msgspec
import torch

from midspan.doctor.finding import Finding
from midspan.shared.backends import open_backend
from midspan.shared.bus import broker_address
from midspan.shared.errors import MidspanError
from midspan.shared.link.collective import CollectiveLink
from midspan.shared.link.encoding import Cargo
from midspan.shared.link.frames import Arrival, FrameShape
from midspan.shared.link.groups import Groups
from midspan.shared.link.rendezvous import MEETING_SECONDS, Rendezvous
from midspan.shared.messages import DECODE, PREFILL
from midspan.shared.ports import route_to
from midspan.shared.settings import Settings

SHAPE = FrameShape(256, 2048, torch.bfloat16)
FRAMES = [(DECODE, 1)] * 5 + [(PREFILL, SHAPE.rows)] * 3


def check_collectives(settings: Settings) -> Iterator[Finding]:
    host = settings.link_host
    address = socket.getaddrinfo(host, 0)[0][4][0] if host else route_to(broker_address(settings.broker_url)[0])
    if not ipaddress.ip_address(address).is_loopback and not settings.allows_unauthenticated("link"):
        cause = f"the collectives would listen on {address} with no authentication"
        yield Finding("link", "failed", cause, "use --link tls, or on a private network --allow-unauthenticated link")
        return
    context = multiprocessing.get_context("fork")
    near, far = context.Pipe()
    context.Process(target=_echo, args=(settings, far), daemon=True).start()
    far.close()
    end, times = _End(settings, 0, near), dict.fromkeys((DECODE, PREFILL), float("inf"))
    for channel, rows in FRAMES:
        sent, began = torch.randn(rows, SHAPE.width).to(end.groups.device, SHAPE.dtype), time.perf_counter()
        end.send(channel, sent)
        returned = end.receive(channel, rows)
        times[channel] = min(times[channel], time.perf_counter() - began)
        if not torch.equal(returned, sent):
            raise MidspanError(f"{rows} rows came back changed over {end.groups.collectives}")
    rate = 2 * 8 * SHAPE.rows * SHAPE.row_bytes / times[PREFILL] / 1e6
    detail = f"a round trip of {1000 * times[DECODE]:.2f} ms, {rate:,.0f} Mbit/s"
    yield Finding("link", "ok", f"{end.groups.collectives} between two processes here: {detail}")


def _echo(settings: Settings, pipe: "Connection[Any, Any]") -> None:
    with contextlib.suppress(MidspanError):  # The other end says what is wrong.
        end = _End(settings, 1, pipe)
        for channel, rows in FRAMES:
            end.send(channel, end.receive(channel, rows))
        time.sleep(MEETING_SECONDS)  # Its last frame may be on its way still.


def _device(settings: Settings, rank: int) -> torch.device:
    """A card each if there are two, so that their own collectives run. With no device, gloo can still be tried."""
    plain = settings.model_copy(update={"kernels": "reference", "quantize": "none", "kv_cache_dtype": "auto"})
    for card in (rank, 0):
        with contextlib.suppress(MidspanError):
            return open_backend(plain, SHAPE.dtype, cached=False, card=card).device
    return torch.device("cpu")


class _End:
    def __init__(self, settings: Settings, rank: int, pipe: "Connection[Any, Any]") -> None:
        self._store = Rendezvous(lambda key, value: pipe.send_bytes(msgspec.msgpack.encode((key, value))))
        threading.Thread(target=self._listen, args=(pipe,), daemon=True).start()
        self.groups = Groups(self._store, rank, _device(settings, rank), "127.0.0.1", "127.0.0.1")
        self._events: SimpleQueue[Arrival | str] = SimpleQueue()
        self._link = CollectiveLink(self.groups, SHAPE, MEETING_SECONDS)
        self._link.on_arrival = self._link.on_fault = self._events.put

    def _listen(self, pipe: "Connection[Any, Any]") -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._store.learn(*msgspec.msgpack.decode(pipe.recv_bytes()))
        self._store.fail("the other process has stopped")

    def send(self, channel: int, rows: torch.Tensor) -> None:
        self._link.outbox(channel)[: len(rows)] = rows
        self._link.send(channel, Cargo(len(rows)))

    def receive(self, channel: int, rows: int) -> torch.Tensor:
        self._link.expect(channel, Cargo(rows))
        try:
            event = self._events.get(timeout=MEETING_SECONDS)
        except Empty:
            event = f"a frame did not cross within {MEETING_SECONDS} seconds"
        if isinstance(event, str):
            raise MidspanError(event)
        hidden = event.hidden.clone()
        self._link.release(channel)
        return hidden
