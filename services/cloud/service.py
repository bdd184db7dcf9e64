"""The cloud's shell: runs the middle layers on each frame, a slice at a time, and sends it back."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Mapping, Sequence

import torch

from midspan.kernels.ops import Op, Taps
from midspan.services.cloud.backlog import Backlog
from midspan.shared.link.frames import Arrival
from midspan.shared.messages import CHANNELS, DECODE, Announcement, Clean, CloudTimes, SliceTimes, ToCloud, Void
from midspan.shared.models.llama import Llama
from midspan.shared.worker import Crossing, Worker

HANDOVER_SECONDS = 0.002
"""Enough for the link's thread to hand over a frame that is already here."""


class Cloud(Worker):
    role = "cloud"
    inbox = ToCloud

    def stages(self, model: Llama) -> Mapping[str, Sequence[Op]]:
        return {"middle": model.layers(self.deployment.middle)}

    def open_session(self, crossing: Crossing, epoch: int) -> "CloudSession":
        return CloudSession(self, crossing, epoch)


class CloudSession:
    def __init__(self, cloud: Cloud, crossing: Crossing, epoch: int) -> None:
        self._cloud = cloud
        self._epoch = epoch
        self._link, shape, compute = crossing.link, crossing.shape, cloud.site.compute
        self._backend, (self._middle,) = compute.backend, compute.stages
        self._backlog = Backlog(shape.rows, compute.kv_blocks, self._middle.layers)
        self._arrivals: list[deque[Arrival]] = [deque() for _ in CHANNELS]
        self._decode_arrived = asyncio.Event()
        self._carry = torch.empty(shape.rows, shape.width, dtype=self._backend.carry_dtype, device=self._backend.device)

    def receive(self, message: Announcement | Void | Clean) -> None:
        if isinstance(message, Announcement):
            self._link.expect(message.channel, self._backlog.announce(message))
            self._cloud.site.spill.apply(message.moves)
        elif isinstance(message, Void):
            self._backlog.void(message.numbers)
        else:
            self._backlog.clean(message.handle)

    def arrive(self, arrival: Arrival) -> None:
        self._arrivals[arrival.channel].append(arrival)
        self._backlog.arrive(arrival.channel)
        if arrival.channel == DECODE:
            self._decode_arrived.set()

    def describe(self) -> None:
        """Only the edge has choices to tell of."""

    async def work(self) -> bool:
        if not (ready := self._backlog.next()):
            return False
        (task, layers, last), link, channel = ready, self._link, ready.task.channel
        arrival = self._arrivals[channel][0]
        began, taps = time.perf_counter_ns() - arrival.time_ns, Taps() if task.timed else None
        inputs = self._carry[: len(arrival.hidden)] if layers.start else arrival.hidden
        if task.voided:
            rows = sum(span.rows if self._cloud.deployment.tail else span.sampled for span in task.batch)
        else:
            rows = self._middle.run(task.batch, inputs, link.outbox(channel) if last else self._carry, layers, taps)
        self._backend.wait()
        held = time.perf_counter_ns() - arrival.time_ns
        task.times.append(SliceTimes(began, held, taps.laps if taps else []))
        if last:
            link.send(channel, rows, held, sum(one.ended - one.began for one in task.times))
            link.release(channel)
            self._arrivals[channel].popleft()
            if task.timed:
                times = CloudTimes(self._epoch, channel, task.number, task.times)
                self._cloud.bus.send(self._cloud.subjects.cloud_times, times)
        if channel != DECODE:
            await self._notice_decodes()
        elif self._backlog.decodes_wait or self._backlog.announced[DECODE]:
            await self._cloud.bus.catch_up()  # Word may have come that they are void.
        return True

    async def _notice_decodes(self) -> None:
        """One that came during the slice would otherwise sit out the next ones too."""
        await self._cloud.bus.catch_up()
        if self._backlog.announced[DECODE]:
            self._decode_arrived.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._decode_arrived.wait(), HANDOVER_SECONDS)
