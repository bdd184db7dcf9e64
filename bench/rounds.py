"""Runs contenders by turns, so that a machine whose speed drifts treats them alike."""

import logging
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from midspan.bench.cases import Case, Contender, Sample

log = logging.getLogger(__name__)

TEXT_TRIES = 3
"""One prompt is too few to choose a variant on."""


@dataclass
class Series:
    variant: str
    samples: list[Sample] = field(default_factory=list)

    @property
    def median(self) -> float:
        """Runs that differ in length are pooled instead: all their tokens over all their time."""
        if counted := [sample for sample in self.samples if sample.tokens]:
            return sum(one.tokens for one in counted) / sum(one.tokens / one.value for one in counted)
        return statistics.median(sample.value for sample in self.samples)


def race(case: Case, contenders: Mapping[str, Contender], runs: int) -> dict[str, Series]:
    """An uncounted round warms each contender up and finds its fastest variant."""
    results = {}
    for name, contender in contenders.items():
        variants = contender.variants(case)
        tries = [replace(case, number=-1 - n) for n in range(TEXT_TRIES if case.has_text and len(variants) > 1 else 1)]
        if trials := {one: Series(one, [contender.run(tried, one) for tried in tries]).median for one in variants}:
            log.info("%s, warm-up of %s: %s", case.name, name, {key: round(rate, 1) for key, rate in trials.items()})
            results[name] = Series(max(trials, key=trials.__getitem__))
    names = list(results)
    for number in range(runs):
        log.info("%s, round %d of %d", case.name, number + 1, runs)
        first = number % len(names)
        for name in names[first:] + names[:first]:
            results[name].samples.append(contenders[name].run(replace(case, number=number), results[name].variant))
    return results
