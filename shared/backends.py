"""Picks the device and the back end that the settings ask for."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from midspan.kernels.native import library
from midspan.kernels.native.backend import NativeBackend
from midspan.kernels.ops import Backend
from midspan.kernels.reference import ReferenceBackend
from midspan.shared.errors import MidspanError
from midspan.shared.machine import free_memory, usable_cores
from midspan.shared.settings import Settings

log = logging.getLogger(__name__)


def open_backend(settings: Settings, dtype: torch.dtype, cached: bool = True, card: int = 0) -> Backend:
    device, threads = _device(settings.device, card), settings.threads or usable_cores()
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


def _device(wanted: str, card: int) -> torch.device:
    if wanted in ("auto", "npu") and find_spec("torch_npu"):
        import torch_npu  # noqa: F401  (importing it registers the device)
    for kind in ("cuda", "npu"):
        if wanted in ("auto", kind) and hasattr(torch, kind) and getattr(torch, kind).is_available():
            if card >= (cards := getattr(torch, kind).device_count()):
                raise MidspanError(f"this host's ranks need {card + 1} {kind} devices or more, and it has {cards}")
            getattr(torch, kind).set_device(card)
            return torch.device(kind, card)
    if wanted not in ("auto", "cpu"):
        raise MidspanError(f"--device {wanted}: torch {torch.__version__} finds no such device")
    return torch.device("cpu")


def free_bytes(device: torch.device) -> int:
    return free_memory() if device.type == "cpu" else int(getattr(torch, device.type).mem_get_info(device)[0])


@contextmanager
def loading(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        raise MidspanError(f"cannot load {settings.model}: {error}") from None
