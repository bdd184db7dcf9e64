"""Divides a card's memory between an edge and a cloud that are both on it, so that both hold as many tokens.

Each works out its own part from the config, so the order in which they start, or start again, makes no difference.
"""

from midspan.shared.models.config import ModelConfig
from midspan.shared.protocol.messages import Role
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.footprint import weight_bytes

ROLES: tuple[Role, ...] = "edge", "cloud"


def runs_both_workers(deployment: Deployment) -> bool:
    """`up` names its services to each of them. A service that is started by itself has only the default."""
    settings = deployment.settings
    named = settings.services.split(",") if "services" in settings.model_fields_set else []
    return bool(deployment.middle) and set(ROLES) <= set(named)


def kv_bytes_of(deployment: Deployment, role: Role, card_bytes: int) -> int:
    """A worker's part of what both workers' weights leave of `card_bytes`."""
    left = card_bytes - sum(weight_bytes(deployment, one) for one in ROLES)
    return int(left * _cached_numbers(deployment, role) / sum(_cached_numbers(deployment, one) for one in ROLES))


def _cached_numbers(deployment: Deployment, role: Role) -> float:
    """For each token that the worker holds, on its first rank."""
    layout = deployment.layout(role)
    if role == "cloud":
        return len(deployment.middle) * _per_layer(deployment.config, layout.tp) / (layout.pp * layout.shards)
    layers = len(deployment.head) + len(deployment.tail) + (deployment.settings.speculate == "mtp")
    numbers = layers * _per_layer(deployment.config, layout.tp)
    if draft := deployment.draft:
        numbers += len(draft.head) * _per_layer(draft.config, layout.tp)
    return numbers


def _per_layer(config: ModelConfig, tp: int) -> int:
    if config.kv_lora_rank:
        return config.kv_lora_rank + config.qk_rope_head_dim
    return 2 * config.head_size * -(-config.kv_heads // tp)
