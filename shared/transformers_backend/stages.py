"""The one way in for a worker. transformers is imported only here, and only for a model that needs it."""

from collections.abc import Callable, Iterable
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from midspan.kernels.graph import Graph
from midspan.shared.models.decoder import Decoder
from midspan.shared.transformers_backend.config import TransformersDecoder, unsupported

if TYPE_CHECKING:
    from midspan.shared.loader.weights import Weights
    from midspan.shared.transformers_backend.host import Recipe


def check_model(name: str, config: Decoder) -> None:
    """Refuses a model that transformers would have to run, and cannot. It needs no weights."""
    if isinstance(config, TransformersDecoder):
        _recipe(name, config)


def open_host(
    name: str, config: Decoder, weights: "Weights", dtype: str, threads: int
) -> Callable[[Iterable[Graph]], list[Graph]]:
    """Gives a function that makes the model's graphs ready to load. Those of a family with a file are ready."""
    if not isinstance(config, TransformersDecoder):
        return list
    recipe = _recipe(name, config)
    import torch

    from midspan.shared.transformers_backend.host import Host

    return Host(recipe, weights, getattr(torch, dtype), threads).adopt


@cache
def _recipe(name: str, config: TransformersDecoder) -> "Recipe":
    if not find_spec("transformers"):
        raise unsupported(name, config.family, "that is not installed: pip install 'midspan[transformers]'")
    from midspan.shared.transformers_backend.check import checked_recipe

    return checked_recipe(name, config)
