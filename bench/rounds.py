"""Runs contenders by turns, so that a machine whose speed drifts treats them alike."""

import logging
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field

from midspan.bench.cases import Case, Contender, Sample

log = logging.getLogger(__name__)


@dataclass
class Series:
    variant: str
    samples: list[Sample] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(sample.value for sample in self.samples)


def race(case: Case, contenders: Mapping[str, Contender], runs: int) -> dict[str, Series]:
    """An uncounted round warms each contender up and finds its fastest variant."""
    results = {}
    for name, contender in contenders.items():
        if trials := {variant: contender.run(case, variant).value for variant in contender.variants(case)}:
            log.info("%s, warm-up of %s: %s", case.name, name, {key: round(rate, 1) for key, rate in trials.items()})
            results[name] = Series(max(trials, key=trials.__getitem__))
    names = list(results)
    for number in range(runs):
        log.info("%s, round %d of %d", case.name, number + 1, runs)
        first = number % len(names)
        for name in names[first:] + names[:first]:
            results[name].samples.append(contenders[name].run(case, results[name].variant))
    return results
