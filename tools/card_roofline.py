"""Measures the CUDA back end against its two targets, on a model shaped like Llama 3 8B with made-up weights."""

import argparse
import math
import statistics
import sys
import time
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from midspan.kernels.backend import Backend
from midspan.kernels.batch import BLOCK_TOKENS, Chunk, blocks_for
from midspan.kernels.cuda.needs import cuda_obstacle
from midspan.kernels.graph import Graph, multiplied
from midspan.kernels.sampling import GREEDY
from midspan.shared.models.decoder import Model
from midspan.shared.models.llama import Llama
from midspan.shared.models.rope import RopeConfig
from midspan.simulator.roofline import MadeUpWeight, pair_flops, parameters

DECODE_TARGET = 0.70
PREFILL_TARGET = 0.55


class Shape(NamedTuple):
    layers: int = 32
    width: int = 4096
    inner: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256


class Timed(NamedTuple):
    amount: int
    """Bytes or operations."""
    seconds: float


class RandomWeight(MadeUpWeight):
    def read(self, first: int = 0, end: int | None = None) -> torch.Tensor:
        """No two rows are alike: a card draws less power on repeated values, and so keeps a higher clock."""
        shape = len(range(self.shape[0])[first:end]), *self.shape[1:]
        values = torch.randn(shape, device="cuda" if torch.cuda.is_available() else "cpu")
        return (values / math.sqrt(self.shape[-1]) + (len(shape) == 1)).to(self.dtype)


def made_up_graphs(shape: Shape, dtype: torch.dtype) -> list[Graph]:
    """The last layer computes every row, so that every operation that is counted is done."""
    config = Llama(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        rope_parameters=RopeConfig(rope_theta=5e5),
    )
    model = Model(config, lambda name, *sizes: RandomWeight(name, sizes, dtype))
    return [model.embed(), *map(model.layer, range(shape.layers)), replace(model.logits(), sampled_only=True)]


def prefill_flops(graphs: Sequence[Graph], tokens: int) -> int:
    """With logits for one row."""
    products = tokens * parameters(multiplied(graphs[:-1])) + parameters(multiplied(graphs[-1:]))
    return 2 * products + pair_flops(graphs) * tokens * (tokens + 1) // 2


def add_peaks(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bandwidth", type=float, default=3350, help="the card's GB/s (an H100 SXM's 3350)")
    parser.add_argument("--tflops", type=float, default=989, help="its dense bfloat16 peak (989)")


def measure(backend: Backend, graphs: Sequence[Graph], tokens: int, rounds: int) -> tuple[Timed, Timed]:
    """A decode step after a prompt, and that prompt's prefill. Each is timed from token ids to the sampled token."""
    program = backend.compile(graphs)
    table = array("i", range(blocks_for(tokens + 1)))
    vocabulary = graphs[-1].output.width
    program.allocate(len(table))
    logits = torch.empty(1, vocabulary, device=backend.device)

    def seconds(start: int, rows: int) -> float:
        times = []
        ids = torch.randint(vocabulary, (rows,)).tolist()
        for _ in range(1 + rounds):  # The first compiles.
            began = time.perf_counter()
            program.run([Chunk(start, rows, 1, table)], ids, logits)
            backend.sample(logits, [GREEDY])
            times.append(time.perf_counter() - began)
        return statistics.median(times[1:])

    prefill = Timed(prefill_flops(graphs, tokens), seconds(0, tokens))
    return Timed(program.step_bytes + (tokens + 1) * program.block_bytes // BLOCK_TOKENS, seconds(tokens, 1)), prefill


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048, help="of the prompt (2048)")
    parser.add_argument("--rounds", type=int, default=30, help="of which the median counts (30)")
    parser.add_argument("--quantize", choices=["none", "int8", "int4"], default="none")
    add_peaks(parser)
    options = parser.parse_args()
    device = torch.device("cuda", 0)
    obstacle = cuda_obstacle(device) if torch.cuda.is_available() else "torch finds no card"
    if obstacle:
        sys.exit(f"the CUDA kernels cannot run: {obstacle}")
    from midspan.kernels.cuda.backend import CudaBackend

    backend = CudaBackend(device, torch.bfloat16, options.quantize)
    decode, prefill = measure(backend, made_up_graphs(Shape(), backend.dtype), options.tokens, options.rounds)
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, {options.tokens} tokens")
    met = True
    for name, (amount, seconds), unit, size, peak, target in (
        ("decode", decode, "GB/s", 1e9, options.bandwidth, DECODE_TARGET),
        ("prefill", prefill, "TFLOP/s", 1e12, options.tflops, PREFILL_TARGET),
    ):
        rate = amount / seconds / size
        print(f"{name}: {1e3 * seconds:.2f} ms, {rate:.0f} {unit}, {rate / peak:.1%} of {peak:g} (target {target:.0%})")
        met &= rate / peak >= target
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
