"""Sets a worker up to compute: picks its back end, loads its stages and sizes its KV cache."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec

import torch

from midspan.kernels.batch import BLOCK_TOKENS, MOST_BRANCHES, blocks_for
from midspan.kernels.native import library
from midspan.kernels.native.backend import NativeBackend
from midspan.kernels.ops import Backend, Op, Program
from midspan.kernels.reference import ReferenceBackend
from midspan.shared.deployment import Deployment
from midspan.shared.errors import MidspanError
from midspan.shared.machine import free_memory, usable_cores
from midspan.shared.settings import Settings

log = logging.getLogger(__name__)

# Of what is left once the weights are in. On a CPU the other worker may be sizing its cache from the same memory.
KV_SHARE_OF_HOST, KV_SHARE_OF_DEVICE = 0.4, 0.9


class Compute:
    def __init__(self, deployment: Deployment, stages: Sequence[Sequence[Op]]) -> None:
        self.deployment, self.ops, settings = deployment, stages, deployment.settings
        self.threads = settings.threads or usable_cores()
        self.stages: list[Program] = []
        self.weight_bytes: list[int] = []
        """For each stage. A tied table counts with the first that uses it."""
        self.kv_blocks = 0
        try:
            self.backend = open_backend(settings, getattr(torch, deployment.dtype))
            for ops in stages:
                self.stages.append(self.backend.compile(ops))
                self.weight_bytes.append(self.backend.weight_bytes - sum(self.weight_bytes))
        except (ValueError, OSError) as error:
            raise MidspanError(f"cannot load {settings.model}: {error}") from None

    @property
    def device_name(self) -> str:
        device = self.backend.device
        return "" if device.type == "cpu" else str(getattr(torch, device.type).get_device_name(device))

    def allocate(self, kept_back: int = 0, sites: int = 1) -> None:
        block_bytes = sum(stage.block_bytes for stage in self.stages)
        self.kv_blocks = _kv_blocks(self.deployment, self.backend.device, block_bytes, kept_back)
        for stage in self.stages:
            stage.allocate(self.kv_blocks + sites * MOST_BRANCHES)


def open_backend(settings: Settings, dtype: torch.dtype, cached: bool = True) -> Backend:
    device, threads = _device(settings.device), settings.threads or usable_cores()
    if settings.kernels != "reference" and device.type == "cpu":
        try:
            engine = library.Engine(library.load(), threads, settings.kernels)
        except OSError as error:
            if settings.kernels != "auto":
                raise MidspanError(f"--kernels {settings.kernels} needs the native library: {error}") from None
            log.warning("the native kernels were not built, so the slower torch reference runs; "
                        "install a C++ compiler and reinstall Midspan")  # fmt: skip
        else:
            # torch only moves a few bytes now, and its own threads would spin on the kernels' cores.
            torch.set_num_threads(1)
            quantize = None if settings.quantize == "none" else library.Format[settings.quantize.upper()]
            int8_kv = settings.kv_cache_dtype == "int8"
            return NativeBackend(engine, dtype, quantize, int8_kv, settings.cache_dir / "weights" if cached else None)
    elif settings.kernels not in ("auto", "reference"):
        raise MidspanError(f"--kernels {settings.kernels} is for CPUs, but the device is {device.type}")
    if settings.quantize != "none" or settings.kv_cache_dtype != "auto":
        flag = "--quantize" if settings.quantize != "none" else "--kv-cache-dtype"
        raise MidspanError(f"{flag} needs the native CPU kernels, and this worker runs torch on {device.type}")
    torch.set_num_threads(threads)
    return ReferenceBackend(device, dtype)


def _device(wanted: str) -> torch.device:
    if wanted in ("auto", "npu") and find_spec("torch_npu"):
        import torch_npu  # noqa: F401  (importing it registers the device)
    for kind in ("cuda", "npu"):
        if wanted in ("auto", kind) and hasattr(torch, kind) and getattr(torch, kind).is_available():
            return torch.device(kind, 0)
    if wanted not in ("auto", "cpu"):
        raise MidspanError(f"--device {wanted}: torch {torch.__version__} finds no such device")
    return torch.device("cpu")


def _kv_blocks(deployment: Deployment, device: torch.device, block_bytes: int, kept_back: int) -> int:
    settings = deployment.settings
    free = free_memory() if device.type == "cpu" else int(getattr(torch, device.type).mem_get_info(device)[0])
    if settings.kv_cache_tokens:
        blocks = blocks_for(settings.kv_cache_tokens)
    else:
        useful = settings.max_running * blocks_for(deployment.config.max_position_embeddings)
        share = KV_SHARE_OF_HOST if device.type == "cpu" else KV_SHARE_OF_DEVICE
        blocks = max(1, min(useful, int((free - kept_back) * share) // max(block_bytes, 1)))
    if blocks * block_bytes > free:
        raise MidspanError(
            f"a KV cache of {blocks * BLOCK_TOKENS} tokens takes {blocks * block_bytes / 2**30:.1f} GiB, "
            f"and {free / 2**30:.1f} GiB are free; lower --kv-cache-tokens"
        )
    return blocks
