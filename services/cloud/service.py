"""The cloud's shell: runs the middle layers on its sites' frames, a slice at a time, and sends them back."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import torch

from midspan.kernels.ops import Op, Taps
from midspan.services.cloud.backlog import Slice
from midspan.services.cloud.rota import Rota
from midspan.services.cloud.tenant import Tenant
from midspan.shared.deployment import Deployment
from midspan.shared.errors import MidspanError
from midspan.shared.liaison import FAULTS, Crossing, Liaison
from midspan.shared.link.collective import brief
from midspan.shared.link.dialling import Listener
from midspan.shared.messages import DECODE, ToCloud
from midspan.shared.models.families import Model
from midspan.shared.ports import listen
from midspan.shared.settings import join_address
from midspan.shared.weights import Weights
from midspan.shared.worker import Worker

log = logging.getLogger(__name__)

HANDOVER_SECONDS = 0.002
"""Enough for the link's thread to hand over a frame that is already here."""


class Cloud(Worker[Tenant]):
    role = "cloud"
    inbox = ToCloud

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment, (settings := deployment.settings).quotas)
        self._rota = Rota(settings.step_tokens)
        self.decode_arrived = asyncio.Event()
        if self.is_dialled:
            host = settings.link_host or "127.0.0.1"
            if host in ("0.0.0.0", "::") and not settings.link_address:
                raise MidspanError(f"--link-host {host} needs --link-address, at which the edges reach this machine")
            self._address = settings.link_address or join_address(host, settings.link_port)
            self._server = listen(host, settings.link_port, "--link-port")

    def weights(self) -> Weights:
        return Weights(self.deployment.checkpoint)

    def stages(self, model: Model) -> Mapping[str, Sequence[Op]]:
        return {"middle": model.layers(self.deployment.middle)}

    def open_up(self) -> str | None:
        if not self.credentials:
            return None
        listener = Listener(self._server, self.credentials, {site: one.reading for site, one in self.liaisons.items()})
        listener.on_call = lambda site, order, connections: self.bus.soon(
            self.liaisons[site].connect, order, connections
        )
        listener.on_change = partial(self.bus.soon, self._check_again)
        threading.Thread(target=listener.run, daemon=True).start()
        log.info("edges may dial %s", self._address)
        return self._address

    def _check_again(self) -> None:
        """Sites that are still welcome dial again at once, and lose nothing."""
        for liaison in self.liaisons.values():
            liaison.fault("the certificates have changed")

    def open_session(self, liaison: Liaison[Tenant], crossing: Crossing, epoch: int) -> Tenant:
        return Tenant(self, liaison, crossing, epoch)

    async def work(self) -> bool:
        tenants = {site: liaison.session for site, liaison in self.liaisons.items() if liaison.session}
        if not (turn := self._rota.next({site: tenant.backlog for site, tenant in tenants.items()})):
            return False
        parts, began = [(tenants[site], part) for site, part in turn.items()], time.perf_counter_ns()
        first, taps = parts[0][1].task, Taps() if any(part.task.announcement.timed for _, part in parts) else None
        try:
            if not first.voided:
                self._run(parts, taps)
        except FAULTS as error:
            for site in turn:
                self.liaisons[site].fault(brief(error))
            return True
        for site, part in turn.items():
            try:
                tenants[site].finish(part, began, taps.laps if taps else [])
            except FAULTS as error:
                self.liaisons[site].fault(brief(error))
        self._rota.charge(turn, (time.perf_counter_ns() - began) / 1e9)
        backlogs = [tenant.backlog for tenant in tenants.values()]
        # Word may have come that a decode is void, or a frame that can share the next step.
        if first.channel != DECODE or len(backlogs) > 1 or backlogs[0].decodes_wait or backlogs[0].announced[DECODE]:
            await self.bus.catch_up()
        # One that came during the slice would otherwise sit out the next ones too.
        if first.channel != DECODE and any(backlog.announced[DECODE] for backlog in backlogs):
            self.decode_arrived.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.decode_arrived.wait(), HANDOVER_SECONDS)
        return True

    def _run(self, parts: list[tuple[Tenant, Slice]], taps: Taps | None) -> None:
        compute, (tenant, first) = self.resources.compute, parts[0]
        if len(parts) == 1:
            compute.stages[0].run(first.task.batch, tenant.inputs(first), tenant.outputs(first), first.layers, taps)
        else:
            batch = [span for _, part in parts for span in part.task.batch]
            inputs = torch.cat([tenant.inputs(part).to(self._joint.device) for tenant, part in parts])
            rows = compute.stages[0].run(batch, inputs, self._joint, first.layers, taps)
            counts = [part.task.rows if self.deployment.tail else part.task.sampled for _, part in parts]
            for (tenant, part), own in zip(parts, self._joint[:rows].split(counts), strict=True):
                tenant.outputs(part)[: len(own)] = own
        compute.backend.wait()

    @cached_property
    def _joint(self) -> torch.Tensor:
        backend, rows = self.resources.compute.backend, self.deployment.settings.step_tokens
        return torch.empty(rows, self.deployment.config.hidden_size, dtype=backend.dtype, device=backend.device)
