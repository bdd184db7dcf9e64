"""What sliding windows save, and that they cost no time, in virtual time."""

from trials import DEFAULTS, route

from midspan.services.scheduler.core.kv_cache_manager import KVCacheManager
from midspan.services.scheduler.core.sequence import ScheduledSequence
from midspan.shared.protocol.messages import Sampling
from midspan.simulator.world import Model, World

GEMMA = (0, 512, 512, 512, 512, 512)
TOKENS = 8192
FULL_BLOCKS = len(GEMMA) * TOKENS // 32


def serve(blocks, cache_groups, requests=1, prompt=TOKENS - 100):
    """Returns the world at rest, and the most blocks that were taken while the first request decoded."""
    kv_cache = KVCacheManager(blocks, cache_groups=cache_groups)
    world = World(DEFAULTS, route(row=1e-5, rtt=0.08), kv_cache, Model())
    sequences = [ScheduledSequence([1] * prompt, TOKENS, [], Sampling(0, 0, 1, 0)) for _ in range(requests)]
    for sequence in sequences:
        world.submit([sequence])
    taken = 0
    while world.advance():
        if world.token_times[sequences[0]]:
            taken = max(taken, kv_cache.capacity - kv_cache.free)
    assert all(len(sequence.tokens) == TOKENS for sequence in sequences)
    return world, taken


def test_five_windowed_layers_of_six_hold_under_30_percent_of_the_full_kv():
    assert TOKENS // 32 < serve(4 * FULL_BLOCKS, GEMMA)[1] < 0.3 * FULL_BLOCKS


def test_long_prompts_fit_a_cache_that_could_not_hold_their_full_kv_and_wait_rather_than_preempt():
    world, _ = serve(FULL_BLOCKS // 2, GEMMA, requests=5)
    assert not world.scheduler.preemptions


def test_a_model_with_only_windows_serves_its_whole_context_from_one_window():
    assert serve(18, (512,))[1] == 18


def test_with_blocks_to_spare_a_prefill_is_as_quick_as_with_full_attention():
    def first_token(world):
        return next(iter(world.token_times.values()))[0]

    windowed, _ = serve(2 * FULL_BLOCKS, GEMMA)
    full, _ = serve(FULL_BLOCKS, (0,))
    assert first_token(windowed) < 1.02 * first_token(full)
