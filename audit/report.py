"""An audit's figures, and their table."""

import textwrap

from msgspec import Struct

from midspan.shared.host.text import printable

BAR, EXCERPT = 10, 400


class Finding(Struct):
    """The shares of tokens that were read exactly, at one split and wire."""

    split: tuple[int, int]
    wire: str
    configured: bool
    recovered: str
    """The prompt, as the search read it."""
    prompt_lookup: float
    prompt_search: float
    greedy_tail: float
    greedy_search: float
    sampled_tail: float
    sampled_search: float


class Report(Struct):
    model: str
    private: bool
    tokens: int
    cut: bool
    new_tokens: int
    budget: int
    findings: list[Finding]
    version: int = 1

    @property
    def subject(self) -> str:
        layers = "private" if self.private else "public"
        text = f"{'the first ' * self.cut}{self.tokens} tokens"
        return f"{printable(self.model)}, {layers} edge layers: {text}, and answers of {self.new_tokens}"

    @property
    def caveat(self) -> str:
        return f"These are lower bounds: a cloud can try harder than --budget {self.budget}."


ATTACKS = {
    "Prompt": {"prompt_lookup": "lookup", "prompt_search": "search"},
    "Greedy answer": {"greedy_tail": "tail", "greedy_search": "tail + search"},
    "Sampled answer": {"sampled_tail": "tail", "sampled_search": "tail + search"},
}


def percent(share: float) -> str:
    """Rounded, but never up to all or down to none."""
    return f"{min(max(share, 0.01), 0.99) if 0 < share < 1 else share:.0%}"


def as_table(report: Report) -> str:
    cell, attacks = BAR + 7, [attack for group in ATTACKS.values() for attack in group.items()]
    lines = [report.subject, "The share of tokens that the cloud reads exactly:", ""]
    lines.append(" " * 14 + "".join(title.ljust(2 * cell) for title in ATTACKS))
    lines.append("  Split Wire  " + "".join(name.ljust(cell) for _, name in attacks))
    for finding in report.findings:
        shares = (getattr(finding, field) for field, _ in attacks)
        cells = "".join(f"{percent(share):>4} {'#' * round(BAR * share):.<{BAR}}  " for share in shares)
        lines.append(f"{' *'[finding.configured]} {'{},{}'.format(*finding.split):<6}{finding.wire:<6}{cells}")
    worst = max((finding for finding in report.findings if finding.configured), key=lambda found: found.prompt_search)
    excerpt = printable(worst.recovered[:EXCERPT]) + "..." * (len(worst.recovered) > EXCERPT)
    lines += ["", "* Your settings. With them, the cloud reads:"]
    lines += [*textwrap.wrap(excerpt, 116, initial_indent="    ", subsequent_indent="    "), "", report.caveat]
    return "\n".join(line.rstrip() for line in lines)
