"""Graphs with random weights, and ways to run them."""

from array import array
from dataclasses import replace

import torch

from midspan.doctor.specimens import (  # noqa: F401  (tests take them from here)
    ROUTINGS,
    Held,
    attention,
    chain,
    embed,
    experts,
    latent,
    linear,
    mlp,
    norm,
    partial_attention,
    with_weights,
)
from midspan.doctor.specimens import logits as logits_graph  # noqa: F401
from midspan.kernels.batch import Chunk, blocks_for
from midspan.kernels.graph import matrices_of
from midspan.kernels.native.backend import NativeBackend
from midspan.kernels.primitives import Embed


def matrices(graph):
    return list(matrices_of([graph]))


def changed(graph, kind, **fields):
    """With other fields in each primitive of one kind."""
    return graph.with_ops(lambda op: replace(op, **fields) if isinstance(op, kind) else op)


def run(backend, program, batch, inputs, width, dtype=None):
    # One row too many, which must come back untouched.
    out = torch.full((len(inputs) + 1, width), 7.0, dtype=dtype or backend.dtype)
    rows = program.run(batch, inputs, out)
    assert (out[rows:] == 7).all()
    return out[:rows].float()


def run_graph(backend, graph, inputs):
    dtype = torch.float32 if graph.gives_logits else None
    return run(backend, backend.compile([graph]), [], inputs, graph.output.width, dtype)


def run_steps(backend, graphs, sequences, steps):
    """`steps` lists how many rows each sequence takes in each batch. Returns each sequence's output rows."""
    needed = [blocks_for(len(sequence)) for sequence in sequences]
    shuffled = torch.randperm(sum(needed), generator=torch.Generator().manual_seed(0))
    tables = [array("i", part.tolist()) for part in shuffled.split(needed)]
    program = backend.compile(graphs)
    program.allocate(sum(needed))
    sampled_only = any(graph.sampled_only for graph in graphs)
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
            sizes = [chunk.sampled if sampled_only else chunk.rows for chunk in batch]
            for index, rows in zip(members, out.split(sizes), strict=True):
                outputs[index].append(rows)
    return [torch.cat(rows) for rows in outputs]


def held_values(engine, format, matrix):
    """What a matrix holds once quantised, read back as the rows of an embedding."""
    backend = NativeBackend(engine, torch.float32, format)
    rows = matrix.weight.shape[0]
    return run_graph(backend, chain(0, Embed(replace(matrix, table=False), rows)), list(range(rows)))
