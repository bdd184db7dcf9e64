"""The ops that each worker runs. Naming them downloads their files, and loads no weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from midspan.kernels.ops import Attending, Logits, Op
from midspan.shared.loader.dequantise import comes_quantised
from midspan.shared.loader.weights import Weights
from midspan.shared.models.deepseek import DeepSeek
from midspan.shared.models.families import Model, build_model
from midspan.shared.models.llama import TOKEN_TABLE
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.messages import Role
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.parallel_layout import ParallelLayout
from midspan.shared.split.private_layers import INPUT_TABLE, OUTPUT_TABLE, edge_weights

TIE_SAMPLES = 16


class Stages(NamedTuple):
    ops: Mapping[str, Sequence[Op]]
    files: dict[str, str]
    """A digest for each of the public model's files that they read."""


def name_stages(deployment: Deployment, role: Role, pipeline_stage: int = 0) -> Stages:
    weights = edge_weights(deployment) if role == "edge" else Weights(deployment.checkpoint)
    model = build_model(deployment.config, weights)
    if role == "cloud":
        ops = {
            "middle": model.layers(
                ParallelLayout.of(deployment.settings, role).layers(deployment.middle, pipeline_stage)
            )
        }
    else:
        ops = edge_ops(deployment, model)
        _check_tie(deployment, weights)
        if draft := deployment.draft:
            ops["draft"] = whole_model(draft, "draft ")
    return Stages(ops, deployment.checkpoint.digests(weights.shards))


def _check_tie(deployment: Deployment, weights: Weights) -> None:
    """transformers unties the tables of such a checkpoint and vLLM does not, so its meaning is open."""
    config = deployment.config
    if not config.tie_word_embeddings or deployment.settings.edge_model or deployment.settings.edge_adapter:
        return
    if not weights.entry(OUTPUT_TABLE) or comes_quantised(weights, "lm_head") or comes_quantised(weights, TOKEN_TABLE):
        return
    tables = [weights(name, config.vocab_size, config.hidden_size) for name in (INPUT_TABLE, OUTPUT_TABLE)]
    for first in range(0, config.vocab_size, config.vocab_size // TIE_SAMPLES + 1):
        one, other = (table.read(first, first + 1).float() for table in tables)
        if not torch.allclose(one, other, rtol=0.01, atol=1e-6):  # They may be stored in two dtypes.
            raise MidspanError(
                f"{deployment.checkpoint.model} has an lm_head of its own, but its config.json sets "
                "tie_word_embeddings; set that to false, or remove the lm_head"
            )


def whole_model(deployment: Deployment, prefix: str = "") -> list[Op]:
    """An unsplit one, from tokens to logits. `prefix` tells its weights from another model's on the same back end."""
    model = build_model(deployment.config, Weights(deployment.checkpoint, prefix))
    return [*model.head(deployment.head), model.logits()]


def edge_ops(deployment: Deployment, model: Model) -> dict[str, list[Op]]:
    """All that come from the served model."""
    stages = {"head": model.head(deployment.head), "tail": model.tail(deployment.tail)}
    if deployment.settings.speculate != "mtp":
        return stages
    assert isinstance(model, DeepSeek)
    stages = {name: list(map(_keeping_rows, ops)) for name, ops in stages.items()}
    return stages | dict(zip(("draft", "draft tokens", "draft states"), model.predictor(), strict=True))


def _keeping_rows(op: Op) -> Op:
    """The multi-token-prediction layer needs every row's last state, so rows are dropped only for the logits."""
    return replace(op, narrow=isinstance(op, Logits)) if isinstance(op, Attending | Logits) else op
