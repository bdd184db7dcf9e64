"""Copies between the host and the card, through pinned memory and on a stream of their own."""

import torch

DIRECT_BYTES = 1 << 20
"""The driver has a pinned buffer of its own for so few."""


def side_stream(device: torch.device) -> torch.cuda.Stream:
    # torch deals streams from a small pool for each priority, and NCCL's come from the ordinary one.
    return torch.cuda.Stream(device, priority=-1)


class Staging:
    """torch keeps pinned buffers for reuse, and hands one out again only once its copies have ended."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = side_stream(device) if device.type == "cuda" else None

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """The caller may overwrite a host tensor at once. Its copy overlaps what the card is still computing."""
        if self._stream is None or not tensor.is_cpu:
            return tensor.to(self._device)
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
        with torch.cuda.stream(self._stream):
            copy = pinned.to(self._device, non_blocking=True)
        computing = torch.cuda.current_stream(self._device)
        computing.wait_stream(self._stream)
        copy.record_stream(computing)
        return copy

    def deliver(self, rows: torch.Tensor, out: torch.Tensor) -> None:
        """Writes the front of `out`. On the host that is done on return, since a link may send it straight away."""
        if self._stream is not None and out.is_cpu and rows.nbytes > DIRECT_BYTES:
            pinned = torch.empty(rows.shape, dtype=rows.dtype, pin_memory=True)
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(self._stream):
                rows = pinned.copy_(rows, non_blocking=True)
            self._stream.synchronize()
        out[: len(rows)].copy_(rows)
