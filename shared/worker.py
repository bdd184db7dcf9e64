"""What the edge and the cloud do alike: load, send heartbeats, build a link for each epoch, run stages.

Stages run on the event loop's own thread, because every hop between threads would be paid for each token.
Heartbeats therefore have a thread and a connection to themselves.
"""

import asyncio
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from msgspec import msgpack
from msgspec.structs import replace

from midspan.kernels.ops import Op
from midspan.shared.background import in_background
from midspan.shared.bus import Bus, broker_address
from midspan.shared.costs import LinkCosts, SiteCosts
from midspan.shared.deployment import Deployment
from midspan.shared.errors import MidspanError
from midspan.shared.jobs import PipelineStatus
from midspan.shared.link.collective import CollectiveLink, brief
from midspan.shared.link.frames import Arrival, FrameShape, Link
from midspan.shared.link.groups import Groups
from midspan.shared.link.loopback import LoopbackLink
from midspan.shared.link.probe import Probe
from midspan.shared.link.rendezvous import Rendezvous
from midspan.shared.messages import HEARTBEAT_SECONDS, PROTOCOL, Connect, Heartbeat, LinkKey, Refusal, Role, Subjects
from midspan.shared.models.llama import Llama
from midspan.shared.site import Site
from midspan.shared.weights import Weights

log = logging.getLogger(__name__)

# How torch reports a dead link, and how kernels and sessions report a message that makes no sense.
FAULTS = (RuntimeError, ValueError, OverflowError, OSError, MemoryError)


class Crossing(NamedTuple):
    """A link, and what the edge learnt in building it."""

    link: Link
    shape: FrameShape
    costs: LinkCosts = LinkCosts()
    cloud: SiteCosts | None = None


class Session(Protocol):
    """A worker's state within one epoch. A fault throws it away whole."""

    def receive(self, message: Any) -> None: ...

    def arrive(self, arrival: Arrival) -> None: ...

    async def work(self) -> bool:
        """Run one stage. False if none was ready."""

    def describe(self) -> PipelineStatus | None:
        """Called from the heartbeats' thread too."""


