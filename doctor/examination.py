"""Which checks a machine's settings call for, in order."""

from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path

from midspan.doctor.broker import check_broker, check_cluster
from midspan.doctor.finding import Finding
from midspan.doctor.isolation import isolated
from midspan.shared.config.settings import Settings
from midspan.shared.config.sites import SERVICES
from midspan.shared.protocol.messages import Role
from midspan.shared.split.deployment import Deployment

NETWORK_SECONDS = 20.0
DEVICE_SECONDS = 120.0
"""A driver may be slow to start, and a kernel is compiled when it first runs."""


def examine(settings: Settings, nats_server: Path | None) -> Generator[Finding, None, None]:
    services = ["cloud"] if settings.host_index else [one for one in SERVICES if one in settings.services.split(",")]
    roles: list[Role] = ["edge"] if "edge" in services else []
    roles += ["cloud"] if "cloud" in services and not settings.unsplit else []
    deployment = None
    if roles:
        remedy = "correct the settings; a model from the hub needs the network once, for its config.json"
        for finding in isolated("model", partial(_check_model, settings, roles), NETWORK_SECONDS, remedy):
            yield finding
            deployment = Deployment(settings) if finding.status == "ok" else None  # Its files are at hand by now.
        # A checkpoint may imply settings of its own.
        yield from _examine_device(deployment.settings if deployment else settings, deployment, roles)
    if settings.host_index:
        yield Finding("link", "skipped", "host 0 alone has the broker and the link")
        return
    remedy = "check --nats-url and --nats-port"
    yield from isolated("nats", partial(check_broker, settings, services, nats_server), NETWORK_SECONDS, remedy)
    if settings.unsplit or not roles:
        yield Finding("link", "skipped", "--unsplit has no link" if settings.unsplit else "no worker runs here")
    elif settings.link == "tls":
        from midspan.doctor.certificates import check_tls

        remedy = "copy this machine's folder from `midspan init` again, and give its midspan.toml as --config"
        yield from isolated("link", partial(check_tls, settings, deployment, roles), NETWORK_SECONDS, remedy)
    else:
        from midspan.doctor.collectives import check_collectives

        remedy = "check that torch.distributed works here, or use --link tls"
        yield from isolated("link", partial(check_collectives, settings), DEVICE_SECONDS, remedy)
    if services != ["cloud"]:
        yield from isolated("cluster", partial(check_cluster, settings), NETWORK_SECONDS, "see the services' logs")


def _check_model(settings: Settings, roles: list[Role]) -> Iterator[Finding]:
    deployment = Deployment(settings)
    ranks = ", ".join(f"the {role} {deployment.layout(role).size}" for role in roles)
    layers = deployment.config.num_hidden_layers
    yield Finding("model", "ok", f"{settings.model}: {layers} layers, {deployment.dtype}; ranks: {ranks}")


def _examine_device(settings: Settings, deployment: Deployment | None, roles: list[Role]) -> Iterator[Finding]:
    # Here, so that a machine with no worker needs no torch, and so that the checks' processes share one import.
    from midspan.doctor.kernels import check_kernels
    from midspan.doctor.memory import check_memory

    remedy, opened = "check the driver, --device, --kernels, --dtype and --quantize", False
    for finding in isolated("back end", partial(check_kernels, settings, deployment), DEVICE_SECONDS, remedy):
        opened |= finding.status == "ok"
        yield finding
    if deployment and opened:
        yield from isolated("memory", partial(check_memory, deployment, roles), DEVICE_SECONDS, remedy)
    else:
        yield Finding("memory", "skipped", "it needs the model and the back end")
