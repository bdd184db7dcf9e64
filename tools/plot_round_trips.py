"""Draws tokens per second against round-trip time, as SVG, from the JSON of one `midspan bench` for each delay.

.venv/bin/python tools/plot_round_trips.py 20.json 80.json 200.json > docs/round-trips.svg
"""

import math
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from midspan.audit.plot import DASHED, label, opening
from midspan.bench.report import Report

KINDS = {"chat": "Chat", "edit": "Editing a text", "json": "JSON with a schema"}
OURS = "#0072b2"
THEIRS = "#d55e00"
LINES = {
    "midspan": ("Midspan with a draft", OURS, ""),
    "off": ("Midspan, no speculation", OURS, DASHED),
    "llama-remote-draft": ("llama.cpp RPC with a draft", THEIRS, ""),
    "llama-remote": ("llama.cpp RPC", THEIRS, DASHED),
}
LEFT = 44
TOP = 84
WIDTH = 240
HEIGHT = 210
BOTTOM = TOP + HEIGHT
GAP = 32
TICK = 20
"""Tokens per second between two grid lines."""
MIDDLE = ' text-anchor="middle"'


def panel(left: int, kind: str, reports: list[Report], top: int) -> Iterator[str]:
    across = [left + 0.88 * WIDTH * report.rtt_ms / reports[-1].rtt_ms for report in reports]
    yield label(left, TOP - 10, KINDS[kind], ' font-weight="bold"')
    for rate in range(0, top + 1, TICK):
        yield f'<path d="M{left} {BOTTOM - HEIGHT * rate / top:.1f}h{WIDTH}" stroke="#ddd"/>'
    for x, report in zip(across, reports, strict=True):
        yield label(x, BOTTOM + 16, f"{report.rtt_ms:g}", MIDDLE)
    for name, (_, colour, dashes) in LINES.items():
        rates = [report.cases[kind][name].median for report in reports]
        points = [(x, BOTTOM - HEIGHT * rate / top) for x, rate in zip(across, rates, strict=True)]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"{dashes}/>'
        yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for x, y in points)
        if not dashes:
            yield label(points[-1][0] + 7, points[-1][1] + 4, f"{rates[-1]:.0f}", f' fill="{colour}"')


def as_svg(reports: list[Report]) -> str:
    fastest = max(report.cases[kind][name].median for report in reports for kind in KINDS for name in LINES)
    top = TICK * math.ceil(fastest / TICK)
    right = LEFT + len(KINDS) * (WIDTH + GAP) - GAP // 2
    parts = [
        *opening(right, BOTTOM + 46, LEFT, "Tokens per second of one stream"),
        label((LEFT + right) / 2, BOTTOM + 36, "Round-trip time, ms", MIDDLE),
    ]
    for index, (name, colour, dashes) in enumerate(LINES.values()):
        parts.append(f'<path d="M{LEFT + 205 * index} 44h24" stroke="{colour}" stroke-width="2"{dashes}/>')
        parts.append(label(LEFT + 205 * index + 30, 48, name))
    for rate in range(0, top + 1, TICK):
        parts.append(label(LEFT - 6, BOTTOM - HEIGHT * rate / top + 4, str(rate), ' text-anchor="end"'))
    for index, kind in enumerate(KINDS):
        parts += panel(LEFT + index * (WIDTH + GAP), kind, reports, top)
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    read = (msgspec.json.decode(Path(name).read_bytes(), type=Report) for name in sys.argv[1:])
    print(as_svg(sorted(read, key=lambda report: report.rtt_ms)))
