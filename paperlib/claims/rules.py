"""The decision rule. A claim states that each of some estimates lies in a region."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from math import inf

from paperlib.stats.estimates import Estimate

# Differences that count as comparable, in percentage points. They were fixed before any run.
CLEAN_ACCURACY_MARGIN = 1.0
SHIFT_ACCURACY_MARGIN = 2.0
ECE_MARGIN = 1.0
AUROC_MARGIN = 2.0
ALPHA = 0.05  # the family-wise error rate of one claim on one body of evidence


class Verdict(StrEnum):
    SUPPORTED = "supported"
    CONTRADICTED = "contradicted"
    INCONCLUSIVE = "inconclusive"
    NOT_TESTED = "not tested"


@dataclass(frozen=True)
class Region:
    """The open interval in which a claim places an estimate."""

    low: float = -inf
    high: float = inf

    def contains(self, value: float) -> bool:
        return self.low < value < self.high

    def judge_estimate(self, estimate: Estimate | None) -> Verdict:
        """Judge by the whole interval. NaN limits, which mean no interval, are inconclusive."""
        if estimate is None:
            return Verdict.NOT_TESTED
        if self.contains(estimate.low) and self.contains(estimate.high):
            return Verdict.SUPPORTED
        if estimate.high < self.low or estimate.low > self.high:
            return Verdict.CONTRADICTED
        return Verdict.INCONCLUSIVE


POSITIVE, NEGATIVE = Region(low=0), Region(high=0)


@dataclass(frozen=True)
class Comparison:
    """One testable consequence of a claim."""

    quantity: str  # such as "ECE on ImageNet-A"
    subject: str  # the model or pair of models
    region: Region
    estimate: Estimate | None  # with its 95% interval. None if it was not run


def apply_bonferroni(comparisons: Sequence[Comparison]) -> list[Estimate | None]:
    """Return the estimates with intervals that all hold together with probability 1 - ALPHA."""
    return [
        comparison.estimate and comparison.estimate.at_level(1 - ALPHA / len(comparisons))
        for comparison in comparisons
    ]


def combine_outcomes(
    outcomes: Sequence[Verdict], subjects: Sequence[str], is_existential: bool = False
) -> Verdict:
    """Return a claim's verdict from the outcomes of its comparisons.

    An existential claim needs only one subject whose comparisons all hold. Subjects that fail do
    not show that none exists, so it is never contradicted.
    """
    if not is_existential:
        return _require_all(outcomes)
    by_subject: dict[str, list[Verdict]] = {}
    for subject, outcome in zip(subjects, outcomes, strict=True):
        by_subject.setdefault(subject, []).append(outcome)
    verdicts = set(map(_require_all, by_subject.values()))
    if Verdict.SUPPORTED in verdicts:
        return Verdict.SUPPORTED
    return Verdict.INCONCLUSIVE if verdicts - {Verdict.NOT_TESTED} else Verdict.NOT_TESTED


def _require_all(outcomes: Iterable[Verdict]) -> Verdict:
    distinct = set(outcomes) or {Verdict.NOT_TESTED}
    if Verdict.CONTRADICTED in distinct:
        return Verdict.CONTRADICTED
    return distinct.pop() if len(distinct) == 1 else Verdict.INCONCLUSIVE