class Worker(ABC):
    role: Role
    inbox: Any
    """The union of the messages that this worker accepts."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.subjects = Subjects()
        self._link: Link | None = None
        self._session: Session | None = None
        self._stores: dict[int, Rendezvous] = {}

    @abstractmethod
    def stages(self, model: Llama) -> Mapping[str, Sequence[Op]]: ...

    @abstractmethod
    def open_session(self, crossing: Crossing, epoch: int) -> Session: ...

    async def serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._stirred = asyncio.Event()
        weights = Weights(self.deployment.checkpoint)
        stages = await in_background(lambda: self.stages(Llama(self.deployment.config, weights)))
        self._state = Heartbeat(PROTOCOL, secrets.randbits(63), self.deployment.identity(weights.shards))
        self.bus = Bus(self._fault)
        await self.bus.connect(self.deployment.settings.broker_url)
        await self.bus.subscribe(self.subjects.to(self.role), self.inbox, self._receive)
        await self.bus.subscribe(self.subjects.link_keys(self.role), LinkKey, self._learn_key)
        await self.bus.connection.flush()
        # Heartbeats start first, so that a mismatch is refused before a long load.
        await asyncio.gather(self.bus.watch(), in_background(lambda: asyncio.run(self._beat())), self._work(stages))

    async def _beat(self) -> None:
        bus = Bus()
        await bus.connect(self.deployment.settings.broker_url)
        while True:
            if bus.connection.is_connected:
                bus.send(self.subjects.heartbeats(self.role), self._reading())
                await bus.flush()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _reading(self) -> Heartbeat:
        state, session = self._state, self._session
        return replace(state, worker=state.worker and self.site.status(), pipeline=session and session.describe())

    def _report(self, **changes: Any) -> None:
        self._state = replace(self._state, **changes)
        self._send_soon(self.subjects.heartbeats(self.role), self._reading())

    def stir(self) -> None:
        """A stage may have become ready, or a message be waiting to go."""
        self._stirred.set()

    def _send_soon(self, subject: str, message: Heartbeat | LinkKey) -> None:
        self.bus.send(subject, message)
        self._stirred.set()

    async def _work(self, stages: Mapping[str, Sequence[Op]]) -> None:
        self.site = site = await in_background(lambda: Site(self.deployment, stages))
        status = site.status()
        log.info("loaded %.0f MB of weights on %s", status.weight_bytes / 1e6, status.backend)
        self._report(worker=status, kv_blocks=site.compute.kv_blocks, spill_blocks=site.spill.slots)
        while True:
            self._stirred.clear()
            epoch = self._state.epoch
            try:
                worked = self._session is not None and await self._session.work()
            except FAULTS as error:
                self._fault(brief(error), epoch)
                continue
            await self.bus.flush()
            await (asyncio.sleep(0) if worked else self._stirred.wait())

    def _receive(self, message: Any) -> None:
        if isinstance(message, Refusal):
            if message.instance == self._state.instance:
                raise MidspanError(f"the scheduler refused this {self.role}: {message.reason}")
        elif isinstance(message, Connect):
            if message.epoch > self._state.epoch:
                self._connect(message)
        elif self._session and message.epoch == self._state.epoch:
            try:
                self._session.receive(message)
            except FAULTS as error:
                self._fault(brief(error))
            self._stirred.set()

    def _store(self, epoch: int) -> Rendezvous:
        """The other end's keys may arrive before the scheduler's word that the epoch has begun."""
        if epoch not in self._stores:
            subject = self.subjects.link_keys("cloud" if self.role == "edge" else "edge")

            def publish(key: str, value: bytes) -> None:
                self._loop.call_soon_threadsafe(self._send_soon, subject, LinkKey(epoch, key, value))

            recent = sorted(self._stores)[-2:]
            self._stores = {kept: self._stores[kept] for kept in recent} | {epoch: Rendezvous(publish)}
        return self._stores[epoch]

    def _learn_key(self, message: LinkKey) -> None:
        if message.epoch >= self._state.epoch:
            self._store(message.epoch).learn(message.key, message.value)

    def _connect(self, message: Connect) -> None:
        self._hang_up()
        self._report(epoch=(epoch := message.epoch), linked=False, fault=None)
        if self._state.instance not in message.instances:
            return
        store = self._store(epoch)

        def linked(building: asyncio.Future[Crossing]) -> None:
            if error := building.exception():
                self._fault(f"the link could not be built: {brief(error)}", epoch)
            elif epoch != self._state.epoch or self._state.fault:
                building.result().link.close()
            else:
                self._link = building.result().link
                self._session = self.open_session(building.result(), epoch)
                self._report(linked=True)

        in_background(lambda: self._build_link(store, epoch)).add_done_callback(linked)

    def _build_link(self, store: Rendezvous, epoch: int) -> Crossing:
        settings, backend = self.deployment.settings, self.site.compute.backend
        shape = FrameShape(settings.step_tokens, self.deployment.config.hidden_size, backend.dtype)
        if not self.deployment.middle:
            return Crossing(LoopbackLink(shape, backend.device, lambda arrival: self._arrive(arrival, epoch)), shape)

        def on_loop(handle: Callable[[Any, int], None]) -> Callable[[Any], Any]:
            return lambda event: self._loop.call_soon_threadsafe(handle, event, epoch)

        broker, _ = broker_address(settings.broker_url)
        groups = Groups(store, int(self.role == "cloud"), backend.device, broker, settings.link_host)
        link = CollectiveLink(groups, shape, settings.link_timeout)
        try:
            if self.role == "cloud":
                store.set("costs", msgpack.encode(self.site.costs))
                Probe(link, store).echo(shape)
                crossing = Crossing(link, shape)
            else:
                costs = Probe(link, store).measure(shape)
                crossing = Crossing(link, shape, costs, msgpack.decode(store.get("costs"), type=SiteCosts))
        except FAULTS:
            link.close()
            raise
        link.on_arrival, link.on_fault = on_loop(self._arrive), on_loop(self._fault)
        log.info("linked over %s from %s", groups.collectives, groups.address)
        return crossing

    def _arrive(self, arrival: Arrival, epoch: int) -> None:
        if self._session and epoch == self._state.epoch:
            self._session.arrive(arrival)
            self._stirred.set()

    def _fault(self, reason: str, epoch: int | None = None) -> None:
        if self._state.epoch and epoch in (None, self._state.epoch) and not self._state.fault:
            log.warning("%s", reason)
            self._hang_up()
            self._report(linked=False, fault=reason)

    def _hang_up(self) -> None:
        if self._link:
            self._link.close()
        self._link = self._session = None
