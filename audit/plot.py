"""Draws a report as SVG: a panel for each kind of text, with the share recovered at each split."""

from collections.abc import Iterator
from html import escape

from midspan.audit.report import ATTACKS, Report

COLOURS = {"full": "#0072b2", "int8": "#009e73", "int4": "#d55e00"}
DASHED = ' stroke-dasharray="5 4"'

# The panels' geometry, in pixels.
LEFT = 56
TOP = 96
WIDTH = 280
HEIGHT = 200
GAP = 28
INSET = 18
BOTTOM = TOP + HEIGHT


def as_svg(report: Report) -> str:
    width = LEFT + len(ATTACKS) * (WIDTH + GAP)
    parts = [
        *opening(width, BOTTOM + 84, LEFT, "The share of tokens that a curious cloud reads"),
        label(LEFT, 43, report.subject),
        label(LEFT, BOTTOM + 72, f"Layers on the edge, first and last; * is the configured split. {report.caveat}"),
    ]
    for index, wire in enumerate(_wires(report)):
        parts.append(label(LEFT + 90 * index, 62, f"\u25cf {wire} wire", f' fill="{COLOURS[wire]}"'))
    for share in range(0, 101, 25):
        parts.append(label(LEFT - 6, BOTTOM - HEIGHT * share / 100 + 4, f"{share}%", ' text-anchor="end"'))
    for index, title in enumerate(ATTACKS):
        parts += _panel(report, title, LEFT + index * (WIDTH + GAP))
    return "\n".join([*parts, "</svg>\n"])


def _wires(report: Report) -> list[str]:
    return list(dict.fromkeys(finding.wire for finding in report.findings))


def _panel(report: Report, title: str, left: int) -> Iterator[str]:
    splits = sorted({finding.split for finding in report.findings})
    configured = {finding.split for finding in report.findings if finding.configured}
    spacing = (WIDTH - 2 * INSET) / len(splits)
    x_of_split = {split: left + INSET + spacing * (index + 0.5) for index, split in enumerate(splits)}

    yield label(left, TOP - 10, title, ' font-weight="bold"')
    for line in range(5):
        yield f'<path d="M{left} {TOP + HEIGHT * line / 4}h{WIDTH}" stroke="#ddd"/>'
    tick_style = f' text-anchor="middle" font-size="{min(12, spacing / 3):.1f}"'
    for split, x in x_of_split.items():
        mark = "*" if split in configured else ""
        yield label(x, BOTTOM + 18, f"{split[0]},{split[1]}{mark}", tick_style)

    wires = _wires(report)
    for index, (field, name) in enumerate(ATTACKS[title].items()):
        dashes = DASHED if index == 0 else ""
        yield f'<path d="M{left + 110 * index} {BOTTOM + 40}h24" stroke="black"{dashes}/>'
        yield label(left + 110 * index + 30, BOTTOM + 44, name)
        for order, wire in enumerate(wires):
            # The wires are drawn side by side, or equal figures would hide one another.
            shift = 5 * order - 2.5 * (len(wires) - 1)
            findings = [finding for finding in report.findings if finding.wire == wire]
            points = [(x_of_split[each.split] + shift, BOTTOM - HEIGHT * getattr(each, field)) for each in findings]
            yield from _series(points, COLOURS[wire], dashes)


def _series(points: list[tuple[float, float]], colour: str, dashes: str) -> Iterator[str]:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    yield f'<polyline points="{path}" fill="none" stroke="{colour}"{dashes}/>'
    fill = "white" if dashes else colour
    for x, y in points:
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="{fill}" stroke="{colour}"/>'


def opening(width: int, height: int, left: int, title: str) -> list[str]:
    return [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        label(left, 24, title, ' font-size="16" font-weight="bold"'),
    ]


def label(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}"{style}>{escape(words)}</text>'
