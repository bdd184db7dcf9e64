"""Draws a report as SVG: a panel for each kind of text, with the share read against the layers on the edge."""

from html import escape

from midspan.audit.report import ATTACKS, Report

COLOURS = {"full": "#0072b2", "int8": "#009e73", "int4": "#d55e00"}
LEFT, TOP, WIDTH, HEIGHT, GAP, INSET = 56, 96, 280, 200, 28, 18
DASHED = ' stroke-dasharray="5 4"'


def as_svg(report: Report) -> str:
    splits = sorted({finding.split for finding in report.findings})
    wires = list(dict.fromkeys(finding.wire for finding in report.findings))
    right, bottom = LEFT + len(ATTACKS) * (WIDTH + GAP), TOP + HEIGHT
    parts = [
        *opening(right, bottom + 84, LEFT, "The share of tokens that a curious cloud reads"),
        label(LEFT, 43, report.subject),
        label(LEFT, bottom + 72, f"Layers on the edge, first and last; * is the configured split. {report.caveat}"),
    ]
    for index, wire in enumerate(wires):
        parts.append(label(LEFT + 90 * index, 62, f"\u25cf {wire} wire", f' fill="{COLOURS[wire]}"'))
    for share in range(0, 101, 25):
        parts.append(label(LEFT - 6, bottom - HEIGHT * share / 100 + 4, f"{share}%", ' text-anchor="end"'))
    for panel, (title, attacks) in enumerate(ATTACKS.items()):
        left, step = LEFT + panel * (WIDTH + GAP), (WIDTH - 2 * INSET) / len(splits)
        across = {split: left + INSET + step * (index + 0.5) for index, split in enumerate(splits)}
        parts.append(label(left, TOP - 10, title, ' font-weight="bold"'))
        parts += [f'<path d="M{left} {TOP + HEIGHT * line / 4}h{WIDTH}" stroke="#ddd"/>' for line in range(5)]
        for split, x in across.items():
            mark = "*" * any(finding.configured for finding in report.findings if finding.split == split)
            size = min(12, step / 3)
            parts.append(
                label(x, bottom + 18, f"{split[0]},{split[1]}{mark}", f' text-anchor="middle" font-size="{size:.1f}"')
            )
        for index, ((field, name), dashes) in enumerate(zip(attacks.items(), (DASHED, ""), strict=True)):
            parts.append(f'<path d="M{left + 110 * index} {bottom + 40}h24" stroke="black"{dashes}/>')
            parts.append(label(left + 110 * index + 30, bottom + 44, name))
            for order, wire in enumerate(wires):
                # Side by side, or equal figures would hide one another.
                shift, colour = 5 * order - 2.5 * (len(wires) - 1), COLOURS[wire]
                found = (finding for finding in report.findings if finding.wire == wire)
                points = [(across[each.split] + shift, bottom - HEIGHT * getattr(each, field)) for each in found]
                path, fill = " ".join(f"{x:.1f},{y:.1f}" for x, y in points), "white" if dashes else colour
                parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}"{dashes}/>')
                parts += [
                    f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="{fill}" stroke="{colour}"/>' for x, y in points
                ]
    return "\n".join([*parts, "</svg>\n"])


def opening(width: int, height: int, left: int, title: str) -> list[str]:
    return [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        label(left, 24, title, ' font-size="16" font-weight="bold"'),
    ]


def label(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}"{style}>{escape(words)}</text>'
