"""Both ends of a real gloo link, in one process."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch

from midspan.shared.link import groups
from midspan.shared.link.collective import CollectiveLink
from midspan.shared.link.encoding import PayloadSpec
from midspan.shared.link.frames import FrameShape
from midspan.shared.link.groups import End, Groups, collectives_between
from midspan.shared.link.rendezvous import Rendezvous
from midspan.shared.protocol.messages import DECODE, FRAMES_IN_FLIGHT, PREFILL

WIDTH = 1001


class Side:
    def __init__(self, store, rank, receives_ahead):
        groups = Groups(store, rank, torch.device("cpu"), "127.0.0.1", None)
        groups.receives_ahead = receives_ahead
        self.events = SimpleQueue()
        self.link = CollectiveLink(groups, FrameShape(64, WIDTH, torch.bfloat16), 1.0)
        self.link.on_arrival = self.link.on_fault = self.events.put

    def send(self, channel, rows):
        hidden = torch.randn(rows, WIDTH).bfloat16()
        self.link.outbox(channel)[:rows] = hidden
        self.link.send(channel, PayloadSpec(rows), 123)
        return hidden

    def receive(self, channel, rows):
        self.link.expect(channel, PayloadSpec(rows))
        return self.events.get(timeout=20)


@pytest.fixture(params=[True, False], ids=["posted-ahead", "exact-size-as-for-hccl"])
def sides(request):
    stores = [Rendezvous(lambda key, value, other=other: stores[other].learn(key, value)) for other in (1, 0)]
    with ThreadPoolExecutor(2) as threads:
        pair = list(threads.map(Side, stores, (0, 1), [request.param] * 2))
    yield pair
    for side in pair:
        side.link.close()


def test_frames_of_any_size_cross_in_order_both_ways(sides):
    for rows in (1, 64, 0, 3, 1, 17, 64, 2):
        for sender, receiver in (sides, sides[::-1]):
            sent = sender.send(PREFILL, rows)
            arrival = receiver.receive(PREFILL, rows)
            assert torch.equal(arrival.hidden, sent) and arrival.held_ns == 123
            receiver.link.release(PREFILL)


def test_a_full_window_of_frames_crosses_again_and_again(sides):
    for _ in range(4):
        for sender, receiver in (sides, sides[::-1]):
            for sent in [sender.send(PREFILL, 64 - number) for number in range(FRAMES_IN_FLIGHT)]:
                assert torch.equal(receiver.receive(PREFILL, len(sent)).hidden, sent)
                receiver.link.release(PREFILL)


def test_a_decode_does_not_wait_behind_a_prefill(sides):
    edge, cloud = sides
    cloud.link.expect(PREFILL, PayloadSpec(64))
    sent = edge.send(DECODE, 1)
    assert torch.equal(cloud.receive(DECODE, 1).hidden, sent)


def test_the_timeout_applies_only_to_a_frame_that_is_due(sides):
    edge, cloud = sides
    time.sleep(1.5)
    sent = edge.send(DECODE, 2)
    assert torch.equal(cloud.receive(DECODE, 2).hidden, sent)
    assert "Timed out" in cloud.receive(DECODE, 2)


def test_a_frame_smaller_than_announced_is_a_fault(sides):
    edge, cloud = sides
    edge.send(DECODE, 2)
    assert "frame 0 has 2 rows in 4004 bytes, but frame 0 of 3 in 6006 was due" in cloud.receive(DECODE, 3)


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        (("cpu", ""), ("cpu", ""), "gloo"),
        (("cpu", ""), ("cuda", "a"), "gloo"),
        (("cuda", "a"), ("cuda", "a"), "gloo"),
        (("cuda", "a"), ("npu", "b"), "gloo"),
        (("cuda", "a"), ("cuda", "b"), "gloo"),
        (("npu", "a"), ("npu", "a"), "gloo"),
        (("npu", "a"), ("npu", "b"), "hccl"),
    ],
)
def test_the_devices_decide_the_collectives(one, other, expected):
    assert collectives_between(End("", *one), End("", *other)) == expected


@pytest.mark.parametrize(("taken", "expected"), [(None, "hccl"), ("eth0", "hccl"), ("^docker", "hccl"), ("lo", "gloo")])
def test_a_cloud_whose_ranks_took_another_interface_is_reached_over_gloo(monkeypatch, taken, expected):
    """Each end is a thread here, so the cloud's is told apart by its address."""
    addresses = {"lo": ["127.0.0.1", "127.0.0.2"], "eth0": ["127.0.0.3"]}
    if taken == "eth0":
        addresses = {"lo": ["127.0.0.1"], "eth0": ["127.0.0.2", "127.0.0.3"]}
    interfaces = {name: [SimpleNamespace(address=one) for one in own] for name, own in addresses.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(groups, "_card", lambda device: ("npu", str(device.index)))
    monkeypatch.setattr(os, "environ", {"HCCL_SOCKET_IFNAME": taken} if taken else {})
    stores = [Rendezvous(lambda key, value, other=other: stores[other].learn(key, value)) for other in (1, 0)]

    def end(rank):
        return Groups(stores[rank], rank, torch.device("meta", rank), "127.0.0.1", f"127.0.0.{2 + rank}")

    with ThreadPoolExecutor(2) as threads:
        ends = [(one.collectives, one.device.type) for one in threads.map(end, (0, 1))]
    assert ends == [(expected, "meta" if expected == "hccl" else "cpu")] * 2
