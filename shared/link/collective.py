"""Frames over torch.distributed.

Each channel has a group for each direction: a prefill's megabytes never sit in front of a decode's
kilobytes, and NCCL, which runs a group's operations in order, cannot put a send behind a receive.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch

from midspan.shared.link.frames import Arrival, Frame, FrameShape, Header
from midspan.shared.link.groups import Groups
from midspan.shared.messages import CHANNELS, FRAMES_IN_FLIGHT

# One more than can be in flight, so that a receive is still posted while an arrival is in use.
RING = FRAMES_IN_FLIGHT + 1


class CollectiveLink:
    def __init__(
        self,
        groups: Groups,
        shape: FrameShape,
        timeout: float,
        on_arrival: Callable[[Arrival], None],
        on_fault: Callable[[str], None],
    ) -> None:
        self._senders: list[_Sender] = []
        self._receivers: list[_Receiver] = []
        for channel in CHANNELS:
            by_sender = [groups.open(channel, sender) for sender in (0, 1)]
            self._senders.append(_Sender(_Pipe(groups, by_sender[groups.rank], shape, timeout)))
            self._receivers.append(_Receiver(_Pipe(groups, by_sender[1 - groups.rank], shape, timeout), channel))
        for receiver in self._receivers:
            threading.Thread(target=receiver.deliver, args=(on_arrival, on_fault), daemon=True).start()

    def outbox(self, channel: int) -> torch.Tensor:
        return self._senders[channel].outbox()

    def send(self, channel: int, rows: int, held_ns: int = 0) -> None:
        self._senders[channel].send(rows, held_ns)

    def expect(self, channel: int, rows: int) -> None:
        self._receivers[channel].expect(rows)

    def release(self, channel: int) -> None:
        self._receivers[channel].release()

    def close(self) -> None:
        for receiver in self._receivers:
            receiver.due.put(None)
            receiver.pipe.hang_up()
        for sender in self._senders:
            sender.pipe.hang_up()


class _Pipe:
    """One direction of a channel."""

    def __init__(self, groups: Groups, group: Any, shape: FrameShape, timeout: float) -> None:
        self.group = group
        self.peer = 1 - groups.rank
        self.frames = [Frame(shape, groups.device) for _ in range(RING)]
        self.timeout = timedelta(seconds=timeout)
        self.receives_ahead = groups.receives_ahead
        self._gloo = groups.collectives == "gloo"

    def hang_up(self) -> None:
        with contextlib.suppress(RuntimeError):
            if self._gloo:
                # gloo has no abort, but a wait that times out closes the pair and ends every other wait on it.
                self.group.recv([torch.empty(1)], self.peer, 1).wait(timedelta(milliseconds=1))
            else:
                self.group.abort()


class _Sender:
    def __init__(self, pipe: _Pipe) -> None:
        self.pipe = pipe
        self._sending: deque[Any] = deque()
        self._number = 0

    def outbox(self) -> torch.Tensor:
        if len(self._sending) == RING:
            # Over long ago, or more frames would be in flight than a channel allows.
            self._sending.popleft().wait(self.pipe.timeout)
        return self.pipe.frames[self._number % RING].hidden

    def send(self, rows: int, held_ns: int) -> None:
        frame = self.pipe.frames[self._number % RING]
        frame.write_header(Header(self._number, rows, held_ns))
        self._sending.append(self.pipe.group.send([frame.sized(rows)[1]], self.pipe.peer, 0))
        self._number += 1


class _Receiver:
    """A gloo send waits for its receive to be posted, so receives are posted ahead to save that trip.

    They are waited on only once a frame is due: a wait that timed out would close an idle link.
    """

    def __init__(self, pipe: _Pipe, channel: int) -> None:
        self.pipe = pipe
        self.due: SimpleQueue[tuple[Any, int, int] | None] = SimpleQueue()
        self._channel = channel
        self._posted: deque[Any] = deque()
        self._expected = 0
        self._released = 0
        if pipe.receives_ahead:
            self._posted.extend(self._post(frame.buffer) for frame in pipe.frames)

    def _post(self, buffer: torch.Tensor) -> Any:
        return self.pipe.group.recv([buffer], self.pipe.peer, 0)

    def expect(self, rows: int) -> None:
        if self._expected - self._released == RING:
            raise RuntimeError("too many frames are in flight")
        frame = self.pipe.frames[self._expected % RING]
        work = self._posted.popleft() if self.pipe.receives_ahead else self._post(frame.sized(rows)[1])
        self.due.put((work, self._expected, rows))
        self._expected += 1

    def release(self) -> None:
        if self.pipe.receives_ahead:
            self._posted.append(self._post(self.pipe.frames[self._released % RING].buffer))
        self._released += 1

    def deliver(self, on_arrival: Callable[[Arrival], None], on_fault: Callable[[str], None]) -> None:
        while due := self.due.get():
            work, number, rows = due
            frame = self.pipe.frames[number % RING]
            try:
                work.wait(self.pipe.timeout)
            except RuntimeError as error:
                return on_fault(f"the link broke: {brief(error)}")
            header = frame.read_header()
            if (header.number, header.rows) != (number, rows):
                return on_fault(f"frame {header.number} has {header.rows} rows, but frame {number} of {rows} was due")
            on_arrival(Arrival(self._channel, frame.sized(rows)[0], header.held_ns, time.perf_counter_ns()))
        return None


def brief(error: BaseException) -> str:
    """The first sentence of one of torch's errors, without the place in its source."""
    line = str(error).strip().partition("\n")[0]
    return (line.partition("] ")[2] if line.startswith("[/") else line).partition(". ")[0]
