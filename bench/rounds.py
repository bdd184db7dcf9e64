"""Runs contenders by turns, so that a machine whose speed drifts treats them alike."""

import logging
import statistics
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

from midspan.bench.cases import Case, Contender, Sample

log = logging.getLogger(__name__)

TEXT_TRIES = 3
"""One prompt is too few to choose a variant on."""
SPARSE_ROUNDS = 4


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


def race(case: Case, contenders: Mapping[str, Contender], runs: int, sparse: Container[str] = ()) -> dict[str, Series]:
    """An uncounted round warms each contender up and finds its fastest variant. The `sparse` sit most rounds out."""
    results = {}
    for name, contender in contenders.items():
        variants = contender.variants(case)
        tries = [replace(case, number=-1 - n) for n in range(TEXT_TRIES if case.has_text and len(variants) > 1 else 1)]
        if trials := {one: Series(one, [contender.run(tried, one) for tried in tries]).median for one in variants}:
            log.info("%s, warm-up of %s: %s", case.name, name, {key: round(rate, 1) for key, rate in trials.items()})
            results[name] = Series(max(trials, key=trials.__getitem__))
    names = list(results)
    for number in range(runs):
        first = number % len(names)
        turns = [name for name in names[first:] + names[:first] if name not in sparse or not number % SPARSE_ROUNDS]
        for name in turns:
            results[name].samples.append(contenders[name].run(replace(case, number=number), results[name].variant))
        # The report comes at the very end, so this is all that an interrupted benchmark leaves.
        rates = {name: round(results[name].samples[-1].value, 2) for name in turns}
        log.info("%s, round %d of %d: %s", case.name, number + 1, runs, rates)
    return results
