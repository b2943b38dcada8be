"""Statistics of a few summary values: seeds, models, published figures and p-values."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from paperlib.errors import PaperlibError
from paperlib.stats.estimates import (
    PERCENT_BOUNDS,
    Z_95,
    Bounds,
    Estimate,
    FloatArray,
    compute_alpha,
    create_estimate,
    scale_margins,
)
from paperlib.stats.proportions import compute_binomial_margins

MIN_RANK_COUNT = 4


def estimate_seed_mean(values: Sequence[float], bounds: Bounds = PERCENT_BOUNDS) -> Estimate:
    """Estimate the mean of a metric over training seeds, with Student's t interval.

    The interval does not cover the sampling of the test images.

    Args:
        values: One value for each seed. A single value gives NaN limits.
        bounds: The range of the metric.

    Returns:
        The mean. `n` counts the seeds.
    """
    n = len(values)
    if n == 0:
        raise PaperlibError("values is empty. Give one value for each seed.")
    standard_error = float(np.std(values, ddof=1)) / math.sqrt(n) if n > 1 else math.nan
    margins = partial(_compute_t_margins, standard_error, n - 1)
    return create_estimate(float(np.mean(values)), n, bounds, margins)


def estimate_spearman(x: ArrayLike, y: ArrayLike) -> Estimate | None:
    """Estimate Spearman's rank correlation, with the interval of Bonett and Wright (2000).

    Args:
        x: Array of shape (point_count,). Tied values get their mean rank.
        y: Array of shape (point_count,).

    Returns:
        The correlation in [-1, 1], or None for fewer than MIN_RANK_COUNT points or a constant side.
    """
    x_ranks, y_ranks = _compute_centered_ranks(x), _compute_centered_ranks(y)
    n = len(x_ranks)
    if n < MIN_RANK_COUNT or not (x_ranks.any() and y_ranks.any()):
        return None
    rho = float(x_ranks @ y_ranks / np.sqrt((x_ranks @ x_ranks) * (y_ranks @ y_ranks)))
    return create_estimate(rho, n, (-1, 1), partial(_compute_spearman_margins, rho, n))


def estimate_published(metric: str, value: float, *sizes: int) -> Estimate:
    """Attach an interval to a published percentage, from its sample size alone.

    Args:
        metric: "accuracy" gets the Clopper-Pearson interval and "auroc" that of Hanley and
            McNeil (1982). Any other metric gets NaN limits.
        value: The published value in percent.
        *sizes: The number of images, or the numbers of inliers and outliers.

    Returns:
        An estimate for `compute_unpaired_difference`.
    """
    fraction = value / 100
    margins = partial(scale_margins, math.nan, math.nan)
    if metric == "accuracy":
        margins = partial(compute_binomial_margins, fraction * sizes[0], sizes[0], 100)
    elif metric == "auroc":
        covariances = sorted([(1 - fraction) / (2 - fraction), fraction / (1 + fraction)])
        # The larger group gets the larger covariance, which is the conservative assignment.
        factor = 1 + (min(sizes) - 1) * covariances[0] + (max(sizes) - 1) * covariances[1]
        margin = 100 * Z_95 * math.sqrt(fraction * (1 - fraction) * factor / math.prod(sizes))
        margins = partial(scale_margins, margin, margin)
    return create_estimate(value, sum(sizes), PERCENT_BOUNDS, margins)


def adjust_holm(p_values: ArrayLike) -> FloatArray:
    """Adjust p-values by Holm's step-down method, which controls the family-wise error rate.

    Args:
        p_values: Array of shape (test_count,). A NaN stays NaN and is not counted as a test.

    Returns:
        Adjusted p-values in the same order.

    Example:
        >>> adjust_holm([0.01, 0.04, 0.03]).tolist()
        [0.03, 0.06, 0.06]
    """
    adjusted = np.array(p_values, dtype=np.float64)
    test_count = np.count_nonzero(~np.isnan(adjusted))
    order = np.argsort(adjusted)[:test_count]
    scaled = adjusted[order] * np.arange(test_count, 0, -1)
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return adjusted


def _compute_t_margins(standard_error: float, degrees: int, z: float) -> tuple[float, float]:
    from scipy.special import stdtrit

    margin = -float(stdtrit(degrees, compute_alpha(z) / 2)) * standard_error
    return margin, margin


def _compute_spearman_margins(rho: float, n: int, z: float) -> tuple[float, float]:
    # A perfect order would give a zero width, so it counts as half an adjacent swap less.
    max_rho = 1 - 6 / (n**3 - n)
    center = math.atanh(min(max(rho, -max_rho), max_rho))
    margin = z * math.sqrt((1 + rho**2 / 2) / (n - 3))
    return rho - math.tanh(center - margin), math.tanh(center + margin) - rho


def _compute_centered_ranks(values: ArrayLike) -> FloatArray:
    """Return the number of values below each value minus the number above it."""
    values = np.asarray(values, dtype=np.float64)
    ordered = np.sort(values)
    above = len(values) - np.searchsorted(ordered, values, "right")
    return np.asarray(np.searchsorted(ordered, values, "left") - above, dtype=np.float64)
