from midspan.services.scheduler.blocks import BlockPool
from midspan.shared.messages import Move


def remember(pool, *names):
    blocks, _ = pool.claim([], len(names))
    for block, name in zip(blocks, names, strict=True):
        pool.publish(block, name)
    pool.release(blocks)


def hits(pool, *names):
    blocks, found = pool.claim(names, len(names))
    pool.release(blocks)
    return found


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    pool = BlockPool(4)
    remember(pool, b"a1", b"a2")
    remember(pool, b"b1", b"b2")
    assert hits(pool, b"a1", b"a2") == 2
    pool.release(pool.take(1))
    assert (hits(pool, b"a1", b"a2"), hits(pool, b"b1", b"b2")) == (2, 1)


def test_an_evicted_block_spills_and_comes_back_and_the_tier_is_bounded():
    pool = BlockPool(1, 2)
    for name in (b"a", b"b", b"c", b"d"):
        remember(pool, name)
    assert list(pool.spilled) == [b"b", b"c"]
    assert pool.take_moves() == [Move("spill", 0, 0, 0), Move("spill", 0, 1, 1), Move("spill", 0, 0, 2)]
    assert hits(pool, b"b") == 1 and pool.take_moves() == [Move("spill", 0, 0, 3), Move("restore", 1, 0, 4)]


def test_short_of_memory_it_touches_no_new_block():
    pool = BlockPool(10)
    remember(pool, b"a", b"b")
    pool.frugal = True
    assert pool.claim([], 3) is None
    assert sorted(pool.claim([], 2)[0]) == [0, 1] and pool.touched == 2
