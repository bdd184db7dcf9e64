import pytest
from msgspec.structs import replace

from midspan.services.scheduler.membership import Membership
from midspan.shared.jobs import WorkerStatus
from midspan.shared.messages import PROTOCOL, Connect, Heartbeat, Identity

IDENTITY = Identity("org/model", "abc", "cfg", "1,1", "float32", 256)


def beat(instance, identity=IDENTITY, **state):
    return Heartbeat(PROTOCOL, instance, identity, WorkerStatus("native", 1, "none", 1, 1, 1), 10 * instance, **state)


@pytest.fixture
def serving():
    membership = Membership(IDENTITY, 100)
    membership.hear("edge", beat(1, replace(IDENTITY, shards={"a": "1"})), 0)
    assert membership.begin(0) is None and membership.problem == "waiting for the cloud"
    membership.hear("cloud", beat(2), 0)
    assert membership.begin(0) == Connect(101, [1, 2]) and not membership.ready
    membership.hear("edge", beat(1, replace(IDENTITY, shards={"a": "1"}), epoch=101, linked=True), 0)
    membership.hear("cloud", beat(2, epoch=101, linked=True), 0)
    assert membership.ready and membership.problem is None and membership.kv_blocks == 10
    return membership


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model": "org/other"}, "its model is org/other, but the scheduler's is org/model"),
        ({"revision": "def"}, "its revision is def, but the scheduler's is abc"),
        ({"config": "new"}, "its model config is new, but the scheduler's is cfg"),
        ({"split": "2,1"}, "its split is 2,1, but the scheduler's is 1,1"),
        ({"dtype": "float16"}, "its dtype is float16, but the scheduler's is float32"),
        ({"step_tokens": 8}, "its --step-tokens is 8, but the scheduler's is 256"),
        ({"shards": {"a": "2"}}, "its revision of a is 2, but the edge's is 1"),
        ({"model": "/a/copy", "revision": "", "shards": {"a": "1", "b": "5"}}, None),
    ],
)
def test_a_mismatch_is_named(serving, change, reason):
    assert serving.vet("cloud", beat(3, replace(IDENTITY, **change))) == reason


def test_late_heartbeats_change_nothing(serving):
    assert serving.hear("cloud", beat(2, epoch=100, fault="old news"), 1) is None
    assert serving.hear("cloud", beat(2, epoch=101, linked=False), 1) is None
    assert serving.ready


def test_a_second_worker_stands_by_until_the_first_falls_silent(serving):
    serving.hear("cloud", beat(3), 3)
    serving.hear("edge", beat(1), 3)
    assert serving.tick(3) is None and serving.ready
    assert serving.tick(5) == "the cloud stopped answering" and not serving.ready
    serving.hear("cloud", beat(3, epoch=500), 7)
    serving.hear("edge", beat(1), 7)
    assert serving.begin(7) == Connect(501, [1, 3])
