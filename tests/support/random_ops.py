"""Ops with random weights, and a way to run them."""

from array import array
from dataclasses import dataclass, replace
from itertools import count

import torch

from midspan.kernels.batch import Span, blocks_for
from midspan.kernels.native.backend import NativeBackend
from midspan.kernels.ops import (
    Attention,
    Embed,
    Experts,
    GatedMlp,
    LatentAttention,
    Linear,
    Logits,
    Norm,
    Rotary,
    Routing,
)

_names = count()


@dataclass(eq=False)
class Held:
    tensor: torch.Tensor
    origin: str = "memory"
    version: str = "1"

    def __post_init__(self):
        self.name, self.shape, self.dtype = f"weight{next(_names)}", tuple(self.tensor.shape), self.tensor.dtype
        self.reads = 0

    def read(self, first=0, end=None):
        self.reads += 1
        return self.tensor[first:end]


def linear(outputs, inputs, dtype=torch.float32, bias=False):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    return Linear(Held(weight), Held(torch.randn(outputs).to(dtype)) if bias else None)


def norm(width):
    return Norm(Held(1 + 0.2 * torch.randn(width)), 1e-5)


def attention(width, kv_heads, sharing, head_dim, dtype=torch.float32, bias=False, narrow=False):
    queries, keys = kv_heads * sharing * head_dim, kv_heads * head_dim
    shapes = (queries, width), (keys, width), (keys, width), (width, queries)
    return Attention(norm(width), *(linear(*shape, dtype, bias) for shape in shapes), rotary(head_dim), narrow)


def rotary(turned):
    return Rotary(tuple((1000 ** -torch.linspace(0, 1, turned // 2)).tolist()), 1.1)


def latent(width, heads, rank, plain, turned, value, low=0, dtype=torch.float32, bias=False, narrow=False):
    return LatentAttention(
        *(
            norm(width),
            linear(heads * (plain + turned), low or width, dtype),
            linear(rank + turned, width, dtype, bias),
        ),
        key_norm=norm(rank),
        keys=tuple(linear(rank, plain, dtype) for _ in range(heads)),
        values=tuple(linear(value, rank, dtype) for _ in range(heads)),
        output=linear(width, heads * value, dtype, bias),
        rotary=rotary(turned),
        scale=(rank + turned) ** -0.5,
        narrow=narrow,
        query_down=linear(low, width, dtype, bias) if low else None,
        query_norm=norm(low) if low else None,
    )


ROUTINGS = {
    "plain": {},
    "normalised": {"normalise": True, "scale": 2.5},
    "grouped": {"groups": 4, "kept_groups": 2},
    "biased": {"groups": 4, "kept_groups": 3, "group_best": 2, "sigmoid": True, "normalise": True},
}


def experts(width, inner, count=8, chosen=3, routing="plain", shared=0, gated=False, dtype=torch.float32):
    own, mlps = norm(width), [mlp(width, inner, dtype) for _ in range(count)]
    return Experts(
        own,
        replace(linear(count, width, dtype), exact=True),
        Routing(chosen, bias=Held(0.2 * torch.randn(count)) if routing == "biased" else None, **ROUTINGS[routing]),
        *(tuple(getattr(one, name) for one in mlps) for name in ("gate", "up", "down")),
        shared=replace(mlp(width, shared, dtype), norm=own) if shared else None,
        shared_gate=replace(linear(1, width, dtype), exact=True) if shared and gated else None,
    )


def mlp(width, inner, dtype=torch.float32, bias=False):
    shapes = (inner, width), (inner, width), (width, inner)
    return GatedMlp(norm(width), *(linear(*shape, dtype, bias) for shape in shapes))


def run(backend, program, batch, inputs, width, dtype=None):
    # One row too many, which must come back untouched.
    out = torch.full((len(inputs) + 1, width), 7.0, dtype=dtype or backend.dtype)
    rows = program.run(batch, inputs, out)
    assert (out[rows:] == 7).all()
    return out[:rows].float()


def run_op(backend, op, inputs):
    program = backend.compile([op])
    if isinstance(op, Logits):
        return run(backend, program, [], inputs, op.table.weight.shape[0], torch.float32)
    return run(backend, program, [], inputs, op.table.weight.shape[1] if isinstance(op, Embed) else inputs.shape[1])


def run_steps(backend, ops, sequences, steps):
    """`steps` lists how many rows each sequence takes in each batch. Returns each sequence's output rows."""
    needed = [blocks_for(len(sequence)) for sequence in sequences]
    shuffled = torch.randperm(sum(needed), generator=torch.Generator().manual_seed(0))
    tables = [array("i", part.tolist()) for part in shuffled.split(needed)]
    program = backend.compile(ops)
    program.allocate(sum(needed))
    narrow = any(getattr(op, "narrow", False) for op in ops)
    done, outputs = [0] * len(sequences), [[] for _ in sequences]
    for step in steps:
        batch, members = [], [index for index, rows in enumerate(step) if rows]
        for index in members:
            last = done[index] + step[index] == len(sequences[index])
            batch.append(Span(done[index], step[index], min(2, step[index]) if last else 0, tables[index]))
            done[index] += step[index]
        if batch:
            inputs = torch.cat([sequences[index][done[index] - step[index] : done[index]] for index in members])
            out = run(backend, program, batch, inputs.to(backend.dtype), inputs.shape[1])
            sizes = [span.sampled if narrow else span.rows for span in batch]
            for index, rows in zip(members, out.split(sizes), strict=True):
                outputs[index].append(rows)
    return [torch.cat(rows) for rows in outputs]


def held_values(engine, format, matrix):
    """What a matrix holds once quantised, read back as the rows of an embedding."""
    backend = NativeBackend(engine, torch.float32, format)
    backend.weights.load([replace(mlp(1, 1), gate=matrix)])
    return run_op(backend, Embed(matrix), list(range(matrix.weight.shape[0])))


def with_weights(op, change):
    """The same op, with change(linear) as the values of each matrix."""

    def changed(value):
        if isinstance(value, Linear) and not value.exact:
            return replace(value, weight=Held(change(value)))
        if isinstance(value, tuple):
            return tuple(map(changed, value))
        return with_weights(value, change) if isinstance(value, GatedMlp) else value

    return replace(op, **{name: changed(value) for name, value in vars(op).items()})
