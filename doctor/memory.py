"""What this machine's ranks need, from the model's shapes alone, against what is free."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from midspan.doctor import specimens
from midspan.doctor.finding import Finding
from midspan.kernels.batch import BLOCK_TOKENS, MAX_BRANCHES, blocks_for
from midspan.kernels.ops import Backend, Embed, Logits, Op, linears
from midspan.shared.distributed.sharding import shard
from midspan.shared.host.machine import free_memory
from midspan.shared.protocol.messages import Role
from midspan.shared.runner.backends import free_bytes, open_backend
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.stages import edge_ops
from midspan.simulator.forecast import RUNTIME_BYTES
from midspan.simulator.roofline import Roofline, made_up_model, parameters

REMEDY = (
    "stop what holds the memory, a running Midspan included; or use --quantize, fewer --kv-cache-tokens, "
    "other --edge-layers or more ranks"
)


class _Need(NamedTuple):
    """Of one rank."""

    card: int
    weights: int
    kv: int


def check_memory(deployment: Deployment, roles: Sequence[Role]) -> Iterator[Finding]:
    settings = deployment.settings
    if "cloud" in roles and (size := deployment.layout("cloud").size) % settings.hosts:
        cause = f"--hosts {settings.hosts} does not divide the cloud's {size} ranks"
        yield Finding("memory", "failed", cause, "give every host the same number of ranks")
        return
    backend = open_backend(settings, getattr(torch, deployment.dtype), cached=False)
    needs = [need for role in roles for need in _needs(deployment, role, backend)]
    runtime, kind = len(needs) * RUNTIME_BYTES + (settings.memory_reserve_mb << 20), backend.device.type
    yield _judge("memory", needs if kind == "cpu" else [], runtime, free_memory())
    if kind == "cpu":
        return
    # An edge and a cloud on one machine both count their cards from the first.
    wanted, cards = 1 + max(need.card for need in needs), getattr(torch, kind).device_count()
    detail = f"the ranks here need {wanted} {kind} devices, and there are {cards}"
    if wanted > cards:
        yield Finding("cards", "failed", detail, "use fewer ranks, or spread them with --hosts")
    else:
        yield Finding("cards", "ok", detail)
    for card in range(min(wanted, cards)):
        own = [need for need in needs if need.card == card]
        yield _judge(f"memory of {kind}:{card}", own, 0, free_bytes(torch.device(kind, card)))


def _judge(name: str, needs: Sequence[_Need], runtime: int, free: int) -> Finding:
    sizes = {"weights": sum(one.weights for one in needs), "KV": sum(one.kv for one in needs), "runtime": runtime}
    parts = ", ".join(f"{what} {size / 1e9:.2f}" for what, size in sizes.items() if size)
    detail = f"needs {sum(sizes.values()) / 1e9:.2f} GB ({parts}); {free / 1e9:.2f} GB are free"
    return Finding(name, "ok", detail) if sum(sizes.values()) <= free else Finding(name, "failed", detail, REMEDY)


def _needs(deployment: Deployment, role: Role, backend: Backend) -> Iterator[_Need]:
    """A pipeline stage's ranks all count as its first, which has the largest shard."""
    settings, layout, model = deployment.settings, deployment.layout(role), made_up_model(deployment)
    local, first = layout.size, 0
    if role == "cloud":
        local = layout.size // settings.hosts
        first = settings.host_index * local
    blocks = -(-blocks_for(settings.kv_cache_tokens or 1) // layout.shards)
    tokens = (blocks + MAX_BRANCHES * (len(settings.quotas) if role == "cloud" else 1)) * BLOCK_TOKENS
    sizes: dict[int, tuple[int, int]] = {}
    for card, seat in enumerate(layout.seats[first : first + local]):
        if seat.pp not in sizes:
            if role == "cloud":
                kv_cache = [(deployment, model.layers(layout.layers(deployment.middle, seat.pp)))]
            else:
                kv_cache = [(deployment, [op for ops in edge_ops(deployment, model).values() for op in ops])]
                if draft := deployment.draft:
                    kv_cache.append((draft, [*(small := made_up_model(draft)).head(draft.head), small.logits()]))
            sizes[seat.pp] = (
                sum(_weight_bytes(backend, [shard(op, layout, 0) for op in ops]) for _, ops in kv_cache),
                tokens * sum(Roofline(deployment, layout).kv_bytes_per_token(ops) for _, ops in kv_cache),
            )
        yield _Need(card, *sizes[seat.pp])


def _weight_bytes(backend: Backend, ops: Sequence[Op]) -> int:
    """Back ends hold weights differently, so this one is given a small matrix of each kind to weigh."""
    rates: dict[tuple[bool, torch.dtype], float] = {}
    sizes = {}
    for op in ops:
        for linear in linears(op):
            if (kind := (isinstance(op, Embed | Logits), linear.weight.dtype)) not in rates:
                small = Embed(specimens.linear(512, 512, kind[1])) if kind[0] else specimens.mlp(512, 512, kind[1])
                before = backend.weight_bytes
                backend.compile([small])
                rates[kind] = (backend.weight_bytes - before) / parameters(list(linears(small)))
            sizes[linear.weight.name] = parameters([linear]) * (4 if linear.exact else rates[kind])
    return round(sum(sizes.values()))
