"""The KV cache, its offload, and the cache on disk."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from midspan.shared.config.group import USER_PATH, Group
from midspan.shared.host.folders import cache_home


class CacheSettings(Group):
    heading = "Caches"

    kv_cache_tokens: int | None = Field(
        None, ge=32, le=2**30, description="KV capacity; memory is taken only as it is used (from free memory)"
    )
    prefix_cache: bool = Field(True, description="reuse the KV of prompts that begin alike (on)")
    kv_spill_tokens: int = Field(0, ge=0, le=2**30, description="the capacity of KV offload, for evicted blocks")
    kv_spill_dir: Annotated[Path | None, USER_PATH] = Field(None, description="a folder for KV offload (host memory)")
    memory_reserve_mb: int = Field(256, ge=0, le=2**30, description="admit nothing while less memory than this is free")
    cache_dir: Annotated[Path, USER_PATH] = Field(
        default_factory=cache_home,
        description="for nats-server, converted weights and the cost model (~/.cache/midspan)",
    )
