"""A benchmark's results, as data and as a table."""

import math
import statistics
from collections.abc import Iterator, Sequence

from msgspec import Struct

from midspan.bench.memory import Memory
from midspan.bench.rounds import Series


class Figure(Struct, omit_defaults=True):
    """Tokens per second, or seconds for a start."""

    median: float
    runs: list[float]
    variant: str = ""
    first_token_ms: dict[str, float] = {}
    inter_token_ms: dict[str, float] = {}
    roofline_share: float | None = None
    overhead_ms: float | None = None
    tokens_per_trip: float | None = None

    @classmethod
    def of(cls, series: Series) -> "Figure":
        overheads = [sample.overhead_ms for sample in series.samples if sample.overhead_ms is not None]
        trips = sum(sample.trips for sample in series.samples)
        return cls(
            series.median,
            [sample.value for sample in series.samples],
            series.variant,
            percentiles([time for sample in series.samples for time in sample.first_token_ms]),
            percentiles([time for sample in series.samples for time in sample.inter_token_ms]),
            overhead_ms=statistics.median(overheads) if overheads else None,
            tokens_per_trip=sum(sample.tokens for sample in series.samples) / trips if trips else None,
        )


class Machine(Struct):
    cpu: str
    threads: int
    memory_bytes_per_second: float | None = None
    float32_flops: float | None = None


class Report(Struct, kw_only=True):
    version: int = 1
    model: str
    dtype: str
    quantize: str
    split: str
    backend: str
    machine: Machine
    rtt_ms: float = 0.0
    jitter_ms: float = 0.0
    bandwidth_mbit: float | None = None
    cases: dict[str, dict[str, Figure]] = {}
    scenarios: dict[str, dict[str, Figure]] = {}
    memory: dict[str, Memory] = {}
    kl_divergence: dict[str, float] = {}


def percentiles(values: Sequence[float]) -> dict[str, float]:
    """By nearest rank, so that each is a time that was seen."""
    ordered = sorted(values)
    return {f"p{rank}": ordered[math.ceil(len(ordered) * rank / 100) - 1] for rank in (50, 90, 99) if ordered}


def as_table(report: Report) -> str:
    machine = report.machine
    lines = [
        f"{report.model}, {report.dtype}, quantize {report.quantize}, split {report.split}, {report.backend}",
        f"{machine.cpu}, {machine.threads} threads",
    ]
    if machine.memory_bytes_per_second and machine.float32_flops:
        lines[-1] += f", reads {machine.memory_bytes_per_second / 1e9:.1f} GB/s"
        lines[-1] += f", peaks at {machine.float32_flops / 1e9:.0f} GFLOP/s in float32"
    if report.rtt_ms or report.jitter_ms or report.bandwidth_mbit:
        lines.append(f"emulated link: {report.rtt_ms:g} ms, jitter {report.jitter_ms:g} ms")
        lines[-1] += f", {report.bandwidth_mbit:g} Mbit/s" if report.bandwidth_mbit else ""
    lines += ["", *_columns(list(_speed_rows(report))), ""] if report.cases else [""]
    for case, figures in report.scenarios.items():
        for name, one in figures.items():
            lines.append(f"{case} {name}: {one.median:.2f} ({min(one.runs):.2f} to {max(one.runs):.2f})")
    for role, memory in report.memory.items():
        lines.append(
            f"{role}: peak {memory.peak / 1e6:.0f} MB = bare runtime {memory.bare_runtime / 1e6:.0f} MB"
            f" + {memory.ratio:.2f} x (weights {memory.weights / 1e6:.0f} MB + KV {memory.kv / 1e6:.0f} MB)"
        )
    lines += [f"mean KL divergence from float32, {name}: {kl:.6f}" for name, kl in report.kl_divergence.items()]
    return "\n".join(lines)


def _speed_rows(report: Report) -> Iterator[list[str]]:
    yield [
        *("case", "contender", "tokens/s", "least to most", "ours / it", "roofline"),
        *("first token ms p50/90/99", "between tokens", "overhead ms", "tokens a trip"),
    ]
    for case, figures in report.cases.items():
        for name, figure in figures.items():
            ratio = figures["midspan"].median / figure.median if figure.median else math.nan
            yield [
                case,
                f"{name} {figure.variant}",
                f"{figure.median:.1f}{' s' if case == 'start' else ''}",
                f"{min(figure.runs):.1f} to {max(figure.runs):.1f}",
                "" if name == "midspan" or name.startswith("simulated") else f"{ratio:.2f}",
                f"{figure.roofline_share:.0%}" if figure.roofline_share else "",
                *("/".join(f"{ms:.0f}" for ms in t.values()) for t in (figure.first_token_ms, figure.inter_token_ms)),
                "" if figure.overhead_ms is None else f"{figure.overhead_ms:.1f}",
                "" if figure.tokens_per_trip is None else f"{figure.tokens_per_trip:.1f}",
            ]


def _columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
