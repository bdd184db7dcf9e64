"""How a model's layers fall into KV cache groups, and which blocks a windowed group still holds.

All groups take uniform blocks from one pool. With G groups, a block table is interleaved: the block of group g for
the positions from `i * BLOCK_TOKENS` is `blocks[i * G + g]`. That i is the index of a *logical block*.
"""

from collections.abc import Iterable

from midspan.kernels.batch import BLOCK_TOKENS, CacheGroups

MAX_CACHE_GROUPS = 8


def group_layers(windows: Iterable[int]) -> CacheGroups:
    """Takes each layer's window. Full groups come first, and the others all get the widest window."""
    windows = list(windows)
    widest = max(windows, default=0)
    full_layers = windows.count(0)
    windowed_layers = len(windows) - full_layers
    if not full_layers or not windowed_layers:
        return (widest,)
    # One group for the rarer kind, so that all groups have about as many layers and blocks have little padding.
    ratio = min(max(full_layers, windowed_layers) // min(full_layers, windowed_layers), MAX_CACHE_GROUPS - 1)
    if full_layers > windowed_layers:
        return (0,) * ratio + (widest,)
    return (0,) + (widest,) * ratio


def first_held_block(written: int, window: int) -> int:
    """The first logical block that a windowed group keeps once `written` tokens have their KV.

    No step, rollback or retry starts before `written`. One more token is kept than the row at `written` sees,
    because an MTP layer runs one position behind the model.
    """
    return max(0, written - window) // BLOCK_TOKENS
