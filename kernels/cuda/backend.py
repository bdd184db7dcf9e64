"""The back end for NVIDIA cards. It holds the weights, which its programs share."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import triton

from midspan.kernels.cuda import matrices
from midspan.kernels.cuda.graphs import CudaRecorder, Recorder
from midspan.kernels.cuda.kernel_set import KernelSet
from midspan.kernels.cuda.matrices import Matrices
from midspan.kernels.cuda.program import CudaProgram
from midspan.kernels.cuda.self_check import SelfCheck
from midspan.kernels.cuda.staging import Staging
from midspan.kernels.cuda.verdicts import VerdictFile
from midspan.kernels.ops import Linear, Op, Rotary, Weight
from midspan.kernels.sampling import SamplingParams

log = logging.getLogger(__name__)

H100_PROCESSORS = 132
_BITS = {"none": 0, "int8": 8, "int4": 4}


class Checking(NamedTuple):
    """For the self-check of each stage that is compiled."""

    folder: Path
    """Of its verdicts."""
    step_tokens: int


class CudaBackend:
    """On a CPU it runs only under Triton's interpreter."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        quantize: Literal["none", "int8", "int4"] = "none",
        checking: Checking | None = None,
        int8_kv: bool = False,
    ) -> None:
        self.kernels = KernelSet(device)
        self._checking = checking
        self.device = device
        self.dtype = self.carry_dtype = dtype
        self.int8_kv = int8_kv
        self.staging = Staging(device)
        self.processors = H100_PROCESSORS
        self.recorders: Callable[[], Recorder] | None = None
        if device.type == "cuda":
            self.processors = torch.cuda.get_device_properties(device).multi_processor_count
            self.recorders = CudaRecorder.on(device)
        self._bits = _BITS[quantize]
        self._matrices: dict[tuple[str, ...], Matrices] = {}
        self._vectors: dict[str, torch.Tensor] = {}
        self._frequencies: dict[Rotary, torch.Tensor] = {}
        self._sizes: dict[str, int] = {}

    @property
    def name(self) -> str:
        failed = ", ".join(self.kernels.failures)
        return f"triton (cuda; without {failed})" if failed else "triton (cuda)"

    @property
    def weight_bytes(self) -> int:
        return sum(one.nbytes for one in self._matrices.values()) + sum(one.nbytes for one in self._vectors.values())

    def compile(self, ops: Sequence[Op]) -> CudaProgram:
        program = CudaProgram(self, ops)
        self.wait()  # Under PDL, a kernel reads its weights without waiting for the work before it.
        if self._checking and ops:
            self._check(ops, *self._checking)
        return program

    def _check(self, ops: Sequence[Op], folder: Path, step_tokens: int) -> None:
        options = triton.__version__, self.dtype, self._bits, self.int8_kv, step_tokens
        file = VerdictFile(folder, self.device, ops, *options)
        known = set(self.kernels.failures)
        if (failures := file.read()) is None:
            log.info("comparing the CUDA kernels with torch, once")
            SelfCheck(self, ops, step_tokens).run()
            file.write(failures := self.kernels.failures)
            torch.cuda.empty_cache()  # The KV cache is sized by what is free.
        for name in [name for name in failures if name not in known]:
            self.kernels.give_way(name, failures[name])
            log.warning(
                "%s failed the self-check (%s), so the slower torch code runs in its place; delete %s to check again",
                *(name, failures[name], folder),
            )

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def sample(self, logits: torch.Tensor, draws: Sequence[SamplingParams]) -> list[int]:
        if not draws:
            return []
        rows = self.staging.upload(logits[: len(draws)]).contiguous()
        return self.kernels.sampling(rows, draws, self.staging).tolist()

    # What a program loads. Each is held once, however many programs ask for it.

    def fused(self, *linears: Linear, table: bool = False) -> Matrices:
        """A token table keeps 8 bits."""
        return self.stacked([linears], min(self._bits, 1) * 8 if table else None)

    def stacked(self, stack: Sequence[Sequence[Linear]], bits: int | None = None) -> Matrices:
        linears = [linear for fused in stack for linear in fused]
        if (names := tuple(linear.weight.name for linear in linears)) not in self._matrices:
            bits, dtype = (0, torch.float32) if linears[0].exact else (self._bits if bits is None else bits, self.dtype)
            self._matrices[names] = held = matrices.load(stack, bits, dtype, self.device)
            row_bytes = held.row_bytes
            self._sizes |= {linear.weight.name: linear.weight.shape[0] * row_bytes for linear in linears}
        return self._matrices[names]

    def vector(self, weight: Weight, dtype: torch.dtype | None = None) -> torch.Tensor:
        if weight.name not in self._vectors:
            self._vectors[weight.name] = weight.read().to(self.device, dtype or self.dtype, copy=True).contiguous()
        return self._vectors[weight.name]

    def frequencies(self, rotary: Rotary) -> torch.Tensor:
        if rotary not in self._frequencies:
            self._frequencies[rotary] = torch.tensor(rotary.frequencies, dtype=torch.float32, device=self.device)
        return self._frequencies[rotary]

    def size(self, linear: Linear) -> int:
        return self._sizes[linear.weight.name]
