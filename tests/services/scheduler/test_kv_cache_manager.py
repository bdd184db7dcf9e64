from hypothesis import given
from hypothesis import strategies as st

from midspan.kernels.batch import BLOCK_TOKENS
from midspan.services.scheduler.core.kv_cache_manager import KVCacheManager
from midspan.shared.protocol.messages import Move

GEMMA = (0, 512, 512, 512, 512, 512)


def allocate(kv_cache, blocks, hashes=(), **options):
    allocation = kv_cache.allocate(hashes, blocks * BLOCK_TOKENS, **options)
    return allocation and allocation.table


def release(kv_cache, table):
    kv_cache.stop(table)
    kv_cache.release(table)


def remember(kv_cache, *hashes):
    table = allocate(kv_cache, len(hashes))
    kv_cache.advance(table, table.room, hashes)
    release(kv_cache, table)


def hits(kv_cache, *hashes):
    table = allocate(kv_cache, len(hashes), hashes)
    release(kv_cache, table)
    return table.cached


def numbered(count):
    return [bytes([number]) for number in range(count)]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    kv_cache = KVCacheManager(4)
    remember(kv_cache, b"a1", b"a2")
    remember(kv_cache, b"b1", b"b2")
    assert hits(kv_cache, b"a1", b"a2") == 2
    release(kv_cache, allocate(kv_cache, 1))
    assert (hits(kv_cache, b"a1", b"a2"), hits(kv_cache, b"b1", b"b2")) == (2, 1)


def test_an_evicted_block_is_offloaded_and_comes_back_and_the_slots_are_bounded():
    kv_cache = KVCacheManager(1, 2)
    for block_hash in (b"a", b"b", b"c", b"d"):
        remember(kv_cache, block_hash)
    assert [key[:1] for key in kv_cache.banks[0].offloaded] == [b"b", b"c"]
    assert kv_cache.moves.take() == [Move("spill", 0, 0, 0), Move("spill", 0, 1, 1), Move("spill", 0, 0, 2)]
    assert hits(kv_cache, b"b") == 1
    assert kv_cache.moves.take() == [Move("spill", 0, 0, 3), Move("restore", 1, 0, 4)]


def test_a_forgotten_block_does_not_come_back_from_its_offload_slot():
    kv_cache = KVCacheManager(1, 2)
    remember(kv_cache, b"a")
    remember(kv_cache, b"b")
    kv_cache.forget(b"a")
    assert hits(kv_cache, b"a") == 0


def test_short_of_memory_it_touches_no_new_block():
    kv_cache = KVCacheManager(10)
    remember(kv_cache, b"a", b"b")
    kv_cache.banks[0].short_of_memory = True
    assert allocate(kv_cache, 3) is None
    assert sorted(allocate(kv_cache, 2).blocks) == [0, 1] and kv_cache.banks[0].touched == 2


def test_sequences_spread_over_the_banks_and_each_keeps_to_one():
    kv_cache = KVCacheManager(13, banks=3)
    assert (kv_cache.capacity, kv_cache.max_tokens) == (12, 128) and allocate(kv_cache, 5) is None
    assert [allocate(kv_cache, wanted).blocks for wanted in (3, 1, 2, 2)] == [[0, 3, 6], [1], [2, 5], [4, 7]]


def test_a_shared_prefix_draws_sequences_to_its_bank_until_that_is_busy():
    kv_cache, hashes = KVCacheManager(200, banks=2), numbered(10)
    remember(kv_cache, *hashes)
    tables = [allocate(kv_cache, 11, hashes) for _ in range(5)]
    assert [(table.blocks[0] % 2, table.cached) for table in tables] == [(0, 10)] * 4 + [(1, 0)]
    assert allocate(kv_cache, 1, inherited=hashes[0]).blocks[0] % 2 == 0
    assert allocate(kv_cache, 1).blocks[0] % 2 == 1


def test_blocks_behind_a_window_are_freed_and_stay_cached():
    kv_cache, hashes = KVCacheManager(100, cache_groups=(0, 64)), numbered(10)
    table = allocate(kv_cache, 10)
    kv_cache.advance(table, 320, hashes)
    assert kv_cache.held_blocks(table) == [*table.blocks[:16:2], *table.blocks[16:]]
    assert kv_cache.usage()[:3] == (1600, (100 - 12) * 16, 8 * 16)
    assert hits(kv_cache, *hashes[:5]) == 5


def test_a_hit_needs_its_last_window_and_nothing_before_it():
    kv_cache, hashes = KVCacheManager(100, cache_groups=(0, 64)), numbered(10)
    remember(kv_cache, *hashes)
    for index in (0, 1, 2, 3, 8):
        kv_cache.banks[0].forget(hashes[index] + b"\1")
    assert [hits(kv_cache, *hashes[:length]) for length in (10, 9, 8, 6, 5)] == [8, 8, 8, 6, 0]


def test_a_long_prompt_is_sure_of_its_peak_and_borrows_half_of_the_rest():
    kv_cache, peak = KVCacheManager(400, cache_groups=GEMMA), 256 + 5 * 18
    table = allocate(kv_cache, 256)
    assert table.held == (peak + (400 - peak) // 2) // 6 * 6
    assert allocate(kv_cache, 4) and not allocate(kv_cache, 1)
    kv_cache.advance(table, table.room, [])
    kv_cache.grow(table, 8192, bulk=False)
    assert peak <= table.held + table.reserved


@given(st.integers(1, 300), st.integers(1, 200), st.integers(0, 2), st.integers(1, 3), st.integers(0, 3))
def test_a_sequence_alone_reaches_the_longest_length_that_is_promised(capacity, window, full, windowed, lag):
    kv_cache = KVCacheManager(capacity, cache_groups=(0,) * full + (window,) * windowed)
    assert kv_cache.max_tokens > 2**30 or kv_cache.allocate([], kv_cache.max_tokens + 1) is None
    tokens = min(kv_cache.max_tokens, 12_000)
    table, _ = kv_cache.allocate([], tokens)
    while table.room < tokens:
        kv_cache.advance(table, table.room - lag, [])
        assert kv_cache.grow(table, tokens, bulk=False)
