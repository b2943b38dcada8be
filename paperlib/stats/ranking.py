"""Intervals of percentages that depend on the ranking of images: AUROC, AUPR, FPR95 and AURC."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from paperlib.errors import UnpairedError
from paperlib.stats.estimates import (
    PERCENT_BOUNDS,
    Estimate,
    FloatArray,
    MarginFunction,
    Statistic,
    Terms,
    estimate_statistic,
)
from paperlib.stats.means import compute_error_size


@dataclass(frozen=True, eq=False)
class RankStatistic(Statistic):
    """A statistic with its own interval, and what is needed to pair it.

    Attributes:
        margins: The margins of this statistic alone.
        deviations: A vector whose inner product with another statistic's is their covariance.
        ranks: For each independently sampled group, each image's rank among all, as a fraction.
    """

    margins: MarginFunction
    deviations: NDArray[np.float32]
    ranks: list[NDArray[np.float16]]

    @classmethod
    def fit_margins(cls, terms: Terms[Self]) -> MarginFunction:
        if len(terms) == 1 and terms[0][1] == 1:
            return terms[0][0].margins
        shapes = {(*map(len, s.ranks), len(s.deviations)) for s, _ in terms}
        if len(shapes) > 1:
            raise UnpairedError(
                f"The group sizes or resample counts differ: {sorted(shapes)}. "
                "Use the same images and options for both estimates."
            )
        total = np.sum([w * s.deviations.astype(np.float64) for s, w in terms], axis=0)
        # 1 for unrelated rankings, and 0 for the difference of two equal ones. Two detectors can
        # differ within a group or between the groups, so the largest value counts.
        dissimilarity = compute_error_size([(np.concatenate(s.ranks), w) for s, w in terms])
        for group in range(len(terms[0][0].ranks)):
            within_group = compute_error_size([(s.ranks[group], w) for s, w in terms])
            dissimilarity = max(dissimilarity, within_group)
        dissimilarity /= math.hypot(*[weight for _, weight in terms])
        parts = [(s.margins, float(s.deviations @ s.deviations), w) for s, w in terms]
        return partial(_compute_combined_margins, float(total @ total), dissimilarity, parts)


def estimate_rank_statistic(
    value: float, deviations: FloatArray, ranks: list[NDArray[np.float16]], margins: MarginFunction
) -> Estimate:
    """Return the estimate of a `RankStatistic` in percent."""
    statistic = RankStatistic(margins, deviations.astype(np.float32), ranks)
    return estimate_statistic(statistic, value, sum(map(len, ranks)), PERCENT_BOUNDS)


def estimate_with_logit_interval(
    value: float, deviations: FloatArray, ranks: list[NDArray[np.float16]], trial_count: float
) -> Estimate:
    """Return the estimate of a `RankStatistic` whose interval is normal on the logit scale."""
    variance = float(deviations @ deviations)
    margins = partial(_compute_logit_margins, float(value), variance, trial_count)
    return estimate_rank_statistic(value, deviations, ranks, margins)


def compute_rank_fractions(*groups: NDArray[Any]) -> list[NDArray[np.float16]]:
    """Return for each group of scores the fraction of all scores that lie below each."""
    _, inverse, counts = np.unique(np.concatenate(groups), return_inverse=True, return_counts=True)
    fractions = ((np.cumsum(counts) - counts) / len(inverse)).astype(np.float16)
    return np.split(fractions[inverse], np.cumsum([len(group) for group in groups[:-1]], dtype=int))


def compute_deviations(samples: FloatArray) -> FloatArray:
    """Center and scale bootstrap samples so that their sum of squares is their variance."""
    deviations: FloatArray = (samples - samples.mean()) / math.sqrt(len(samples))
    return deviations


def _compute_logit_margins(
    value: float, variance: float, trial_count: float, z: float
) -> tuple[float, float]:
    """Return the margins of a percentage from a normal interval on the logit scale.

    The variance estimate vanishes at 0% and 100%. So no margin is a smaller fraction of the
    distance to its bound than Wilson's margin for `trial_count` successes in as many trials.
    """
    min_fraction = z**2 / (trial_count + z**2)
    below, above = min_fraction * value, min_fraction * (100 - value)
    if 0 < value < 100:
        odds_factor = math.exp(-z * 100 * math.sqrt(variance) / (value * (100 - value)))
        low = 100 * value * odds_factor / (value * odds_factor + 100 - value)
        high = 100 * value / (value + (100 - value) * odds_factor)
        below, above = max(below, value - low), max(above, high - value)
    return below, above


def _compute_combined_margins(
    variance: float,
    dissimilarity: float,
    parts: list[tuple[MarginFunction, float, float]],
    z: float,
) -> tuple[float, float]:
    """Add to the paired normal margin what each part's own margin has beyond its normal one.

    For unrelated rankings this is the method of variance estimates recovery (MOVER).
    """
    squared_margins = [z**2 * variance, z**2 * variance]
    for margins, part_variance, weight in parts:
        own_margins = margins(z) if weight > 0 else margins(z)[::-1]
        for side, margin in enumerate(own_margins):
            excess = max(margin**2 - z**2 * part_variance, 0)
            squared_margins[side] += (dissimilarity * weight) ** 2 * excess
    return math.sqrt(squared_margins[0]), math.sqrt(squared_margins[1])
