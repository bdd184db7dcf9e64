"""A compiled list of ops with KV of its own, which takes and gives tensors on the host."""

from array import array
from collections.abc import Sequence

import torch

from midspan.kernels.batch import Batch, Chunk, blocks_for, branch
from midspan.kernels.ops import Backend, Logits, Op, width_of
from midspan.shared.protocol.errors import MidspanError

STEP_ROWS = 256


class Stage:
    """Holds one sequence of up to `tokens`. Inputs are token ids if the first op is Embed, else hidden states."""

    def __init__(self, backend: Backend, ops: Sequence[Op], tokens: int) -> None:
        try:
            self._program = backend.compile(ops)
        except (ValueError, OSError) as error:
            raise MidspanError(f"cannot load the model: {error}") from None
        self._backend, self._blocks = backend, array("i", range(blocks_for(tokens)))
        self._program.allocate(len(self._blocks) + STEP_ROWS)
        last, width = ops[-1], width_of(ops[0])
        self._width = last.table.weight.shape[0] if isinstance(last, Logits) else width
        self._dtype = torch.float32 if isinstance(last, Logits) else backend.dtype

    def run(self, inputs: torch.Tensor, start: int = 0) -> torch.Tensor:
        """Makes these the sequence's rows from `start` on."""
        out = torch.empty(len(inputs), self._width, dtype=self._dtype)
        for first in range(0, len(inputs), STEP_ROWS):
            rows = inputs[first : first + STEP_ROWS]
            out[first : first + STEP_ROWS] = self._step(
                [Chunk(start + first, len(rows), len(rows), self._blocks)], rows
            )
        return out

    def try_out(self, inputs: torch.Tensor, positions: Sequence[int]) -> torch.Tensor:
        """What each input would give at its position. The sequence stays as it is."""
        out = torch.empty(len(inputs), self._width, dtype=self._dtype)
        for first in range(0, len(inputs), STEP_ROWS):
            part = slice(first, first + STEP_ROWS)
            batch = [branch(self._blocks, at, spare) for spare, at in enumerate(positions[part], len(self._blocks))]
            out[part] = self._step(batch, inputs[part])
        return out

    def _step(self, batch: Batch, inputs: torch.Tensor) -> torch.Tensor:
        device, dtype = self._backend.device, self._backend.dtype
        out = torch.empty(len(inputs), self._width, dtype=self._dtype, device=device)
        self._program.run(batch, inputs.tolist() if inputs.dim() == 1 else inputs.to(device, dtype).contiguous(), out)
        return out
