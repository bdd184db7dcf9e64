"""The cloud's shell: runs the middle layers on its sites' frames, a slice at a time, and sends them back."""

import asyncio
import contextlib
import logging
import threading
import time
from functools import cached_property, partial

import torch

from midspan.kernels.batch import Batch
from midspan.kernels.ops import Taps
from midspan.services.cloud.fair_queue import FairQueue
from midspan.services.cloud.flights import Flight, Flights
from midspan.services.cloud.tenant import Parts, Tenant
from midspan.shared.distributed.leader import Leader
from midspan.shared.distributed.mesh import Mesh
from midspan.shared.link.builder import LinkHandle
from midspan.shared.link.dialling import Listener
from midspan.shared.protocol.addresses import join_address
from midspan.shared.protocol.errors import MidspanError, brief
from midspan.shared.protocol.messages import DECODE, ToCloud
from midspan.shared.split.deployment import Deployment
from midspan.shared.transport.ports import listen
from midspan.shared.worker.base import Worker
from midspan.shared.worker.site_connection import FAULTS, SiteConnection

log = logging.getLogger(__name__)

HANDOVER_SECONDS = 0.002
"""Enough for the link's thread to hand over a frame that is already here."""


class Cloud(Worker[Tenant]):
    role = "cloud"
    inbox = ToCloud

    def __init__(self, deployment: Deployment, mesh: Mesh | None = None) -> None:
        super().__init__(deployment, (settings := deployment.settings).quotas, mesh)
        self._flights: Flights | None = None
        self._fair_queue = FairQueue(settings.step_tokens)
        self.decode_arrived = asyncio.Event()
        if self.is_dialled:
            host = settings.link_host or "127.0.0.1"
            if host in ("0.0.0.0", "::") and not settings.link_address:
                raise MidspanError(f"--link-host {host} needs --link-address, at which the edges reach this machine")
            self._address = settings.link_address or join_address(host, settings.link_port)
            self._server = listen(host, settings.link_port, "--link-port")

    def open_up(self) -> str | None:
        if isinstance(runner := self.resources.runner, Leader) and runner.layout.pipelined:
            self._flights = Flights(runner, partial(self.bus.soon, self.stir))
        if not self.credentials:
            return None
        listener = Listener(
            self._server, self.credentials, {site: one.reading for site, one in self.connections.items()}
        )
        listener.on_call = lambda site, order, connections: self.bus.soon(
            self.connections[site].connect, order, connections
        )
        listener.on_change = partial(self.bus.soon, self._check_again)
        threading.Thread(target=listener.run, daemon=True).start()
        log.info("edges may dial %s", self._address)
        return self._address

    def _check_again(self) -> None:
        """Sites that are still welcome dial again at once, and lose nothing."""
        for connection in self.connections.values():
            connection.fault("the certificates have changed")

    def open_session(self, connection: SiteConnection[Tenant], link_handle: LinkHandle, epoch: int) -> Tenant:
        if self._flights:
            self._flights.settle()
        return Tenant(self, connection, link_handle, epoch, self.decode_arrived)

    async def work(self) -> bool:
        for flight in self._flights.landed() if self._flights else ():
            self._land(flight)
        tenants = {site: connection.session for site, connection in self.connections.items() if connection.session}
        closed = self._flights.closed if self._flights else ()
        if not (turn := self._fair_queue.next({site: tenant.backlog for site, tenant in tenants.items()}, closed)):
            return False
        parts, began = [(tenants[site], part) for site, part in turn.items()], time.perf_counter_ns()
        first, taps = parts[0][1].task, Taps() if any(part.task.announcement.timed for _, part in parts) else None
        try:
            if self._flights:
                self._flights.launch(parts, _batch(parts), None if first.voided else self._inputs(parts))
            elif not first.voided:
                self._run(parts, taps)
        except FAULTS as error:
            for site in turn:
                self.connections[site].fault(brief(error))
            return True
        if not self._flights:
            self._finish(parts, began, taps.laps if taps else [])
            self._fair_queue.charge(turn, (time.perf_counter_ns() - began) / 1e9)
        backlogs = [tenant.backlog for tenant in tenants.values()]
        # Word may have come that a decode is void, or a frame that can share the next step.
        if first.channel != DECODE or len(backlogs) > 1 or backlogs[0].decodes_wait or backlogs[0].announced[DECODE]:
            await self.bus.catch_up()
        # One that came during the slice would otherwise sit out the next ones too.
        if first.channel != DECODE and any(backlog.announced[DECODE] for backlog in backlogs):
            self.decode_arrived.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HANDOVER_SECONDS):
                    await self.decode_arrived.wait()
        return True

    def _run(self, parts: Parts, taps: Taps | None) -> None:
        runner, (tenant, first) = self.resources.runner, parts[0]
        if len(parts) == 1:
            runner.stages[0].run(first.task.batch, tenant.inputs(first), tenant.outputs(first), first.layers, taps)
        else:
            rows = runner.stages[0].run(_batch(parts), self._inputs(parts), self._joint, first.layers, taps)
            self._hand_out(parts, self._joint[:rows])
        runner.backend.wait()

    def _land(self, flight: Flight) -> None:
        if flight.rows:
            self._hand_out(flight.parts, flight.rows.result())
            self.resources.runner.backend.wait()
        self._finish(flight.parts, flight.began, [])
        self._fair_queue.charge({tenant.connection.site: part for tenant, part in flight.parts}, flight.share)

    def _inputs(self, parts: Parts) -> torch.Tensor:
        return torch.cat([tenant.inputs(part).to(self._joint.device) for tenant, part in parts])

    def _hand_out(self, parts: Parts, rows: torch.Tensor) -> None:
        counts = [part.task.rows if self.deployment.tail else part.task.sampled for _, part in parts]
        for (tenant, part), own in zip(parts, rows.split(counts), strict=True):
            if tenant.current:
                tenant.outputs(part)[: len(own)] = own

    def _finish(self, parts: Parts, began: int, laps: list[int]) -> None:
        for tenant, part in parts:
            try:
                if tenant.current:
                    tenant.finish(part, began, laps)
            except FAULTS as error:
                tenant.connection.fault(brief(error))

    @cached_property
    def _joint(self) -> torch.Tensor:
        backend, rows = self.resources.runner.backend, self.deployment.settings.step_tokens
        return torch.empty(rows, self.deployment.config.hidden_size, dtype=backend.dtype, device=backend.device)


def _batch(parts: Parts) -> Batch:
    return [span for _, part in parts for span in part.task.batch]
