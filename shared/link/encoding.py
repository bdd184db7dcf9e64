"""Hidden states in 8 or 4 bits on the link.

A few channels are far larger than the rest, so each is standardised by statistics taken beforehand, and then
quantised in groups. A sequence's first row is like no other, and goes whole.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

BITS = {"full": 0, "int8": 8, "int4": 4}
GROUP = 32


class Cargo(NamedTuple):
    """What a frame holds."""

    rows: int
    bits: int = 0
    """0 is lossless."""
    whole: tuple[int, ...] = ()
    """The rows that go unencoded, in rising order."""


def _record_bytes(bits: int, width: int) -> int:
    return -(-width // GROUP) * (GROUP * bits // 8 + 2)


def packed_bytes(cargo: Cargo, width: int, itemsize: int) -> int:
    plain, whole = width * itemsize, len(cargo.whole)
    return whole * plain + (cargo.rows - whole) * (
        min(plain, _record_bytes(cargo.bits, width)) if cargo.bits else plain
    )


class Codec:
    def __init__(self, statistics: NDArray[np.float32]) -> None:
        self._statistics = statistics
        self._mean, self._spread = statistics

    @classmethod
    def fit(cls, rows: torch.Tensor) -> "Codec":
        sample = rows.cpu().double().numpy()
        sample = sample[np.isfinite(sample).all(1)].clip(-1e15, 1e15)
        mean, spread = (sample.mean(0), sample.std(0)) if len(sample) else np.zeros((2, rows.shape[1]))
        spread = (spread / (np.median(spread) or 1)).clip(0.25, 1e4)
        return cls(np.stack([mean, 4 * spread]).astype(np.float32))

    def dumps(self) -> bytes:
        return self._statistics.tobytes()

    @classmethod
    def loads(cls, data: bytes, width: int) -> "Codec":
        if len(data) != 8 * width:
            raise ValueError(f"a codec of width {width} has {8 * width} bytes, not {len(data)}")
        statistics = np.frombuffer(data, np.float32).reshape(2, width)
        if not np.isfinite(statistics).all() or (statistics[1] < 1).any():
            raise ValueError("a codec's statistics are out of range")
        return cls(statistics)

    def pack(self, hidden: torch.Tensor, cargo: Cargo) -> None:
        width = len(self._mean)
        if (size := packed_bytes(cargo, width, hidden.itemsize)) == hidden.nbytes:
            return
        host = hidden.cpu()
        whole = host.view(torch.uint8).numpy()[list(cargo.whole)]
        values = np.delete(host.float().numpy(), cargo.whole, 0)
        with np.errstate(all="ignore"):
            groups = np.pad((values - self._mean) / self._spread, ((0, 0), (0, -width % GROUP)))
            groups = groups.reshape(len(values), -1, GROUP)
            half = 2 ** (cargo.bits - 1) - 0.5
            scales = ((np.abs(groups).max(2) / np.float32(half + 0.5)).view(np.uint32) + 0xFFFF >> 16).astype(np.uint16)
            steps = (scales.astype(np.uint32) << 16).view(np.float32)[..., None]
            codes = (groups / steps + half + 0.5).clip(0, 2 * half).astype(np.uint8).reshape(len(values), -1)
        if cargo.bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        payload = np.concatenate([whole.ravel(), np.hstack([scales.view(np.uint8), codes]).ravel()])
        hidden.view(-1).view(torch.uint8)[:size] = torch.from_numpy(payload)

    def unpack(self, hidden: torch.Tensor, cargo: Cargo) -> None:
        width = len(self._mean)
        if (size := packed_bytes(cargo, width, hidden.itemsize)) == hidden.nbytes:
            return
        whole, count = hidden[: len(cargo.whole)].clone(), -(-width // GROUP)
        payload = hidden.view(-1).view(torch.uint8)[whole.nbytes : size].cpu().numpy()
        records = payload.reshape(cargo.rows - len(whole), -1)
        steps = (records[:, : 2 * count].copy().view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        codes = records[:, 2 * count :]
        if cargo.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], 2)
        with np.errstate(all="ignore"):
            groups = (codes.reshape(-1, count, GROUP) - np.float32(2 ** (cargo.bits - 1) - 0.5)) * steps[..., None]
            values = groups.reshape(len(records), -1)[:, :width] * self._spread + self._mean
        hidden[np.delete(np.arange(cargo.rows), cargo.whole)] = torch.from_numpy(values).to(hidden)
        hidden[list(cargo.whole)] = whole
