"""Mistral is Llama with a sliding window, which the config gives. Mixtral has experts too."""

from midspan.kernels.ops import Norm, Op, Routing
from midspan.shared.models.llama import Llama


class Mixtral(Llama):
    def _feed_forward(self, index: int, layer: str, norm: Norm) -> Op:
        routing = Routing(self._config.num_experts_per_tok, normalise=True)
        return self._experts(f"{layer}.block_sparse_moe", norm, routing, names=("w1", "w3", "w2"))
