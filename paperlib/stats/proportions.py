"""Proportions of images, such as accuracy, in percent."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paperlib.stats.estimates import (
    PERCENT_BOUNDS,
    Estimate,
    MarginFunction,
    Statistic,
    Terms,
    check_vectors,
    compute_alpha,
    estimate_statistic,
    find_boundary,
)
from paperlib.stats.means import fit_score_margins

SIGN_TOLERANCE = 1e-12  # keeps a limit on one side of 0 despite rounding


@dataclass(frozen=True, eq=False)
class ProportionStatistic(Statistic):
    """A boolean mask over `n` images, packed into bits."""

    bits: NDArray[np.uint8]
    n: int

    @classmethod
    def fit_margins(cls, terms: Terms[Self]) -> MarginFunction:
        n = terms[0][0].n
        weights = [weight for _, weight in terms]
        if len(terms) == 1 and weights[0] > 0:
            count = _count_bits(terms[0][0].bits)
            return partial(compute_binomial_margins, count, n, 100 * weights[0])
        if len(terms) == 2 and sum(weights) == 0:
            baseline, candidate = (s.bits for s, _ in sorted(terms, key=lambda term: term[1]))
            gained, lost = _count_bits(candidate & ~baseline), _count_bits(baseline & ~candidate)
            return partial(_compute_paired_margins, gained, lost, n, 100 * max(weights))
        total = np.zeros(n)
        for statistic, weight in terms:
            total += 100.0 * weight * np.unpackbits(statistic.bits, count=n)
        minimum = 100 * sum(weight for weight in weights if weight < 0)
        maximum = 100 * sum(weight for weight in weights if weight > 0)
        return fit_score_margins(total, 100, (minimum, maximum))


@dataclass(frozen=True)
class TransitionCounts:
    """How the correct predictions change between two models.

    Attributes:
        kept: The number of images that are correct before and after.
        lost: The number that are correct before only.
        gained: The number that are correct after only.
        forgotten: `lost` in percent of those correct before, or None if there are none.
        p_value: The exact two-sided McNemar test of `lost` against `gained`.
    """

    kept: int
    lost: int
    gained: int
    forgotten: Estimate | None
    p_value: float


def estimate_proportion(mask: ArrayLike) -> Estimate:
    """Estimate the percentage of true values, with the Clopper-Pearson interval.

    The paired difference of two proportions has Tango's score interval with a continuity
    correction, and the p-value of the exact McNemar test.

    Args:
        mask: Boolean array of shape (image_count,), such as `prediction == label`.

    Returns:
        The proportion in percent.

    Example:
        >>> round(estimate_proportion([True] * 8).low, 1)
        63.1
    """
    mask = np.asarray(mask)
    check_vectors(mask=mask)
    statistic = ProportionStatistic(np.packbits(mask.astype(bool)), len(mask))
    value = 100 * _count_bits(statistic.bits) / len(mask)
    return estimate_statistic(statistic, value, len(mask), PERCENT_BOUNDS)


def count_transitions(before: ArrayLike, after: ArrayLike) -> TransitionCounts:
    """Count the images that stay correct, become incorrect and become correct.

    Args:
        before: Boolean array of shape (image_count,): whether the first model is correct.
        after: The same for the second model, in the same order.

    Returns:
        The counts, with the forgetting rate and the McNemar test.
    """
    before, after = np.asarray(before, dtype=bool), np.asarray(after, dtype=bool)
    lost, gained = int(np.sum(before & ~after)), int(np.sum(~before & after))
    forgotten = estimate_proportion(~after[before]) if before.any() else None
    p_value = _compute_mcnemar_p_value(gained, lost)
    return TransitionCounts(int(np.sum(before & after)), lost, gained, forgotten, p_value)


def compute_binomial_margins(count: float, n: int, scale: float, z: float) -> tuple[float, float]:
    """Return the Clopper-Pearson margins of `scale * count / n`."""
    from scipy.special import betainccinv, betaincinv

    tail = compute_alpha(z) / 2
    low = float(betaincinv(count, n - count + 1, tail)) if count > 0 else 0
    high = float(betainccinv(count + 1, n - count, tail)) if count < n else 1
    return scale * (count / n - low), scale * (high - count / n)


def _compute_paired_margins(
    gained: int, lost: int, n: int, scale: float, z: float
) -> tuple[float, float]:
    difference = (gained - lost) / n
    low, high = _find_tango_limit(gained, lost, n, z), -_find_tango_limit(lost, gained, n, z)
    return scale * (difference - low), scale * (high - difference)


def _find_tango_limit(gained: int, lost: int, n: int, z: float) -> float:
    """Return the lower limit of `(gained - lost) / n` (Tango, 1998), continuity-corrected."""

    def is_rejected(difference: float) -> bool:
        spread = difference * (1 - difference)
        linear = (2 * n - gained + lost) * difference - gained - lost
        # The maximum-likelihood probability of a lost image, given this difference.
        lost_rate = (math.sqrt(max(linear**2 + 8 * n * lost * spread, 0)) - linear) / (4 * n)
        variance = max(n * (2 * lost_rate + spread), 0)
        return gained - lost - n * difference - 1 > z * math.sqrt(variance)

    limit = find_boundary(is_rejected, -1, (gained - lost) / n)
    # The score test approximates the exact test. Where they disagree about 0, the exact one holds.
    if gained > lost and _compute_mcnemar_p_value(gained, lost) < compute_alpha(z):
        return max(limit, SIGN_TOLERANCE)
    return min(limit, -SIGN_TOLERANCE)


def _compute_mcnemar_p_value(gained: int, lost: int) -> float:
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(gained, lost), gained + lost, 0.5)))


def _count_bits(bits: NDArray[np.uint8]) -> int:
    return int(np.bitwise_count(bits).sum())
