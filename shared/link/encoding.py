"""Hidden states in 8 or 4 bits on the link.

A few channels are far larger than the rest, so each is standardised by statistics taken beforehand, and then
quantised in groups. A sequence's first row is like no other, and goes whole.

A payload is the whole rows, then the other rows' scales, then their codes. With 4 bits, a row's codes are a
byte for each of its widest channels, and a nibble for each of the rest.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

BITS = {"full": 0, "int8": 8, "int4": 4}
GROUP = 32
WIDE_ONE_IN = 15
"""With 4 bits, the share of channels that keep 8. It is the most that fits in 30% of bfloat16's bytes."""
LEVELS = (4, 29, 50, 68, 84, 97, 110, 122, 133, 145, 158, 171, 187, 205, 226, 251)
"""The 8-bit codes that a nibble stands for. They are closest in the middle, where most values are."""
MOST = 1e15
"""Bounds the statistics, so that standardising cannot overflow."""

# Tables for bytes.translate, which is quicker than numpy's indexing at any size.
_TO_LOW = bytes(min(range(16), key=lambda nibble: abs(LEVELS[nibble] - code)) for code in range(256))
_TO_HIGH = bytes(nibble << 4 for nibble in _TO_LOW)
_FROM_LOW = bytes(LEVELS[pair & 15] for pair in range(256))
_FROM_HIGH = bytes(LEVELS[pair >> 4] for pair in range(256))


class PayloadSpec(NamedTuple):
    """What a frame holds."""

    rows: int
    bits: int = 0
    """0 is lossless."""
    whole: tuple[int, ...] = ()
    """The rows that go unencoded, in rising order."""


class _Layout(NamedTuple):
    """Of an encoded row."""

    groups: int
    singles: int
    """The channels that have a byte each."""
    pairs: int


