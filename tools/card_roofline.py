"""Measures the CUDA back end against its two targets, on a model shaped like Llama 3 8B with made-up weights."""

import argparse
import math
import statistics
import sys
import time
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from midspan.kernels.batch import BLOCK_TOKENS, Chunk, blocks_for
from midspan.kernels.cuda.needs import cuda_obstacle
from midspan.kernels.ops import Attention, Backend, Embed, GatedMlp, Linear, Logits, Norm, Op, Rotary, multiplied
from midspan.kernels.sampling import GREEDY
from midspan.simulator.roofline import MadeUpWeight, pair_flops, parameters

DECODE_TARGET, PREFILL_TARGET = 0.70, 0.55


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


def made_up_ops(shape: Shape, dtype: torch.dtype) -> list[Op]:
    """The last layer does not narrow, so that every operation that is counted is done."""

    def linear(name: str, outputs: int, inputs: int = shape.width) -> Linear:
        return Linear(RandomWeight(name, (outputs, inputs), dtype))

    norm, head = Norm(RandomWeight("norm", (shape.width,), dtype), 1e-5), shape.width // shape.heads
    rotary, keys = Rotary(tuple(5e5 ** (-at / head) for at in range(0, head, 2))), shape.kv_heads * head
    ops: list[Op] = [Embed(linear("embedding", shape.vocabulary))]
    for at in range(shape.layers):
        query, output = (linear(f"{name} {at}", shape.width) for name in ("query", "output"))
        ops.append(Attention(norm, query, linear(f"key {at}", keys), linear(f"value {at}", keys), output, rotary))
        gate, up = (linear(f"{name} {at}", shape.inner) for name in ("gate", "up"))
        ops.append(GatedMlp(norm, gate, up, linear(f"down {at}", shape.width, shape.inner)))
    return [*ops, Logits(norm, linear("logits", shape.vocabulary), narrow=True)]


def prefill_flops(ops: Sequence[Op], tokens: int) -> int:
    """With logits for one row."""
    products = tokens * parameters(list(multiplied(ops[:-1]))) + parameters(list(multiplied(ops[-1:])))
    return 2 * products + pair_flops(ops) * tokens * (tokens + 1) // 2


def add_peaks(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bandwidth", type=float, default=3350, help="the card's GB/s (an H100 SXM's 3350)")
    parser.add_argument("--tflops", type=float, default=989, help="its dense bfloat16 peak (989)")


def measure(backend: Backend, ops: Sequence[Op], tokens: int, rounds: int) -> tuple[Timed, Timed]:
    """A decode step after a prompt, and that prompt's prefill. Each is timed from token ids to the sampled token."""
    last = ops[-1]
    assert isinstance(last, Logits)
    program, table = backend.compile(ops), array("i", range(blocks_for(tokens + 1)))
    vocabulary = last.table.weight.shape[0]
    program.allocate(len(table))
    logits = torch.empty(1, vocabulary, device=backend.device)

    def seconds(start: int, rows: int) -> float:
        times, ids = [], torch.randint(vocabulary, (rows,)).tolist()
        for _ in range(1 + rounds):  # The first compiles.
            began = time.perf_counter()
            program.run([Chunk(start, rows, 1, table)], ids, logits)
            backend.sample(logits, [GREEDY])
            times.append(time.perf_counter() - began)
        return statistics.median(times[1:])

    prefill = Timed(prefill_flops(ops, tokens), seconds(0, tokens))
    return Timed(program.step_bytes + (tokens + 1) * program.block_bytes // BLOCK_TOKENS, seconds(tokens, 1)), prefill


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048, help="of the prompt (2048)")
    parser.add_argument("--rounds", type=int, default=30, help="of which the median counts (30)")
    parser.add_argument("--quantize", choices=["none", "int8", "int4"], default="none")
    add_peaks(parser)
    options, device = parser.parse_args(), torch.device("cuda", 0)
    if obstacle := cuda_obstacle(device) if torch.cuda.is_available() else "torch finds no card":
        sys.exit(f"the CUDA kernels cannot run: {obstacle}")
    from midspan.kernels.cuda.backend import CudaBackend

    backend = CudaBackend(device, torch.bfloat16, options.quantize)
    decode, prefill = measure(backend, made_up_ops(Shape(), backend.dtype), options.tokens, options.rounds)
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
