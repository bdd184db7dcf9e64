"""Stops all of a worker's ranks when one stops or falls silent, which the scheduler sees as any other lost worker."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from typing import NoReturn

from msgspec import Struct, msgpack

from midspan.shared.distributed.control_channel import ControlChannel
from midspan.shared.host.machine import free_memory
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.messages import HEARTBEAT_SECONDS

log = logging.getLogger(__name__)

SILENT_BEATS = 16
"""Counted and not timed, so that a host that stalls as a whole loses nothing."""
LAST_WORD_SECONDS = 0.1


class RankHeartbeat(Struct, tag=True):
    rank: int
    free_bytes: int
    leaving: bool


class RankExit(Struct, tag=True):
    status: int
    reason: str


class Watchdog:
    def __init__(self, rank: int, first_on_host: bool, children: Mapping[str, "subprocess.Popen[bytes]"]) -> None:
        self._rank = rank
        self._first_on_host = first_on_host
        self._children = children
        self._channel: ControlChannel | None = None
        self._ending = threading.Lock()
        self._silences: dict[int, int] = {}
        self.free_bytes: dict[int, int] = {}
        """On the other ranks' hosts."""
        self.leaving = False
        threading.Thread(target=self._watch, daemon=True).start()

    def connect(self, channel: ControlChannel) -> None:
        self._channel = channel

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """After a failure in the middle of a decision, the ranks are out of step for good."""
        try:
            yield
        except MidspanError as error:
            self.end(2, f"error: {error}")
        except Exception as error:
            time.sleep(LAST_WORD_SECONDS)  # It may only follow from another rank's, which says more.
            self.end(1, f"rank {self._rank} failed: {error!r}"[:500])

    def end(self, status: int, reason: str = "", own: bool = True) -> NoReturn:
        self._ending.acquire()
        if reason and (self._first_on_host or not self._channel or (own and status == 1)):
            log.error("%s", reason)
        if self._channel and own:
            with contextlib.suppress(OSError):
                self._channel.publish(msgpack.encode(RankExit(status, reason)))
        if self._channel:
            time.sleep(LAST_WORD_SECONDS / 2)
        for child in self._children.values():
            child.kill()
        sys.stderr.flush()
        os._exit(status)

    def _watch(self) -> None:
        with self.shared():
            while True:
                self._beat()
                for name, child in self._children.items():
                    status = child.poll()
                    if status is not None:
                        self._hear(LAST_WORD_SECONDS)
                        self.end(2 if status == 2 else 1, f"{name} stopped with status {status}")

    def _beat(self) -> None:
        if self._channel:
            self._channel.publish(msgpack.encode(RankHeartbeat(self._rank, free_memory(), self.leaving)))
        self._hear(HEARTBEAT_SECONDS)
        for rank, beats in self._silences.items():
            self._silences[rank] += 1
            if beats > SILENT_BEATS:
                self.end(1, f"rank {rank} has been silent for {SILENT_BEATS * HEARTBEAT_SECONDS:g} seconds")

    def _hear(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._channel and (payload := self._channel.next(max(0.0, deadline - time.monotonic()))):
            word = msgpack.decode(payload, type=RankHeartbeat | RankExit)
            if isinstance(word, RankExit):
                self.end(word.status, word.reason, own=False)
            self._silences[word.rank] = 0
            self.free_bytes = self.free_bytes | {word.rank: word.free_bytes}
            if word.leaving and self._rank == 0 and not self.leaving:
                self.leaving = True
                os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(max(0.0, deadline - time.monotonic()))
