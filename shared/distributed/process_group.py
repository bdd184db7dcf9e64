"""What ranks send each other. Every size is known at both ends, so nothing is padded."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from midspan.kernels.native.rings import Rings


def _sum_in_order(terms: torch.Tensor) -> torch.Tensor:
    """In rank order, so that a row has the same bits however it was exchanged. It overwrites the first."""
    total = terms[0]
    for term in terms[1:]:
        total.add_(term)
    return total


class ProcessGroup:
    """Ranks that all make the same calls, in the same order."""

    def __init__(self, group: Any, size: int, index: int, rings: Rings | None = None) -> None:
        self._group = group
        self.rings = rings
        self.size = size
        self.index = index

    def all_to_all(self, outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor]) -> None:
        """One contiguous tensor to each rank, and one from each."""
        if self.rings:
            self.rings.all_to_all(outgoing, incoming)
            return
        if incoming[0].device.type != "cpu":
            dist.all_to_all(list(incoming), list(outgoing), self._group)
            return
        # gloo's collectives go by way of another thread, and its sends do not.
        peers = [peer for peer in range(self.size) if peer != self.index]
        works = [self._group.recv([incoming[peer]], peer, 0) for peer in peers if incoming[peer].numel()]
        works += [self._group.send([outgoing[peer]], peer, 0) for peer in peers if outgoing[peer].numel()]
        incoming[self.index].copy_(outgoing[self.index])
        for work in works:
            work.wait()

    def all_to_all_rows(self, rows: torch.Tensor, sent: Sequence[int], due: Sequence[int]) -> torch.Tensor:
        """So many rows go to each rank in turn, and so many come from each."""
        if self.size == 1:
            return rows
        result = rows.new_empty(sum(due), *rows.shape[1:])
        self.all_to_all(rows.contiguous().split(list(sent)), result.split(list(due)))
        return result

    def all_gather(self, rows: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        if self.size == 1:
            return rows
        result = rows.new_empty(sum(counts), *rows.shape[1:])
        self.all_to_all([rows.contiguous()] * self.size, result.split(list(counts)))
        return result

    def stack(self, rows: torch.Tensor) -> torch.Tensor:
        """Every rank's, along a new first axis."""
        return self.all_gather(rows[None], [1] * self.size)

    def scatter_pieces(self, rows: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        """Every rank's copy of this rank's piece of the rows, along a new first axis."""
        own = counts[self.index]
        return self.all_to_all_rows(rows, counts, [own] * self.size).view(self.size, own, *rows.shape[1:])

    def reduce_scatter(self, rows: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        return _sum_in_order(self.scatter_pieces(rows, counts))

    def all_reduce(self, own: torch.Tensor) -> torch.Tensor:
        """May overwrite its contiguous input. Every rank gets the same bits."""
        if self.rings and own.dtype == torch.float32:
            total = torch.zeros_like(own)
            self.rings.all_reduce(total, own)
            return total
        if own.is_cpu:
            return _sum_in_order(self.stack(own))
        if len(own):
            dist.all_reduce(own, group=self._group)
        return own

    def gather(self, rows: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        """The first rank gets them all."""
        sent = [len(rows)] + [0] * (self.size - 1)
        return self.all_to_all_rows(rows, sent, [0] * self.size if self.index else counts)

    def broadcast(self, rows: torch.Tensor) -> None:
        """From the first rank."""
        if self.size == 1:
            return
        nothing = [rows[:0]] * self.size
        if self.index:
            self.all_to_all(nothing, [rows, *nothing[1:]])
        else:
            self.all_to_all([nothing[0]] + [rows] * (self.size - 1), nothing)


class PointToPoint:
    """From one rank to one other, in order. A sender goes on until it is `ahead` sends ahead."""

    def __init__(self, group: Any, ahead: int) -> None:
        self._group = group
        self._ahead = ahead
        self._sends: deque[Any] = deque()

    def send(self, tensor: torch.Tensor, rank: int) -> None:
        """The tensor must not be written again."""
        if tensor.numel():
            self._sends.append(self._group.send([tensor.contiguous()], rank, 0))
        if len(self._sends) > self._ahead:
            self._sends.popleft().wait()

    def expect(self, tensor: torch.Tensor, rank: int) -> Any:
        """Returns what to wait for, or None."""
        return self._group.recv([tensor], rank, 0) if tensor.numel() else None

    def receive(self, tensor: torch.Tensor, rank: int) -> torch.Tensor:
        if work := self.expect(tensor, rank):
            work.wait()
        return tensor
