"""Builds one end of an epoch's link, over TLS or the collectives, and has the edge measure it."""

import ssl
from collections.abc import Callable
from typing import NamedTuple

import torch
from msgspec import msgpack

from midspan.shared.cost_model.costs import LinkCosts, SiteCosts
from midspan.shared.link.collective import CollectiveLink
from midspan.shared.link.credentials import Credentials
from midspan.shared.link.dialling import dial
from midspan.shared.link.frames import Arrival, FrameShape, Link, RemoteLink
from midspan.shared.link.groups import Groups
from midspan.shared.link.probe import Probe
from midspan.shared.link.rendezvous import Rendezvous
from midspan.shared.link.tls import TlsLink
from midspan.shared.protocol.addresses import broker_address
from midspan.shared.protocol.messages import Connect, LinkKey, Notice, Role
from midspan.shared.split.deployment import Deployment


class LinkHandle(NamedTuple):
    """A link, and what was learnt in building it. Only the edge learns the costs."""

    link: Link
    shape: FrameShape
    store: Rendezvous
    way: str = ""
    costs: LinkCosts = LinkCosts()
    cloud: SiteCosts | None = None


class Handlers(NamedTuple):
    """They are called from the link's threads."""

    on_arrival: Callable[[Arrival], None]
    on_fault: Callable[[str], None]
    on_notice: Callable[[Notice, int], None]
    """With its size in bytes. Only TLS carries them."""


class Builder:
    def __init__(self, deployment: Deployment, role: Role, site: str, credentials: Credentials | None) -> None:
        self._settings, self._shape = deployment.settings, FrameShape.of(deployment)
        self._is_cloud = role == "cloud"
        self._site = site
        self._credentials = credentials
        self._paths: dict[str | None, LinkCosts] = {}
        """The last one that was measured, by the cloud's address."""

    def build(
        self,
        order: Connect,
        store: Rendezvous,
        connections: list[ssl.SSLSocket] | None,
        device: torch.device,
        handlers: Handlers,
    ) -> LinkHandle:
        """Blocks until the other end has done the same. A cloud that was dialled brings its `connections`."""
        link: RemoteLink
        if self._credentials:
            connections = connections or dial(self._credentials, self._site, order)
            way = f"TLS with {connections[0].getpeername()[0]}"
            link, store = self._over_tls(connections, order.epoch, handlers)
        else:
            link, way = self._over_collectives(store, device)
        probe, link_handle = Probe(link, store), LinkHandle(link, self._shape, store, way)

        def broke(reason: str) -> None:
            probe.fail(reason)
            handlers.on_fault(reason)

        link.on_fault = broke
        if isinstance(link, TlsLink):
            link.start()
        try:
            if self._is_cloud:
                probe.echo(self._shape)
            else:
                costs = probe.measure(self._shape, self._paths.get(order.address))
                link_handle = link_handle._replace(
                    costs=costs, cloud=msgpack.decode(store.get("costs"), type=SiteCosts)
                )
                self._paths = {order.address: costs}
        except BaseException:
            link.close()
            raise
        link.on_arrival = handlers.on_arrival
        return link_handle

    def _over_tls(self, connections: list[ssl.SSLSocket], epoch: int, handlers: Handlers) -> tuple[TlsLink, Rendezvous]:
        """With a store whose keys cross in the link itself, and so need no broker."""

        def hear(message: Notice | LinkKey, size: int) -> None:
            if isinstance(message, LinkKey):
                store.learn(message.key, message.value)
            else:
                handlers.on_notice(message, size)

        expected = Notice | LinkKey if self._is_cloud else LinkKey
        link = TlsLink(connections, self._shape, self._settings.link_timeout, expected)
        store = Rendezvous(lambda key, value: link.tell(LinkKey(epoch, key, value)))
        link.on_message = hear
        return link, store

    def _over_collectives(self, store: Rendezvous, device: torch.device) -> tuple[CollectiveLink, str]:
        settings = self._settings
        broker, exposed = broker_address(settings.broker_url)[0], settings.allows_unauthenticated("link")
        groups = Groups(store, int(self._is_cloud), device, broker, settings.link_host, exposed)
        if groups.collectives == "hccl":
            self._paths = {}  # It connects on first use, which must not be in the middle of a step.
        return CollectiveLink(groups, self._shape, settings.link_timeout), f"{groups.collectives} from {groups.address}"
