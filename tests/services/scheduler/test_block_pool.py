from midspan.services.scheduler.core.kv_cache_manager import KVCacheManager
from midspan.shared.protocol.messages import Move


def remember(pool, *names):
    blocks, _ = pool.claim([], len(names))
    for block, name in zip(blocks, names, strict=True):
        pool.bank_of(blocks).publish(block, name)
    pool.bank_of(blocks).release(blocks)


def hits(pool, *names):
    blocks, found = pool.claim(names, len(names))
    pool.bank_of(blocks).release(blocks)
    return found


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    pool = KVCacheManager(4)
    remember(pool, b"a1", b"a2")
    remember(pool, b"b1", b"b2")
    assert hits(pool, b"a1", b"a2") == 2
    pool.banks[0].release(pool.banks[0].take(1))
    assert (hits(pool, b"a1", b"a2"), hits(pool, b"b1", b"b2")) == (2, 1)


def test_an_evicted_block_spills_and_comes_back_and_the_tier_is_bounded():
    pool = KVCacheManager(1, 2)
    for name in (b"a", b"b", b"c", b"d"):
        remember(pool, name)
    assert list(pool.banks[0].spilled) == [b"b", b"c"]
    assert pool.take_moves() == [Move("spill", 0, 0, 0), Move("spill", 0, 1, 1), Move("spill", 0, 0, 2)]
    assert hits(pool, b"b") == 1 and pool.take_moves() == [Move("spill", 0, 0, 3), Move("restore", 1, 0, 4)]


def test_short_of_memory_it_touches_no_new_block():
    pool = KVCacheManager(10)
    remember(pool, b"a", b"b")
    pool.banks[0].frugal = True
    assert pool.claim([], 3) is None
    assert sorted(pool.claim([], 2)[0]) == [0, 1] and pool.banks[0].touched == 2


def test_sequences_spread_over_the_banks_and_each_keeps_to_one():
    pool = KVCacheManager(13, banks=3)
    assert (pool.capacity, pool.longest) == (12, 4) and pool.claim([], 5) is None
    assert [pool.claim([], wanted)[0] for wanted in (3, 1, 2, 2)] == [[0, 3, 6], [1], [2, 5], [4, 7]]


def test_a_shared_prefix_draws_sequences_to_its_bank_until_that_is_busy():
    pool, names = KVCacheManager(200, banks=2), [bytes([number]) for number in range(10)]
    remember(pool, *names)
    claims = [pool.claim(names, 11) for _ in range(5)]
    assert [(blocks[0] % 2, found) for blocks, found in claims] == [(0, 10)] * 4 + [(1, 0)]
    assert pool.claim([], 1, stem=names[0])[0][0] % 2 == 0 and pool.claim([], 1)[0][0] % 2 == 1
