"""Cuts the model's last layer after its K and V projections, so that the cloud can run those.

Of a row that is not sampled, a tail of that one layer needs only the keys and values. With grouped-query attention or
MLA they are narrower than the hidden state, so fewer bytes come back.
"""

from collections.abc import Sequence
from typing import NamedTuple

from midspan.kernels.graph import Buffer, Graph, GraphBuilder, Node, needed_nodes
from midspan.kernels.primitives import Collective, Linear, Weight, WriteKV
from midspan.shared.models.builder import NameWeight
from midspan.shared.models.decoder import Model
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.shapes import model_of_shapes, shape_of
from midspan.shared.transformers_backend.config import TransformersDecoder


class CutLayer(NamedTuple):
    projections: list[Graph]
    """From hidden states to keys, and to values unless the cache is latent. RoPE and any norm of keys come later."""
    write: Graph
    """Takes their outputs side by side, and writes the KV. Whoever runs it parts them, as its one collective."""
    rest: Graph
    """The layer without them, for rows whose KV has been written."""


def cut(layer: Graph) -> CutLayer:
    writing = needed_nodes([node for node in layer.nodes if _writes_kv(node) or not node.op.has_effects], layer.input)
    outputs = [node.outputs[0] for node in writing if isinstance(node.op, Linear)]
    pure = [node for node in writing if not _writes_kv(node)]
    projections = [_graph(layer.input, needed_nodes(pure, output), output) for output in outputs]
    projected = {node for graph in projections for node in graph.nodes}

    widths = tuple(output.width for output in outputs)
    write = GraphBuilder(sum(widths))
    parts = write.emit(Collective("split", widths), write.input)
    write.copy((node for node in writing if node not in projected), dict(zip(outputs, parts, strict=True)))
    rest = _graph(layer.input, [node for node in layer.nodes if not _writes_kv(node)], layer.output)
    return CutLayer(projections, write.finish(write.input), rest)


def projected_width(deployment: Deployment) -> int:
    """The numbers in a row's keys and values, or 0 if the split or the model leaves the cloud nothing to gain."""
    if len(deployment.tail) != 1 or isinstance(deployment.config, TransformersDecoder):
        return 0
    layer = model_of_shapes(deployment.config).layer(deployment.tail[0])
    width = cut(layer).write.input.width
    return width if width < deployment.config.hidden_size else 0


def cloud_projections(deployment: Deployment, weights: NameWeight) -> list[Graph]:
    """It names only the layer's attention weights, so that no file is downloaded for its MLP."""
    if not projected_width(deployment):
        return []

    def attention_only(name: str, *shape: int) -> Weight:
        return weights(name, *shape) if ".self_attn." in name or ".input_layernorm." in name else shape_of(name, *shape)

    return cut(Model(deployment.config, attention_only).layer(deployment.tail[0])).projections


def _writes_kv(node: Node) -> bool:
    return isinstance(node.op, WriteKV)


def _graph(input: Buffer, nodes: Sequence[Node], output: Buffer) -> Graph:
    return Graph(input, needed_nodes(nodes, output), output)
