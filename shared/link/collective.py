"""Frames over torch.distributed.

Each channel has a group for each direction: a prefill's megabytes never sit in front of a decode's
kilobytes, and HCCL, which runs a group's operations in order, cannot put a send behind a receive.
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

from midspan.kernels.streams import take_own_stream
from midspan.shared.link.congestion import keep_windows_open_to
from midspan.shared.link.encoding import PayloadSpec
from midspan.shared.link.frames import RING, Arrival, Frame, FrameShape, Header, Spares
from midspan.shared.link.groups import Groups
from midspan.shared.protocol.errors import brief
from midspan.shared.protocol.messages import CHANNELS


class CollectiveLink:
    on_arrival: Callable[[Arrival], None]
    on_fault: Callable[[str], None]
    """Both are called from the link's threads, and only while a frame is due."""

    def __init__(self, groups: Groups, shape: FrameShape, timeout: float) -> None:
        self._shape = shape
        self._senders: list[_Sender] = []
        self._receivers: list[_Receiver] = []
        for channel in CHANNELS:
            by_sender = [groups.open(channel, sender) for sender in (0, 1)]
            self._senders.append(_Sender(_Pipe(groups, by_sender[groups.rank], shape, timeout)))
            self._receivers.append(_Receiver(_Pipe(groups, by_sender[1 - groups.rank], shape, timeout), channel))
        keep_windows_open_to(groups.peer_address)
        for receiver in self._receivers:
            threading.Thread(target=receiver.deliver, args=(self,), daemon=True).start()

    def outbox(self, channel: int) -> torch.Tensor:
        return self._senders[channel].pipe.spares.peek().hidden

    def send(self, channel: int, payload_spec: PayloadSpec, held_ns: int = 0, busy_ns: int = 0) -> None:
        received = self._receivers[channel].delivered
        self._senders[channel].send(payload_spec.rows, self._shape.bytes_of(payload_spec), received, held_ns, busy_ns)

    def expect(self, channel: int, payload_spec: PayloadSpec) -> None:
        self._receivers[channel].expect(payload_spec.rows, self._shape.bytes_of(payload_spec))

    def release(self, channel: int) -> None:
        self._receivers[channel].release()
        self._senders[channel].reclaim(self._receivers[channel].acknowledged)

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
        self.spares = Spares(shape, groups.device)
        self.timeout = timedelta(seconds=timeout)
        self.receives_ahead = groups.receives_ahead
        self.device, self._collectives = groups.device, groups.collectives

    def hang_up(self) -> None:
        with contextlib.suppress(RuntimeError):
            if self._collectives == "gloo":
                # gloo has no abort, but a wait that times out closes the pair and ends every other wait on it.
                self.group.recv([torch.empty(1)], self.peer, 1).wait(timedelta(milliseconds=1))
            else:
                self.group.abort_hccl_comm("closed")


class _Sender:
    def __init__(self, pipe: _Pipe) -> None:
        self.pipe = pipe
        self._sending: deque[tuple[Any, Frame]] = deque()
        self._sent = 0

    def send(self, rows: int, size: int, received: int, held_ns: int, busy_ns: int) -> None:
        if len(self._sending) > 2 * RING:
            raise RuntimeError("the other end acknowledges no frames")
        frame = self.pipe.spares.take()
        frame.write_header(Header(self._sent, rows, received, held_ns, busy_ns, size))
        self._sending.append((self.pipe.group.send([frame.sized(rows, size)[1]], self.pipe.peer, 0), frame))
        self._sent += 1

    def reclaim(self, acknowledged: int) -> None:
        """The other end has these frames, so waiting for their sends never blocks."""
        while self._sending and self._sent - len(self._sending) < acknowledged:
            work, frame = self._sending.popleft()
            work.wait(self.pipe.timeout)
            self.pipe.spares.give(frame)


class _Receiver:
    """A gloo send waits for its receive to be posted, so receives are posted ahead to save that trip.

    They are waited on only once a frame is due: a wait that timed out would close an idle link.
    """

    def __init__(self, pipe: _Pipe, channel: int) -> None:
        self.pipe = pipe
        self.due: SimpleQueue[tuple[Any, Frame, int, int] | None] = SimpleQueue()
        self.delivered = self.acknowledged = 0
        self._channel = channel
        self._in_use: deque[Frame] = deque()
        self._posted = deque(self._post() for _ in range(RING) if pipe.receives_ahead)

    def _post(self, *exact: int) -> tuple[Any, Frame]:
        frame = self.pipe.spares.take()
        return self.pipe.group.recv([frame.sized(*exact)[1] if exact else frame.buffer], self.pipe.peer, 0), frame

    def expect(self, rows: int, size: int) -> None:
        if len(self._in_use) == RING:
            raise ValueError("too many frames are in flight")
        work, frame = self._posted.popleft() if self.pipe.receives_ahead else self._post(rows, size)
        self._in_use.append(frame)
        self.due.put((work, frame, rows, size))

    def release(self) -> None:
        self.pipe.spares.give(self._in_use.popleft())
        if self.pipe.receives_ahead:
            self._posted.append(self._post())

    def deliver(self, link: CollectiveLink) -> None:
        take_own_stream(self.pipe.device)
        while due := self.due.get():
            work, frame, rows, size = due
            hidden, number = frame.sized(rows, size)[0], self.delivered
            try:
                work.wait(self.pipe.timeout)
                (header := frame.read_header()).check(number, rows, size)
            except (RuntimeError, ValueError) as error:
                return link.on_fault(f"the link broke: {brief(error)}")
            self.delivered, self.acknowledged = number + 1, header.received
            link.on_arrival(Arrival(self._channel, hidden, time.perf_counter_ns(), header.held_ns, header.busy_ns))
        return None
