"""The cloud's shell: runs the middle layers on each frame and sends it back."""

import time
from collections.abc import Sequence

from midspan.kernels.ops import Op
from midspan.services.cloud.backlog import Backlog
from midspan.shared.link.frames import Arrival, Link
from midspan.shared.messages import Announcement, Clean, ToCloud
from midspan.shared.models.llama import Llama
from midspan.shared.telemetry import Headers
from midspan.shared.worker import Worker


class Cloud(Worker):
    role = "cloud"
    inbox = ToCloud

    def stages(self, model: Llama) -> Sequence[Sequence[Op]]:
        return [model.layers(self.deployment.middle)]

    def open_session(self, link: Link, epoch: int) -> "CloudSession":
        return CloudSession(self, link)


class CloudSession:
    def __init__(self, cloud: Cloud, link: Link) -> None:
        self._tracer = cloud.tracer
        self._link = link
        (self._middle,) = cloud.compute.stages
        self._backlog = Backlog[Arrival](cloud.deployment.settings.step_tokens, cloud.compute.kv_blocks)

    def receive(self, message: Announcement | Clean, headers: Headers | None) -> None:
        if isinstance(message, Announcement):
            self._link.expect(message.channel, self._backlog.announce(message, headers))
        else:
            self._backlog.clean(message.handle)

    def arrive(self, arrival: Arrival) -> None:
        self._backlog.arrive(arrival.channel, arrival)

    async def work(self) -> bool:
        if not (ready := self._backlog.next()):
            return False
        task, arrival = ready
        trace = self._tracer.start("middle", task.trace)
        rows = self._middle.run(task.batch, arrival.hidden, self._link.outbox(arrival.channel))
        self._link.send(arrival.channel, rows, time.perf_counter_ns() - arrival.time_ns)
        self._link.release(arrival.channel)
        trace.end({"midspan.sequences": len(task.batch)})
        return True
