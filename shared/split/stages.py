"""The graphs that each worker runs. Naming them downloads their files, and loads no weights."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from midspan.kernels.batch import CacheGroups
from midspan.kernels.graph import Graph
from midspan.kernels.primitives import Attend, Primitive, WriteKV
from midspan.shared.host.machine import usable_cores
from midspan.shared.loader.dequantise import comes_quantised
from midspan.shared.loader.weights import Weights
from midspan.shared.models.decoder import TOKEN_TABLE, Model
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.messages import Role
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.draft_weights import DRAFT_PREFIX
from midspan.shared.split.parallel_layout import ParallelLayout
from midspan.shared.split.private_layers import INPUT_TABLE, OUTPUT_TABLE, edge_weights
from midspan.shared.split.projection import cloud_projections
from midspan.shared.transformers_backend.stages import open_host

log = logging.getLogger(__name__)

TIE_SAMPLES = 16


class Stages(NamedTuple):
    graphs: Mapping[str, Sequence[Graph]]
    files: dict[str, str]
    """A digest for each of the public model's files that they read."""
    projections: Sequence[Graph] = ()
    """The cloud's, from hidden states to the last layer's keys and values. Its leader runs them alone."""


def name_stages(deployment: Deployment, role: Role, pipeline_stage: int = 0) -> Stages:
    weights = edge_weights(deployment) if role == "edge" else Weights(deployment.checkpoint)
    model = Model(deployment.config, weights)
    ready = _host(deployment, weights)
    projections: list[Graph] = []
    if role == "cloud":
        layers = ParallelLayout.of(deployment.settings, role).layers(deployment.middle, pipeline_stage)
        graphs = {"middle": ready(model.layers(layers))}
        if not pipeline_stage:
            projections = _projections(deployment, weights)
    else:
        graphs = {name: ready(stage) for name, stage in edge_graphs(deployment, model).items()}
        _check_tie(deployment, weights)
        if deployment.draft:
            graphs["draft"] = within_groups(whole_model(deployment.draft, DRAFT_PREFIX), deployment.cache_groups)
    return Stages(graphs, deployment.checkpoint.digests(weights.shards), projections)


def _host(deployment: Deployment, weights: Weights) -> Callable[[Iterable[Graph]], list[Graph]]:
    threads = deployment.settings.threads or usable_cores()
    return open_host(deployment.checkpoint.model, deployment.config, weights, deployment.dtype, threads)


def _projections(deployment: Deployment, weights: Weights) -> list[Graph]:
    """A cloud whose folder has only the files of its own layers serves without them."""
    try:
        return cloud_projections(deployment, weights)
    except MidspanError as error:
        log.warning("the edge will project the last layer's keys and values itself: %s", error)
        return []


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


def whole_model(deployment: Deployment, prefix: str = "") -> list[Graph]:
    """An unsplit one, from tokens to logits. `prefix` tells its weights from another model's on the same back end."""
    weights = Weights(deployment.checkpoint, prefix)
    model = Model(deployment.config, weights)
    return _host(deployment, weights)([*model.head(deployment.head), model.logits()])


def edge_graphs(deployment: Deployment, model: Model) -> dict[str, list[Graph]]:
    """All that come from the served model."""
    stages = {"head": model.head(deployment.head), "tail": model.tail(deployment.tail)}
    if deployment.settings.speculate != "mtp":
        return stages
    # The MTP layer needs every row's last state, so rows are dropped only for the logits.
    for name, graphs in stages.items():
        stages[name] = [replace(graph, sampled_only=graph.gives_logits) for graph in graphs]
    return stages | dict(zip(("draft", "draft tokens", "draft states"), model.config.mtp(model), strict=True))


def within_groups(draft: Sequence[Graph], groups: CacheGroups) -> list[Graph]:
    """A draft model's KV lies in the served model's blocks. If those all have a window, it sees no further back.

    That can lower its acceptance rate, and changes no answer.
    """
    widest = 0 if 0 in groups else max(groups)

    def limited(op: Primitive) -> Primitive:
        if widest and isinstance(op, Attend | WriteKV):
            return replace(op, cache=replace(op.cache, window=min(op.cache.window or widest, widest)))
        return op

    return [graph.with_ops(limited) for graph in draft]
