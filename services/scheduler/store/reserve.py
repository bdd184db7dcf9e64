"""Room that the job store keeps on its disk, so that a full disk does not stop what would free some.

It has two shares, each a stream of random bytes. A new job needs both to be in place. Results may use one up, and
erasing may use up the other.
"""

import os
from collections.abc import Mapping

from nats.js import api

from midspan.services.scheduler.store.streams import Streams, WriteRefused

RESERVE = "MIDSPAN_RESERVE_"
SHARES = 2


class Reserve:
    def __init__(self, streams: Streams, found: Mapping[str, api.StreamInfo]) -> None:
        self._streams = streams
        self._sizes = {name: info.state.bytes for name, info in found.items() if name.startswith(RESERVE)}

    async def fill(self, shares: int, size: int, piece_bytes: int) -> None:
        """Sees to it that so many shares are in place, with `size` bytes each. Raises WriteRefused without room."""
        for number in range(shares):
            name = f"{RESERVE}{number}"
            if self._sizes.get(name, 0) >= size:
                continue
            subject = f"midspan.store.reserve.{number}"
            try:
                state = await self._streams.create(name, subject)
                self._sizes[name] = state.bytes
                count = state.messages
                while self._sizes[name] < size:
                    count += 1
                    await self._streams.append(name, subject, os.urandom(piece_bytes), count)
                    self._sizes[name] += piece_bytes
            except WriteRefused:
                # nats-server 2.15 takes no more writes on a stream where one has failed.
                await self._delete(name)
                raise

    async def release(self, keep: int) -> bool:
        """Gives one share's room back, unless only the first `keep` are left."""
        for number in reversed(range(keep, SHARES)):
            name = f"{RESERVE}{number}"
            if name in self._sizes:
                await self._delete(name)
                return True
        return False

    async def _delete(self, name: str) -> None:
        await self._streams.delete(name)
        self._sizes.pop(name, None)
