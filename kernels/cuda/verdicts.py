"""The self-check's verdicts on disk, so that only a stage's first start on a card pays for it."""

import hashlib
import logging
from collections.abc import Hashable, Sequence
from dataclasses import is_dataclass, replace
from pathlib import Path

import msgspec
import torch

from midspan.kernels.cuda.needs import driver_version
from midspan.kernels.cuda.step import CudaInputs
from midspan.kernels.graph import Graph
from midspan.kernels.primitives import CacheSpec
from midspan.kernels.whole_file import write_whole

log = logging.getLogger(__name__)

VERSION = 1


class _Stored(msgspec.Struct):
    version: int
    failures: dict[str, str]


def outline(value: object) -> Hashable:
    """All of an op or an argument that may decide which code runs: shapes and options, without the numbers held."""
    if isinstance(value, CudaInputs):
        return value.rows, value.tile_rows, value.context, any(chunk.is_branch for chunk in value.batch)
    if isinstance(value, CacheSpec):
        value = replace(value, name="")
    if isinstance(value, bool | int | float | str | None):
        return value
    if hasattr(value, "shape"):
        return tuple(value.shape)
    if is_dataclass(value):
        return type(value).__name__, outline(list(vars(value).values()))
    return tuple(map(outline, value)) if isinstance(value, Sequence) else type(value).__name__


class VerdictFile:
    """Named for the card, the driver, torch's version, the kernels' source, the stage and `options`."""

    def __init__(self, folder: Path, device: torch.device, graphs: Sequence[Graph], *options: object) -> None:
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        conditions = card, driver_version(), torch.__version__, outline(graphs), options
        digest = hashlib.sha256(repr(conditions).encode())
        kernels = Path(__file__).parent.parent
        for source in sorted(file for folder in ("", "cuda", "reference") for file in (kernels / folder).glob("*.py")):
            digest.update(source.read_bytes())
        self.path = folder / f"{digest.hexdigest()[:32]}.json"

    def read(self) -> dict[str, str] | None:
        """What failed, and why. None if the file is missing, damaged or of another version."""
        try:
            stored = msgspec.json.decode(self.path.read_bytes(), type=_Stored)
        except (OSError, ValueError):
            return None
        return stored.failures if stored.version == VERSION else None

    def write(self, failures: dict[str, str]) -> None:
        try:
            write_whole(self.path, msgspec.json.encode(_Stored(VERSION, failures)))
        except OSError as error:
            log.warning("cannot keep the self-check's verdict in %s: %s", self.path.parent, error.strerror)
