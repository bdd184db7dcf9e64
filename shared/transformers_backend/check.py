"""Compares this path with the model's own forward pass on a tiny random model, and refuses one that differs."""

import json
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig, __version__
from transformers.utils import logging

from midspan.kernels.batch import Chunk
from midspan.kernels.graph import Graph, ops_of
from midspan.kernels.reference.backend import ReferenceBackend
from midspan.kernels.torch_module import TorchModule
from midspan.shared.loader.checkpoint import SINGLE_SHARD, Checkpoint
from midspan.shared.loader.weights import Weights
from midspan.shared.models.decoder import Model
from midspan.shared.transformers_backend import skeleton, tiny
from midspan.shared.transformers_backend.config import REQUIRED, TransformersDecoder, check_layer_types, unsupported
from midspan.shared.transformers_backend.host import Host, Recipe
from midspan.shared.transformers_backend.tensor_names import learn_sources

TOKENS = [(7 * place * place + 3 * place + 1) % tiny.VOCAB_SIZE for place in range(16)]
FIRST_CHUNK = 11
TOLERANCE = 1e-3
"""Of the largest difference, in standard deviations of the logits."""
LONG_RANGE_OPTIONS = "attention_chunk_size", "index_topk", "attn_temperature_tuning"
"""These change only sequences far longer than the one that is compared."""


def checked_recipe(name: str, ours: TransformersDecoder) -> Recipe:
    logging.disable_progress_bar()
    try:
        with torch.no_grad(), TemporaryDirectory() as folder:
            theirs = _their_config(ours)
            _check_config(ours, theirs)
            recipe = _check_tiny(*tiny.shrink(ours, theirs), Path(folder))
            if skeleton.build(theirs, "eager").state_dict().keys() != recipe.sources.keys():
                raise ValueError("a tiny model of it has other tensors, so it cannot be checked")
            return recipe._replace(config=theirs)
    except ValueError as error:
        raise unsupported(name, ours.family, str(error)) from None
    except Exception as error:  # A family's code may fail in any way on what it was not written for.
        raise unsupported(name, ours.family, f"a tiny model of it fails with {error!r:.200}") from error


def _their_config(ours: TransformersDecoder) -> PreTrainedConfig:
    if ours.family not in CONFIG_MAPPING:
        raise ValueError(f"transformers {__version__} does not have it; code that auto_map names is never run")
    theirs: PreTrainedConfig = AutoConfig.for_model(**json.loads(ours.options))
    if type(theirs) not in MODEL_FOR_CAUSAL_LM_MAPPING or theirs.is_encoder_decoder:
        raise ValueError("it is no decoder")
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING[type(theirs)].__name__
    if [one.lower() for one in theirs.architectures or [architecture]] != [architecture.lower()]:
        raise ValueError(f"its architectures are {theirs.architectures}, not {architecture}")
    return theirs


def _check_config(ours: TransformersDecoder, theirs: PreTrainedConfig) -> None:
    """For what shrinking would hide."""
    check_layer_types(tuple(getattr(theirs, "layer_types", None) or ()))
    for option in LONG_RANGE_OPTIONS:
        if getattr(theirs, option, None):
            raise ValueError(f"it sets {option}")
    sizes = {name: getattr(ours, name) for name in (*REQUIRED, "sliding_window")}
    sizes |= {"num_key_value_heads": ours.kv_heads, "head_dim": ours.head_size}
    for name, size in sizes.items():
        if (their_size := getattr(theirs, name, None) or size) != size:
            raise ValueError(f"transformers takes its {name} to be {their_size}; state that in its config.json")


def _check_tiny(ours: TransformersDecoder, theirs: PreTrainedConfig, folder: Path) -> Recipe:
    model = tiny.random_model(theirs)
    expected, layer_results = _own_forward(model)
    model.save_pretrained(folder)
    sources = learn_sources(model.state_dict(), load_file(folder / SINGLE_SHARD), model.base_model_prefix)
    recipe = Recipe(theirs, sources, layer_results, ours.max_position_embeddings)

    weights = Weights(Checkpoint(str(folder)))
    shapes = Model(ours, weights)
    # Neighbours run on different hosts, as they may on different sites.
    hosts = [Host(recipe, weights, torch.float32) for _ in range(2)]
    graphs = [*shapes.head(range(ours.num_hidden_layers)), shapes.logits()]
    places = [0, *((layer + 1) % 2 for layer in range(ours.num_hidden_layers)), 0]
    graphs = [hosts[place].adopt([graph])[0] for place, graph in zip(places, graphs, strict=True)]
    error = float((_served_logits(graphs) - expected).abs().max() / expected.std())
    if not error <= TOLERANCE:
        raise ValueError(f"a tiny model's logits differ from its own forward pass's, by {error:.2g} of their spread")
    _check_lengths(graphs, ours)
    return recipe


def _own_forward(model: Any) -> tuple[torch.Tensor, int]:
    """The logits, and the length of a layer's result. It refuses layers that take more than a split can give them."""
    taken: list[Any] = []
    results: list[int] = []

    def note(module: torch.nn.Module, positional: tuple[Any, ...], named: dict[str, Any], result: Any) -> None:
        taken.extend(_leaves([*positional[1:], *(value for name, value in named.items() if name != "hidden_states")]))
        results.append(len(result) if isinstance(result, tuple) else 0)

    for layer in skeleton.find_layers(model)[1]:
        layer.register_forward_hook(note, with_kwargs=True)
    logits = model(torch.tensor([TOKENS]), use_cache=False).logits[0]
    first = taken.copy()
    taken.clear()
    model(torch.tensor([TOKENS[::-1]]), use_cache=False)
    for one, other in zip(first, taken, strict=True):
        if not isinstance(one, torch.Tensor | int | float | str | None):
            raise ValueError(f"its layers share a state, such as their KV, in a {type(one).__name__}")
        if isinstance(one, torch.Tensor) and not torch.equal(one, other):
            raise ValueError("its layers need the token ids, or more that comes from them than the hidden state")
    return logits, results[0]


def _leaves(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple):
            yield from _leaves(value)
        else:
            yield value


def _served_logits(graphs: Sequence[Graph]) -> torch.Tensor:
    program = ReferenceBackend(torch.device("cpu"), torch.float32).compile(graphs)
    program.allocate(1)
    logits = []
    for start, end in (0, FIRST_CHUNK), (FIRST_CHUNK, len(TOKENS)):
        chunk = Chunk(start, end - start, end - start, array("i", [0]))
        logits.append(program.forward([chunk], TOKENS[start:end]))
    return torch.cat(logits)


def _check_lengths(graphs: Sequence[Graph], config: TransformersDecoder) -> None:
    """A key is cached once, so it must not change when a row at the end of the context shares its batch."""
    hidden = torch.randn(2, config.hidden_size, generator=torch.Generator().manual_seed(0))
    ops = [op for op in ops_of(graphs, TorchModule) if op.part == "before_attention"]
    near = [op.host.call(op, [9, 10], hidden)[1][0] for op in ops]
    far = [op.host.call(op, [9, config.max_position_embeddings - 1], hidden)[1][0] for op in ops]
    if not torch.allclose(torch.cat(near), torch.cat(far), atol=1e-5):
        raise ValueError("its RoPE depends on the sequence's length; lower max_position_embeddings to the trained one")
