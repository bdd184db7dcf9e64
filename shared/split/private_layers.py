"""The weights of the edge's layers, which the user may have fine-tuned and keeps from the cloud."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby

import msgspec
import torch

from midspan.kernels.graph import weights_of
from midspan.kernels.primitives import Weight
from midspan.shared.loader.checkpoint import Checkpoint
from midspan.shared.loader.weights import Weights
from midspan.shared.models.config import ModelConfig
from midspan.shared.models.decoder import TOKEN_TABLE, Model
from midspan.shared.models.families import read_config
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.split.adapter import Adapter
from midspan.shared.split.deployment import Deployment

log = logging.getLogger(__name__)

INPUT_TABLE = f"{TOKEN_TABLE}.weight"
OUTPUT_TABLE = "lm_head.weight"
ROWS_COMPARED = 4096
"""At a time."""


def edge_weights(deployment: Deployment) -> Weights:
    """For the head and the tail. Its `shards`, which are compared with the cloud's, are only the public model's."""
    settings = deployment.settings
    return _Private(deployment) if settings.edge_model or settings.edge_adapter else Weights(deployment.checkpoint)


class _Private(Weights):
    """Everything is checked here, so that a mistake shows before a long load."""

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment.checkpoint)
        self._deployment = deployment
        settings = deployment.settings
        self._own: Weights | None = None
        self._adapter: Adapter | None = None
        if settings.edge_model:
            with _blaming("--edge-model"):
                self._take_model(Checkpoint(settings.edge_model))
        if settings.edge_adapter:
            with _blaming("--edge-adapter"):
                adapter = Adapter(settings.edge_adapter)
                _require_on_edge(adapter.layers, deployment)
            unmerged = self._used()
            with _blaming("--edge-adapter"):
                self._take_adapter(adapter, unmerged)

    def __call__(self, name: str, *shape: int) -> Weight:
        weight = self._own(name, *shape) if self._own else super().__call__(name, *shape)
        return self._adapter.merge(weight, name) if self._adapter else weight

    def _used(self) -> dict[str, Weight]:
        deployment = self._deployment
        used: dict[str, Weight] = {}
        model = Model(deployment.config, lambda name, *shape: used.setdefault(name, self(name, *shape)))
        model.head(deployment.head)
        model.tail(deployment.tail)
        return used

    def _take_model(self, checkpoint: Checkpoint) -> None:
        config = self._deployment.config
        theirs = read_config(checkpoint)
        own = _described(theirs)
        public = _described(config)
        differences = [
            f"{key} is {own[key]}, not {public[key]}" for key in own if own[key] != public.get(key, own[key])
        ]
        if differences:
            raise MidspanError(f"{checkpoint.model} is built otherwise than the model: its {'; '.join(differences)}")
        self._own = Weights(checkpoint)
        table = self._used()[INPUT_TABLE]
        output = None
        if config.tie_word_embeddings:
            with suppress(MidspanError):  # As a rule it has none.
                output = self._own(OUTPUT_TABLE, *table.shape)
        if output and not _same(table, output):
            raise MidspanError(f"{checkpoint.model} has an lm_head of its own, but the model ties it to embed_tokens")
        # Rounded in two ways, the same layers would differ too.
        compared = _borders(self._deployment.middle) if theirs.schemes == config.schemes else []
        if changed := [layer for layer in compared if self._differs(self._own, layer)]:
            log.warning("--edge-model also changes the cloud's layers (%s at least), and the cloud runs the public "
                        "ones; raise --edge-layers to keep all that you fine-tuned", _listed(changed))  # fmt: skip

    def _differs(self, own: Weights, layer: int) -> bool:
        """A checkpoint need not have the cloud's layers. Where it does, a few rows tell whether they were trained."""
        config = self._deployment.config
        layers = range(layer, layer + 1)
        try:
            ours = list(weights_of(Model(config, own).layers(layers)))
            theirs = weights_of(Model(config, Weights(self._deployment.checkpoint)).layers(layers))
        except MidspanError:
            return False
        return not all(torch.equal(a.read(0, 8), b.read(0, 8).to(a.dtype)) for a, b in zip(ours, theirs, strict=True))

    def _take_adapter(self, adapter: Adapter, unmerged: dict[str, Weight]) -> None:
        tied = self._deployment.config.tie_word_embeddings
        if tied:
            unmerged[OUTPUT_TABLE] = unmerged[INPUT_TABLE]
        adapter.require_within(unmerged)
        merged = {name: adapter.merge(weight, name) for name, weight in unmerged.items()}
        tables = INPUT_TABLE, OUTPUT_TABLE
        if tied and any(map(adapter.changes, tables)) and not _same(merged[INPUT_TABLE], merged[OUTPUT_TABLE]):
            raise MidspanError(
                "it makes embed_tokens and lm_head differ, but the model ties them; "
                "train it with ensure_weight_tying=True, or leave both out"
            )
        self._adapter = adapter


@contextmanager
def _blaming(flag: str) -> Iterator[None]:
    try:
        yield
    except MidspanError as error:
        raise MidspanError(f"{flag}: {error}") from None


def _described(config: ModelConfig) -> dict[str, object]:
    """Less the dtype and the quantisation, which may differ."""
    fields = config.described()
    del fields["dtype"], fields["schemes"], fields["rope_parameters"]
    return fields | msgspec.structs.asdict(config.rope_parameters)


def _same(one: Weight, other: Weight) -> bool:
    count = one.shape[0]
    pieces = ((first, min(first + ROWS_COMPARED, count)) for first in range(0, count, ROWS_COMPARED))
    return all(torch.allclose(one.read(*piece).float(), other.read(*piece).float(), atol=1e-6) for piece in pieces)


def _borders(layers: range) -> list[int]:
    """Only these are compared, since each may cost a shard's download."""
    return sorted({*layers[:1], *layers[-1:]})


def _require_on_edge(changed: set[int], deployment: Deployment) -> None:
    middle = deployment.middle
    count = deployment.config.num_hidden_layers
    clouded = changed.intersection(middle)
    if not clouded:
        return
    free = max(_runs(set(middle) - changed), key=len, default=None)
    flag = f"--edge-layers {free.start},{count - free.stop}" if free else "--unsplit"
    kept = [*deployment.head, *deployment.tail]
    retrain = f", or train it with layers_to_transform={kept}" if kept else ""
    raise MidspanError(f"it changes layers that the cloud runs ({_listed(clouded)}); use {flag}{retrain}")


def _runs(numbers: Iterable[int]) -> Iterator[range]:
    for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield range(run[0], run[-1] + 1)


def _listed(layers: Iterable[int]) -> str:
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in _runs(layers))