@cache
def _layout(bits: int, width: int) -> _Layout:
    pairs = (width - width // (WIDE_ONE_IN * GROUP) * GROUP) // 2 if bits == 4 else 0
    return _Layout(-(-width // GROUP), width - 2 * pairs, pairs)


def packed_bytes(payload_spec: PayloadSpec, width: int, itemsize: int) -> int:
    groups, singles, pairs = _layout(payload_spec.bits, width)
    plain, whole = width * itemsize, len(payload_spec.whole)
    return whole * plain + (payload_spec.rows - whole) * (
        min(plain, 2 * groups + singles + pairs) if payload_spec.bits else plain
    )


class Codec:
    """Encodes one direction of the link. It computes in numpy, whose calls cost a fraction of torch's."""

    def __init__(self, statistics: NDArray[np.float32]) -> None:
        self._statistics = statistics
        # Shaped as one row, so that a decode step skips numpy's broadcasting.
        self._mean, self._spread = statistics[:1], statistics[1:]
        self._width = width = statistics.shape[1]
        # The widest channels come first, in groups of their own. Sorting the rest too would cost accuracy.
        wide, ranked = _layout(4, width).singles, np.argsort(-statistics[1], kind="stable")
        self._order = np.concatenate([ranked[:wide], np.sort(ranked[wide:])])
        self._places = np.argsort(self._order)
        self._starts = np.arange(0, width, GROUP)

    @classmethod
    def fit(cls, rows: torch.Tensor) -> "Codec":
        """From a sample, [n, width], that has no sequence's first row."""
        sample = rows.cpu().double().numpy()
        sample = sample[np.isfinite(sample).all(1)].clip(-MOST / 2, MOST / 2)
        if not len(sample):
            sample = np.zeros((1, rows.shape[1]))
        # A later row can be as massive as a first one, and would swamp the statistics.
        distances = np.linalg.norm(sample - np.median(sample, 0), axis=1)
        sample = sample[distances <= 8 * np.median(distances)]
        deviations = sample.std(0)
        # The power leaves wide channels somewhat wider, and so gives them more of a group's levels.
        spread = (4 * deviations / max(np.median(deviations), 1 / MOST)).clip(1, 1e4) ** 0.75
        return cls(np.stack([sample.mean(0), spread]).astype(np.float32))

    def dumps(self) -> bytes:
        return self._statistics.tobytes()

    @classmethod
    def loads(cls, data: bytes, width: int) -> "Codec":
        if len(data) != 8 * width:
            raise ValueError(f"a codec of width {width} has {8 * width} bytes, not {len(data)}")
        statistics = np.frombuffer(bytes(data), np.float32).reshape(2, width)
        if not (np.isfinite(statistics).all() and np.abs(statistics).max() <= MOST and statistics[1].min() >= 1):
            raise ValueError("a codec's statistics are out of range")
        return cls(statistics)

    def pack(self, hidden: torch.Tensor, payload_spec: PayloadSpec) -> None:
        """Overwrites the front of `hidden`, a contiguous [rows, width], with its `packed_bytes` of payload."""
        if (size := packed_bytes(payload_spec, self._width, hidden.itemsize)) == hidden.nbytes:
            return
        host = hidden.cpu()
        raw, values, whole = host.view(torch.uint8).numpy(), host.float().numpy(), b""
        if payload_spec.whole:
            whole, values = raw[list(payload_spec.whole)].tobytes(), np.delete(values, payload_spec.whole, 0)
        scales, codes = self._quantise(values)
        _, singles, pairs = _layout(payload_spec.bits, self._width)
        if pairs:
            low, high = codes[:, singles : singles + pairs], codes[:, singles + pairs :]
            codes = np.concatenate([codes[:, :singles], _translate(low, _TO_LOW) | _translate(high, _TO_HIGH)], 1)
        raw.reshape(-1).data[:size] = b"".join([whole, scales.tobytes(), codes.tobytes()])
        if host is not hidden:
            _front(hidden, size).copy_(_front(host, size))

    def unpack(self, hidden: torch.Tensor, payload_spec: PayloadSpec) -> None:
        """Replaces the payload at the front of `hidden` with its rows."""
        if (size := packed_bytes(payload_spec, self._width, hidden.itemsize)) == hidden.nbytes:
            return
        groups, singles, pairs = _layout(payload_spec.bits, self._width)
        payload = (hidden.view(torch.uint8) if hidden.is_cpu else _front(hidden, size).cpu()).numpy().reshape(-1)
        rows, start = (
            payload_spec.rows - len(payload_spec.whole),
            len(payload_spec.whole) * self._width * hidden.itemsize,
        )
        scales = payload[start : start + 2 * rows * groups].view(np.uint16).reshape(rows, groups)
        codes = payload[start + scales.nbytes : size].reshape(rows, -1)
        if pairs:
            both = codes[:, singles:]
            codes = np.concatenate([codes[:, :singles], _translate(both, _FROM_LOW), _translate(both, _FROM_HIGH)], 1)
        values = torch.from_numpy(self._restore(scales, codes, torch.finfo(hidden.dtype).max))
        if not payload_spec.whole:
            hidden.copy_(values)
            return
        whole = hidden[: len(payload_spec.whole)].clone()
        hidden[np.delete(np.arange(payload_spec.rows), payload_spec.whole)] = values.to(hidden)
        hidden[list(payload_spec.whole)] = whole

    def _quantise(self, values: NDArray[np.float32]) -> tuple[NDArray[np.uint16], NDArray[np.uint8]]:
        with np.errstate(all="ignore"):
            standard = values - self._mean
            standard /= self._spread
            standard = standard.take(self._order, 1, mode="wrap")
            # As integers, magnitudes keep their order, and NaN is the greatest. The floor, 2**-111, keeps steps normal.
            peaks = np.maximum.reduceat(np.abs(standard).view(np.uint32), self._starts, 1)
            scales = np.maximum(peaks.view(np.uint16)[:, 1::2], 0x0800)
            standard /= self._steps(scales)
            standard += 128
            return scales, standard.astype(np.uint8)

    def _restore(self, scales: NDArray[np.uint16], codes: NDArray[np.uint8], most: float) -> NDArray[np.float32]:
        with np.errstate(all="ignore"):
            standard = codes.astype(np.float32)
            standard -= 127.5
            standard *= self._steps(scales)
            values = standard.take(self._places, 1, mode="wrap")
            values *= self._spread
            values += self._mean
            return values.clip(-most, most, out=values)

    def _steps(self, scales: NDArray[np.uint16]) -> NDArray[np.float32]:
        return _step_table().take(scales).repeat(GROUP, 1)[:, : self._width]


@cache
def _step_table() -> NDArray[np.float32]:
    """By scale, which is the top half of a float32. Ones below it round it up, and make infinity NaN."""
    with np.errstate(all="ignore"):
        return (np.arange(1 << 16, dtype=np.uint32) << 16 | 0xFFFF).view(np.float32) / np.float32(127.99)


def _translate(codes: NDArray[np.uint8], table: bytes) -> NDArray[np.uint8]:
    return np.ndarray(codes.shape, np.uint8, codes.tobytes().translate(table))


def _front(hidden: torch.Tensor, size: int) -> torch.Tensor:
    return hidden.view(-1).view(torch.uint8)[:size]
