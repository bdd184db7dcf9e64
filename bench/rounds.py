"""Interleaves the contenders' runs, so that a machine whose speed drifts treats them alike."""

import logging
import statistics
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

from midspan.bench.cases import Case, Contender, Sample

log = logging.getLogger(__name__)

TEXT_WARM_UPS = 3
"""One prompt is too few to choose a variant on."""
SPARSE_ROUNDS = 4
"""A sparse contender runs in one round of this many."""


@dataclass
class Series:
    variant: str
    samples: list[Sample] = field(default_factory=list)

    @property
    def median(self) -> float:
        """Runs that differ in length are pooled instead: all their tokens, divided by all their time."""
        counted = [sample for sample in self.samples if sample.tokens]
        if not counted:
            return statistics.median(sample.value for sample in self.samples)
        tokens = sum(sample.tokens for sample in counted)
        seconds = sum(sample.tokens / sample.value for sample in counted)
        return tokens / seconds


def race(case: Case, contenders: Mapping[str, Contender], runs: int, sparse: Container[str] = ()) -> dict[str, Series]:
    """Runs each contender that can run the case, in its fastest variant. Those named in `sparse` skip most rounds."""
    results = {}
    for name, contender in contenders.items():
        if contender.variants(case):
            results[name] = Series(_warm_up(case, name, contender))
    names = list(results)
    for number in range(runs):
        first = number % len(names)
        order = names[first:] + names[:first]
        if number % SPARSE_ROUNDS:
            order = [name for name in order if name not in sparse]
        rates = {}
        for name in order:
            sample = contenders[name].run(replace(case, number=number), results[name].variant)
            results[name].samples.append(sample)
            rates[name] = round(sample.value, 2)
        # The report comes at the very end, so this is all that an interrupted benchmark leaves.
        log.info("%s, round %d of %d: %s", case.name, number + 1, runs, rates)
    return results


def _warm_up(case: Case, name: str, contender: Contender) -> str:
    """Runs each variant without counting it, and returns the fastest."""
    variants = contender.variants(case)
    num_runs = TEXT_WARM_UPS if case.has_text and len(variants) > 1 else 1
    rates = {}
    for variant in variants:
        samples = [contender.run(replace(case, number=-1 - run), variant) for run in range(num_runs)]
        rates[variant] = Series(variant, samples).median
    log.info("%s, warm-up of %s: %s", case.name, name, {variant: round(rate, 1) for variant, rate in rates.items()})
    return max(rates, key=lambda variant: rates[variant])
