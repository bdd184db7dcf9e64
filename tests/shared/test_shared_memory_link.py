"""Both ends of a real link through shared memory, in one process."""

import asyncio
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import msgspec
import pytest
import torch
import uvloop

from midspan.shared.link import local_socket
from midspan.shared.link.encoding import PayloadSpec
from midspan.shared.link.frames import RING, FrameShape, Header
from midspan.shared.link.local_socket import accept_edge, dial_cloud
from midspan.shared.link.rendezvous import Rendezvous
from midspan.shared.link.shared_memory import Ready, SharedMemoryLink
from midspan.shared.protocol.messages import DECODE, FRAMES_IN_FLIGHT, PREFILL, Announcement, Clean, Extent, Statistics

WIDTH = 1001


def connect(edge_willing=True, cloud_willing=True, heard=lambda value: value):
    stores = [Rendezvous(lambda key, value, at=at: stores[at].learn(key, heard(value))) for at in (1, 0)]
    with ThreadPoolExecutor(2) as threads:
        ends = (
            threads.submit(dial_cloud, stores[0], edge_willing),
            threads.submit(accept_edge, stores[1], cloud_willing),
        )
        return [end.result() for end in ends]


class Side:
    def __init__(self, connection, is_cloud):
        self.loop, self.events = uvloop.new_event_loop(), SimpleQueue()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        shape = FrameShape(64, WIDTH, torch.bfloat16)
        self.link = SharedMemoryLink(connection, self.loop, shape, torch.device("cpu"), 1.0, is_cloud)
        self.link.on_arrival = self.link.on_fault = self.link.on_message = self.events.put
        self.link.start()

    def call(self, function, *arguments):
        async def on_loop():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(on_loop(), self.loop).result(20)

    def send(self, channel, rows):
        hidden = torch.randn(rows, WIDTH).bfloat16()
        self.link.outbox(channel)[:rows] = hidden
        self.call(self.link.send, channel, PayloadSpec(rows), 123)
        return hidden

    def receive(self, channel, rows):
        self.call(self.link.expect, channel, PayloadSpec(rows))
        return self.events.get(timeout=20)


@pytest.fixture
def sides():
    pair = [Side(connection, is_cloud) for connection, is_cloud in zip(connect(), (False, True), strict=True)]
    yield pair
    for side in pair:
        side.link.close()
        side.loop.call_soon_threadsafe(side.loop.stop)


def test_no_frame_is_overwritten_while_it_is_in_use_in_any_order_of_events(sides):
    edge, cloud = sides
    choose = random.Random(0)
    sent, held, answered, returned = ([[], []] for _ in range(4))
    most = 0
    for _ in range(3000):
        channel = choose.choice([DECODE, PREFILL])
        in_flight = sum(len(queue[channel]) for queue in (sent, held, answered, returned))
        most = max(most, in_flight)
        event = choose.randrange(6)
        if event < 2 and in_flight < FRAMES_IN_FLIGHT:
            sent[channel].append(edge.send(channel, choose.choice([0, 1, 3, 64])))
        elif event == 2 and sent[channel]:
            rows = sent[channel].pop(0)
            held[channel].append((cloud.receive(channel, len(rows)), rows))
        elif event == 3 and held[channel]:
            arrival, rows = held[channel].pop(0)
            assert torch.equal(arrival.hidden, rows)
            answered[channel].append(cloud.send(channel, len(rows)))
            cloud.link.release(channel)
        elif event == 4 and answered[channel]:
            rows = answered[channel].pop(0)
            returned[channel].append((edge.receive(channel, len(rows)), rows))
        elif event == 5 and returned[channel]:
            arrival, rows = returned[channel].pop(0)
            assert torch.equal(arrival.hidden, rows) and arrival.held_ns == 123
            edge.link.release(channel)
    assert most == FRAMES_IN_FLIGHT


def test_notices_keep_their_order_with_frames_though_the_socket_fills(sides):
    edge, cloud = sides
    announcement = Announcement(1, DECODE, 0, [Extent(0, 0, 2, 1, [0])])
    notices = [Statistics(1, bytes(1 << 20), bytes([number])) for number in range(3)] + [Clean(1, 5)]
    cloud.loop.call_soon_threadsafe(time.sleep, 0.2)
    for notice in notices:
        edge.call(edge.link.tell, notice)
    edge.link.announce_with_frame(announcement)
    rows = edge.send(DECODE, 2)
    assert [cloud.events.get(timeout=20) for _ in range(5)] == [*notices, announcement]
    assert torch.equal(cloud.events.get(timeout=20).hidden, rows)


def test_the_timeout_applies_only_to_a_frame_that_is_due(sides):
    edge, cloud = sides
    time.sleep(1.3)
    rows = edge.send(DECODE, 2)
    assert torch.equal(cloud.receive(DECODE, 2).hidden, rows)
    assert cloud.receive(DECODE, 2) == "the link broke: a frame was 1 seconds late"


def test_an_end_that_has_gone_is_a_fault_once_a_frame_is_due(sides):
    edge, cloud = sides
    cloud.link.close()
    time.sleep(0.1)
    assert edge.events.empty()
    edge.send(DECODE, 1)
    assert edge.receive(DECODE, 1) == "the link broke: the other end hung up"


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (Ready(DECODE, 0, Header(0, 3, 0, 0, 0, 6006), 0), "frame 0 has 3 rows in 6006 bytes, but frame 0 of 2"),
        (Ready(DECODE, RING, Header(0, 2, 0, 0, 0, 4004), 0), "an unreadable message came"),
        (Ready(2, 0, Header(0, 2, 0, 0, 0, 4004), 0), "an unreadable message came"),
        (Clean(1, 5), "an unreadable message came"),
        (msgspec.Raw(bytes(5 << 20)), "and the limit is 4194304"),
    ],
)
def test_what_was_not_due_is_a_fault(sides, message, cause):
    edge, cloud = sides
    edge.call(edge.link.expect, DECODE, PayloadSpec(2))
    cloud.call(cloud.link.tell, message)
    assert cause in edge.events.get(timeout=20)


def test_ends_that_are_unwilling_apart_or_two_users_do_not_connect(monkeypatch):
    assert connect(edge_willing=False) == connect(cloud_willing=False) == [None, None]
    assert connect(heard=lambda value: value.replace(b"midspan-", b"midspan-elsewhere-")) == [None, None]
    monkeypatch.setattr(local_socket.os, "geteuid", lambda: os.getuid() + 1)
    assert connect() == [None, None]
