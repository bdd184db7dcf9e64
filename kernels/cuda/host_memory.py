"""Host memory as a card sees it: copies from it, and pinning, after which those need no buffer in between."""

import ctypes
import logging

import torch

log = logging.getLogger(__name__)

PORTABLE = 1
"""CU_MEMHOSTREGISTER_PORTABLE: pinned for every card."""


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The caller may overwrite a host tensor at once: the driver keeps a copy of one that is not pinned."""
    return tensor.to(device, non_blocking=not tensor.is_pinned())


class PinnedMemory:
    """It calls the driver itself. A refusal from CUDA's runtime would be raised again by torch's next launch."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._buffers: list[torch.Tensor] = []

    def add(self, buffer: torch.Tensor) -> None:
        self._enter_context()
        address = ctypes.c_void_p(buffer.data_ptr())
        if error := self._driver.cuMemHostRegister_v2(address, ctypes.c_size_t(buffer.nbytes), PORTABLE):
            log.warning("the driver would not pin a frame (error %d), so copies to the card are slower", error)
        else:
            self._buffers.append(buffer)

    def clear(self) -> None:
        self._enter_context()
        while self._buffers:
            self._driver.cuMemHostUnregister(ctypes.c_void_p(self._buffers[-1].data_ptr()))
            self._buffers.pop()

    def _enter_context(self) -> None:
        """A thread has none until it first uses the card."""
        torch.cuda.set_device(self._device)
        torch.cuda.current_stream(self._device).synchronize()
