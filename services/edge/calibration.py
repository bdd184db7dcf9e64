"""Fits the link's codecs, once: a few stand-alone prompts go through the head and the middle with nothing lost."""

from array import array
from collections import deque

import torch

from midspan.kernels.backend import Program
from midspan.kernels.batch import Chunk
from midspan.shared.link.encoding import Codec, PayloadSpec
from midspan.shared.link.frames import Link
from midspan.shared.protocol.messages import PREFILL


class Calibration:
    def __init__(self, prompts: list[list[int]], head: Program, link: Link, table: "array[int]") -> None:
        self.unsent = deque(prompts)
        self._count = len(prompts)
        self._head = head
        self._link = link
        self._table = table
        self._sent: list[torch.Tensor] = []
        self._returned: list[torch.Tensor] = []

    def send_next(self) -> None:
        """The first of `unsent`, which the caller has announced."""
        tokens = self.unsent.popleft()
        rows = len(tokens)
        outbox = self._link.outbox(PREFILL)
        self._head.run([Chunk(0, rows, rows, self._table)], tokens, outbox)
        self._sent.append(_sample_of(outbox[:rows]))
        self._link.expect(PREFILL, PayloadSpec(rows))
        self._link.send(PREFILL, PayloadSpec(rows))

    def take_answer(self, hidden: torch.Tensor) -> None:
        self._returned.append(_sample_of(hidden))
        self._link.release(PREFILL)

    def codecs(self) -> list[Codec]:
        """For the way up and the way down, once every prompt has come back. Until then, none."""
        if len(self._returned) < self._count:
            return []
        return [Codec.fit(torch.cat(rows)) for rows in (self._sent, self._returned)]


def _sample_of(hidden: torch.Tensor) -> torch.Tensor:
    """A sequence's first row is unlike all others, so it is left out."""
    return hidden[1:].to("cpu", copy=True)
