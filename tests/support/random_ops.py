"""Ops with random weights, and a way to run them."""

from array import array
from dataclasses import replace

import torch

from midspan.doctor.specimens import (  # noqa: F401  (tests take them from here)
    ROUTINGS,
    Held,
    attention,
    experts,
    latent,
    linear,
    mlp,
    norm,
    rotary,
    with_weights,
)
from midspan.kernels.batch import Chunk, blocks_for
from midspan.kernels.native.backend import NativeBackend
from midspan.kernels.ops import Embed, Logits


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
            batch.append(Chunk(done[index], step[index], min(2, step[index]) if last else 0, tables[index]))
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
