"""Means and medians of per-image values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paperlib.stats import bootstrap
from paperlib.stats.bootstrap import RESAMPLE_COUNT
from paperlib.stats.estimates import (
    UNBOUNDED,
    Bounds,
    Estimate,
    FloatArray,
    MarginFunction,
    Statistic,
    Terms,
    check_vectors,
    estimate_statistic,
)

MAX_LOG_ODDS = 50.0  # a declared confidence of 1 has infinite log-odds


@dataclass(frozen=True)
class ScoreMargins:
    """Wilson's score interval, generalized to the mean of any values.

    A candidate mean is tested with the variance that the sample would have if enough extreme
    values were mixed in to reach it. The interval therefore allows for a rare error that the
    sample lacks. No margin is shorter than the normal one.

    Attributes:
        deviations: The distance from the mean to the extreme value below it and above it.
    """

    variance: float
    deviations: tuple[float, float]
    n: int

    def __call__(self, z: float) -> tuple[float, float]:
        below, above = (self._compute_margin(deviation, z) for deviation in self.deviations)
        return below, above

    def _compute_margin(self, deviation: float, z: float) -> float:
        normal_margin = z * math.sqrt(self.variance / max(self.n - 1, 1))
        if deviation <= 0:
            return normal_margin
        # Solve n * margin**2 = z**2 * (1 - margin / deviation) * (variance + margin * deviation).
        quadratic = self.n + z**2
        linear = z**2 * (deviation - self.variance / deviation)
        root = math.sqrt(linear**2 + 4 * quadratic * z**2 * self.variance)
        return max((linear + root) / (2 * quadratic), normal_margin)


@dataclass(frozen=True, eq=False)
class MeanStatistic(Statistic):
    """A mean over images.

    Attributes:
        values: One value for each image.
        value_range: The values that one image can take.
        log_odds: The model's log-odds, which show how similar two models are.
        error_cost: Maps log-odds to the change in an image's value if it were misclassified.
    """

    values: NDArray[Any]
    value_range: Bounds = UNBOUNDED
    log_odds: NDArray[Any] | None = None
    error_cost: Callable[[FloatArray], FloatArray] = np.zeros_like

    @classmethod
    def fit_margins(cls, terms: Terms[Self]) -> MarginFunction:
        total, shared_costs = np.zeros((2, len(terms[0][0].values)))
        errors = []
        minimum = maximum = 0.0
        for statistic, weight in terms:
            with np.errstate(invalid="ignore"):  # two infinite losses have no difference
                total += weight * statistic.values.astype(np.float64)
            minimum += min(weight * bound for bound in statistic.value_range)
            maximum += max(weight * bound for bound in statistic.value_range)
            if statistic.log_odds is not None:
                costs = statistic.error_cost(clip_log_odds(statistic.log_odds))
                shared_costs += weight * costs
                errors.append((statistic.log_odds, weight * _compute_root_mean_square(costs)))
        # An error that all models make still costs each a different amount, most on rare images.
        error_size = max(compute_error_size(errors), float(np.percentile(np.abs(shared_costs), 99)))
        return fit_score_margins(total, error_size, (minimum, maximum))


def estimate_mean(values: ArrayLike) -> Estimate:
    """Estimate the mean of per-image values, with a score interval that allows for skew.

    Args:
        values: Array of shape (image_count,).

    Returns:
        The mean, in the unit of `values`.
    """
    values = np.asarray(values)
    check_vectors(values=values)
    mean = float(values.mean(dtype=np.float64))
    return estimate_statistic(MeanStatistic(values), mean, len(values), UNBOUNDED)


def estimate_median(values: ArrayLike, *, resample_count: int = RESAMPLE_COUNT) -> Estimate:
    """Estimate the median of per-image values, with a percentile bootstrap interval.

    Args:
        values: Array of shape (image_count,).
        resample_count: The number of bootstrap resamples.

    Returns:
        The median, in the unit of `values`.
    """
    values = np.asarray(values)
    medians = _resample_medians(values, resample_count)
    return bootstrap.estimate_percentile(medians[0], medians[1:], len(values), UNBOUNDED)


def estimate_median_ratio(
    candidate_values: ArrayLike,
    baseline_values: ArrayLike,
    *,
    resample_count: int = RESAMPLE_COUNT,
) -> Estimate:
    """Estimate the ratio of two medians on the same images, with a paired bootstrap interval.

    Args:
        candidate_values: The numerator's positive values, of shape (image_count,).
        baseline_values: The denominator's positive values, in the same order.
        resample_count: The number of bootstrap resamples.

    Returns:
        `median(candidate_values) / median(baseline_values)`.
    """
    candidate, baseline = np.asarray(candidate_values), np.asarray(baseline_values)
    check_vectors(candidate_values=candidate, baseline_values=baseline)
    ratios = _resample_medians(candidate, resample_count)
    ratios /= _resample_medians(baseline, resample_count)
    return bootstrap.estimate_percentile(ratios[0], ratios[1:], len(candidate), (0, math.inf))


def fit_score_margins(
    values: FloatArray, error_size: float, value_range: Bounds = UNBOUNDED
) -> ScoreMargins:
    """Return the margins of a mean, allowing for an unobserved value `error_size` away from it."""
    if not np.isfinite(values).all():  # the NLL of a label with probability 0
        return ScoreMargins(0, (0, 0), len(values))
    mean = float(values.mean())
    below = max(mean - values.min(), min(error_size, mean - value_range[0]))
    above = max(values.max() - mean, min(error_size, value_range[1] - mean))
    return ScoreMargins(float(values.var()), (float(below), float(above)), len(values))


def compute_error_size(errors: Sequence[tuple[NDArray[Any], float]]) -> float:
    """Return the size of an unobserved error in a weighted sum over models.

    Each item of `errors` holds one model's scores and the signed size of its error. Errors are
    taken to correlate as the scores do, so they cancel in the difference of two similar models.
    """
    if len(errors) <= 1:
        return sum(abs(size) for _, size in errors)
    total = np.zeros(len(errors[0][0]))
    for scores, size in errors:
        clipped = clip_log_odds(scores)
        if np.ptp(clipped) == 0:
            total += size
        else:
            total += size * (clipped - clipped.mean()) / clipped.std()
    return _compute_root_mean_square(total)


def clip_log_odds(log_odds: NDArray[Any]) -> FloatArray:
    """Return finite log-odds in float64."""
    return np.clip(log_odds.astype(np.float64), -MAX_LOG_ODDS, MAX_LOG_ODDS)


def _compute_root_mean_square(values: FloatArray) -> float:
    return math.sqrt(np.mean(values**2))


def _resample_medians(values: NDArray[Any], resample_count: int) -> FloatArray:
    check_vectors(values=values)
    order, n = np.argsort(values), len(values)

    def compute_medians(weights: bootstrap.Weights) -> FloatArray:
        counts = bootstrap.CumulativeCounts(weights, order)
        middle = [counts.find_index(rank) for rank in ((n - 1) // 2, n // 2)]
        medians: FloatArray = values[order[middle]].mean(axis=0, dtype=np.float64)
        return medians

    weights = bootstrap.generate_bootstrap_weights([n], resample_count)
    return bootstrap.map_resamples(compute_medians, weights)
