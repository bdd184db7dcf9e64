"""Runs the parts of a transformers model, with only the weights of those that a worker has.

Whatever the model does around its layers stays its own code: its forward pass runs with stand-ins for the layers, which
note their arguments. Each row goes in as a sequence of one token, so rows meet only in our attention.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, PreTrainedConfig

from midspan.kernels.graph import Graph
from midspan.kernels.primitives import Primitive, Weight
from midspan.kernels.torch_module import TorchModule
from midspan.shared.loader.weights import Weights
from midspan.shared.transformers_backend import attention, skeleton
from midspan.shared.transformers_backend.replay import Replay
from midspan.shared.transformers_backend.tensor_names import Sources, find_pieces


class Recipe(NamedTuple):
    """What a host must know of a family."""

    config: PreTrainedConfig
    sources: Sources
    layer_results: int
    """The length of the tuple that a layer returns, or 0 if it returns the hidden states alone."""
    context: int


class Arguments(NamedTuple):
    """Of a layer, besides the hidden states."""

    positional: tuple[Any, ...]
    named: dict[str, Any]


class _Reached(Exception):
    """Ends a forward pass that has given what was wanted."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self.tensors = tensors


class Host:
    def __init__(self, recipe: Recipe, weights: Weights, dtype: torch.dtype, threads: int = 0) -> None:
        AttentionInterface.register(attention.NAME, attention.attention)
        self._recipe = recipe
        self._weights = weights
        self._dtype = dtype
        self._threads = threads
        self._model = skeleton.build(recipe.config, attention.NAME, dtype)
        self._layer_prefix, layers = skeleton.find_layers(self._model)
        self._blanks: dict[str, torch.Tensor] = self._model.state_dict()
        self._pieces: dict[int | None, dict[str, list[Weight]]] = {}
        """By layer. None has the weights outside the layers."""
        self._held: dict[str, torch.Tensor] = {}
        self._device: torch.device | None = None
        self._positions: Sequence[int] = ()
        self._arguments: dict[int, Arguments] = {}
        """For the rows at those positions."""
        self._on_layer: Callable[[int, torch.Tensor, Arguments], torch.Tensor]
        self._on_attention: Callable[..., torch.Tensor]
        self._replay = Replay(layers)
        self._forwards = [layer.forward for layer in layers]
        for index, layer in enumerate(layers):
            layer.forward = partial(self._stand_in, index)
            for module in layer.modules():
                setattr(module, attention.HANDLER, self._attend)

    def adopt(self, graphs: Iterable[Graph]) -> list[Graph]:
        """Names the weights of the graphs' parts, and gives graphs that run here."""
        return [graph.with_ops(self._adopted) for graph in graphs]

    def _adopted(self, op: Primitive) -> Primitive:
        if not isinstance(op, TorchModule):
            return op
        if op.layer not in self._pieces:
            sources = self._recipe.sources
            blanks = self._blanks_of(op.layer).items()
            self._pieces[op.layer] = {
                name: find_pieces(self._weights, sources[name], one.shape) for name, one in blanks
            }
        return replace(op, host=self)

    def _blanks_of(self, layer: int | None) -> dict[str, torch.Tensor]:
        if layer is None:
            return {name: one for name, one in self._blanks.items() if not name.startswith(self._layer_prefix)}
        return {name: one for name, one in self._blanks.items() if name.startswith(f"{self._layer_prefix}{layer}.")}

    # Loading.

    def load(self, op: TorchModule, device: torch.device) -> Mapping[str, torch.Tensor]:
        if self._device is None:
            self._move_to(device)
        own = {}
        for name, pieces in self._pieces[op.layer].items():
            key = pieces[0].name
            if key not in self._held:
                self._held[key] = _read(pieces, self._blanks[name], device)
            skeleton.put(self._model, name, self._held[key])
            own[key] = self._held[key]
        return own

    def step_bytes(self, op: TorchModule) -> int:
        if op.part == "logits":
            return int(self._model.get_output_embeddings().weight.nbytes)
        if op.part == "after_attention":
            return sum(blank.nbytes for blank in self._blanks_of(op.layer).values())
        return 0

    def _move_to(self, device: torch.device) -> None:
        self._device = device
        if self._threads:  # The native back end leaves torch one thread, and here torch does most of the work.
            torch.set_num_threads(self._threads)
        for name, buffer in list(self._model.named_buffers(remove_duplicate=False)):
            skeleton.put(self._model, name, buffer.to(device))
        # A layer that depends on a weight outside it must not get a plausible answer where that weight is absent.
        for name, blank in self._blanks_of(None).items():
            if blank.is_floating_point():
                skeleton.put(self._model, name, self._nothing(*blank.shape))

    def _nothing(self, *shape: int) -> torch.Tensor:
        return torch.full((), torch.nan, dtype=self._dtype, device=self._device).expand(shape)

    # Running.

    @torch.no_grad()
    def call(self, op: TorchModule, positions: Sequence[int], *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        if op.part == "embed":
            results = self._embed(positions, inputs[0])
        else:
            # A copy, since a layer may change its input in place.
            hidden = inputs[0].to(self._dtype, copy=True)[:, None]
            if op.layer is None:
                results = self._logits(hidden)
            elif op.part == "before_attention":
                results = self._before_attention(op.layer, positions, hidden)
            else:
                results = self._after_attention(op.layer, positions, hidden, inputs[1].to(self._dtype))
        rows = [result.flatten(1) for result in results]
        if (widths := tuple(one.shape[1] for one in rows)) != op.widths:
            raise ValueError(f"its {op.part} part gives rows of {widths}, where its config.json implies {op.widths}")
        return rows

    def _embed(self, positions: Sequence[int], tokens: torch.Tensor) -> Sequence[torch.Tensor]:
        def stop(index: int, hidden: torch.Tensor, arguments: Arguments) -> torch.Tensor:
            raise _Reached(hidden)

        return self._forward(stop, positions, tokens)

    def _logits(self, states: torch.Tensor) -> Sequence[torch.Tensor]:
        return self._forward(lambda index, hidden, arguments: states, [0] * len(states))

    def _before_attention(self, layer: int, positions: Sequence[int], hidden: torch.Tensor) -> Sequence[torch.Tensor]:
        def stop(*heads: torch.Tensor) -> torch.Tensor:
            raise _Reached(*heads)

        self._replay.record()
        try:
            self._run_layer(layer, positions, hidden, stop)
        except _Reached as reached:
            return reached.tensors
        raise ValueError(f"its layer {layer} does not use AttentionInterface, as with ALiBi or a recurrent layer")

    def _after_attention(
        self, layer: int, positions: Sequence[int], hidden: torch.Tensor, heads: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        waiting = [heads]

        def give(queries: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
            if not waiting:
                raise ValueError(f"its layer {layer} attends more than once")
            return waiting.pop().reshape(len(queries), 1, queries.shape[1], -1)

        self._replay.play()
        return [self._run_layer(layer, positions, hidden, give)]

    def _run_layer(
        self, layer: int, positions: Sequence[int], hidden: torch.Tensor, on_attention: Callable[..., torch.Tensor]
    ) -> torch.Tensor:
        if positions != self._positions:
            self._note_arguments(positions)
        self._on_attention = on_attention
        arguments = self._arguments[layer]
        result = self._forwards[layer](hidden, *arguments.positional, **arguments.named)
        output: torch.Tensor = result[0] if self._recipe.layer_results else result
        return output

    def _note_arguments(self, positions: Sequence[int]) -> None:
        def note(index: int, hidden: torch.Tensor, arguments: Arguments) -> torch.Tensor:
            self._arguments[index] = arguments
            if index == len(self._forwards) - 1:
                raise _Reached
            return hidden

        self._forward(note, positions)
        self._positions = positions

    def _forward(
        self,
        on_layer: Callable[[int, torch.Tensor, Arguments], torch.Tensor],
        positions: Sequence[int],
        tokens: torch.Tensor | None = None,
    ) -> Sequence[torch.Tensor]:
        self._on_layer = on_layer
        if tokens is None:
            width = self._model.get_input_embeddings().weight.shape[1]
            inputs = {"inputs_embeds": self._nothing(len(positions), 1, width).clone()}
        else:
            inputs = {"input_ids": tokens[:, None]}
        # Steps that are only timed may lie past the context, where a table of positions ends.
        last = self._recipe.context - 1
        position_ids = torch.tensor(positions, device=self._device).clamp(max=last)[:, None]
        try:
            return [self._model(**inputs, position_ids=position_ids, use_cache=False).logits]
        except _Reached as reached:
            return reached.tensors

    def _stand_in(self, index: int, /, hidden_states: torch.Tensor, *positional: Any, **named: Any) -> Any:
        output = self._on_layer(index, hidden_states, Arguments(positional, named))
        count = self._recipe.layer_results
        return (output, *[None] * (count - 1)) if count else output

    def _attend(self, *heads: torch.Tensor) -> torch.Tensor:
        return self._on_attention(*heads)


def _read(pieces: Sequence[Weight], blank: torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = torch.empty_like(blank, device=device, memory_format=torch.contiguous_format)
    rest = tensor.view(-1)
    for piece in pieces:
        numbers = piece.read().flatten()
        rest[: len(numbers)] = numbers
        rest = rest[len(numbers) :]
    return tensor
