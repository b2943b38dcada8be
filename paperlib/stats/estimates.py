"""The `Estimate` type, and differences and averages of estimates.

An estimate is a weighted sum of `Statistic` objects of one class. That class supplies the
interval method, so no caller selects one.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from statistics import NormalDist
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from paperlib.errors import PaperlibError, UnpairedError

type FloatArray = NDArray[np.float64]
type Bounds = tuple[float, float]
# Maps a standard normal quantile z to the distances (value - low, high - value).
type MarginFunction = Callable[[float], tuple[float, float]]
type Terms[S] = Sequence[tuple[S, float]]

Z_95 = NormalDist().inv_cdf(0.975)
MAX_Z = 37.0  # the normal tail probability underflows beyond this
PERCENT_BOUNDS = (0.0, 100.0)
UNBOUNDED = (-math.inf, math.inf)


class Statistic(ABC):
    """The data that the interval of one metric on one dataset needs."""

    @classmethod
    @abstractmethod
    def fit_margins(cls, terms: Terms[Self]) -> MarginFunction:
        """Return the picklable margin function of a weighted sum of statistics."""


@dataclass(frozen=True)
class Estimate:
    """A metric with its confidence interval.

    Attributes:
        value: The point estimate.
        low: The lower confidence limit, at 95% unless the estimate comes from `at_level`.
        high: The upper confidence limit.
        n: The sample size: images, or else seeds or models.
        bounds: The range of the metric, which no limit exceeds.
    """

    value: float
    low: float
    high: float
    n: int
    bounds: Bounds = field(default=UNBOUNDED, repr=False, compare=False)
    margins: MarginFunction | None = field(default=None, repr=False, compare=False)
    terms: Terms[Statistic] | None = field(default=None, repr=False, compare=False)

    def at_level(self, confidence_level: float) -> "Estimate":
        """Return this estimate with its interval at another confidence level.

        Args:
            confidence_level: A fraction in (0, 1). The Bonferroni correction for k comparisons
                is `1 - 0.05 / k`.

        Returns:
            A copy with new `low` and `high`.
        """
        if not 0 < confidence_level < 1:
            raise PaperlibError(
                f"confidence_level is {confidence_level!r}. Give a fraction between 0 and 1, "
                "such as 0.95."
            )
        low, high = self._compute_limits(-NormalDist().inv_cdf((1 - confidence_level) / 2))
        return replace(self, low=low, high=high, margins=self._get_margin_function())

    @cached_property
    def p_value(self) -> float:
        """The two-sided p-value against 0: the smallest alpha whose interval excludes 0."""

        def excludes_zero(z: float) -> bool:
            low, high = self._compute_limits(z)
            return low > 0 or high < 0

        if math.isnan(self.low) or math.isnan(self.high):
            return math.nan
        p_value = compute_alpha(find_boundary(excludes_zero, 0, MAX_Z))
        return float(f"{p_value:.10g}")  # the later digits are bisection error

    def _get_margin_function(self) -> MarginFunction:
        return self.margins or partial(scale_margins, self.value - self.low, self.high - self.value)

    def _compute_limits(self, z: float) -> tuple[float, float]:
        below, above = self._get_margin_function()(z)
        low = max(self.value - below, self.bounds[0])
        high = min(self.value + above, self.bounds[1])
        return float(min(low, self.value)), float(max(high, self.value))


@dataclass(frozen=True)
class CurveEstimate:
    """A curve with pointwise 95% confidence intervals. Each array has shape (point_count,)."""

    x: FloatArray
    value: FloatArray
    low: FloatArray
    high: FloatArray


def compute_paired_difference(candidate: Estimate, baseline: Estimate) -> Estimate:
    """Estimate `candidate - baseline` for one metric on the same images in the same order.

    Args:
        candidate: An estimate, an average or a difference.
        baseline: The same for the other side. Two differences give a difference of differences.

    Returns:
        The difference. Its `p_value` tests the hypothesis that both sides are equal.

    Raises:
        UnpairedError: If the sample sizes differ.
    """
    return combine_estimates([candidate, baseline], [1, -1])


def compute_unpaired_difference(candidate: Estimate, baseline: Estimate) -> Estimate:
    """Estimate `candidate - baseline` for independent samples, by Newcombe's (1998) method.

    Args:
        candidate: Any estimate.
        baseline: An estimate from other images.

    Returns:
        The difference, with the smaller of the two sample sizes as `n`.
    """
    return create_estimate(
        candidate.value - baseline.value,
        min(candidate.n, baseline.n),
        _combine_bounds([candidate, baseline], [1, -1], 0),
        partial(_compute_unpaired_margins, candidate, baseline),
    )


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Estimate the mean of one metric over versions of the same images, such as corruptions.

    Args:
        estimates: Estimates whose rows are the same images in the same order.

    Returns:
        The mean. Its interval treats the versions of one image as one observation.
    """
    return combine_estimates(estimates, [1 / len(estimates) for _ in estimates])


def combine_estimates(
    estimates: Sequence[Estimate], weights: Sequence[float], offset: float = 0.0
) -> Estimate:
    """Estimate `offset + sum(weight * estimate)`, such as the mean corruption error (mCE).

    Args:
        estimates: Estimates of one metric whose rows are the same images in the same order.
        weights: One weight for each estimate. They are not normalized.
        offset: A constant to add.

    Returns:
        The weighted sum.

    Raises:
        UnpairedError: If the sample sizes differ.
    """
    sizes = sorted({estimate.n for estimate in estimates})
    if not sizes:
        raise ValueError("estimates is empty. Give at least one estimate.")
    if len(sizes) > 1:
        raise UnpairedError(f"Sample size mismatch: n is {sizes}. Use the same images for all.")
    merged: dict[Statistic, float] = {}
    for estimate, weight in zip(estimates, weights, strict=True):
        if estimate.terms is None:
            raise ValueError(f"{estimate} has no per-image data. Use an unpaired difference.")
        for statistic, factor in estimate.terms:
            merged[statistic] = merged.get(statistic, 0) + weight * factor
    if len({type(statistic) for statistic in merged}) > 1:
        raise ValueError("estimates mixes metrics with different interval methods.")
    terms = [(statistic, weight) for statistic, weight in merged.items() if weight != 0]
    margins = terms[0][0].fit_margins(terms) if terms else partial(scale_margins, 0, 0)
    value = offset + sum(w * e.value for e, w in zip(estimates, weights, strict=True))
    bounds = _combine_bounds(estimates, weights, offset)
    value = min(max(value, bounds[0]), bounds[1])  # against rounding error
    return create_estimate(value, sizes[0], bounds, margins, terms)


def create_estimate(
    value: float,
    n: int,
    bounds: Bounds,
    margins: MarginFunction,
    terms: Terms[Statistic] | None = None,
) -> Estimate:
    """Return the estimate with the 95% interval of a margin function."""
    return Estimate(float(value), value, value, int(n), bounds, margins, terms).at_level(0.95)


def estimate_statistic(statistic: Statistic, value: float, n: int, bounds: Bounds) -> Estimate:
    """Return the estimate of one statistic, which can be paired and averaged."""
    terms = [(statistic, 1.0)]
    return create_estimate(value, n, bounds, statistic.fit_margins(terms), terms)


def scale_margins(below: float, above: float, z: float) -> tuple[float, float]:
    """Convert 95% margins to the quantile `z`, as for a normal distribution."""
    return below * z / Z_95, above * z / Z_95


def compute_alpha(z: float) -> float:
    """Return the two-sided normal tail probability of `z`."""
    return math.erfc(z / math.sqrt(2))


def find_boundary(predicate: Callable[[float], bool], start: float, stop: float) -> float:
    """Bisect for the point where `predicate` turns false. scipy.optimize is slow to import."""
    for _ in range(48):
        middle = (start + stop) / 2
        if predicate(middle):
            start = middle
        else:
            stop = middle
    return start


def check_vectors(**vectors: NDArray[Any]) -> None:
    """Raise unless the named arrays are one-dimensional, equally long, non-empty and NaN-free."""
    shapes = {name: vector.shape for name, vector in vectors.items()}
    for name, vector in vectors.items():
        if vector.ndim != 1 or not vector.size or len(set(shapes.values())) > 1:
            raise PaperlibError(f"Expected one value for each of 1 or more images, got {shapes}.")
        if np.isnan(vector).any():
            raise PaperlibError(
                f"{name} is NaN in row {np.isnan(vector).argmax()}. Remove or recompute that row."
            )


def _combine_bounds(
    estimates: Sequence[Estimate], weights: Sequence[float], offset: float
) -> Bounds:
    pairs = zip(estimates, weights, strict=True)
    scaled = [sorted([w * e.bounds[0], w * e.bounds[1]]) for e, w in pairs if w != 0]
    # Rounding keeps the mean of 75 upper bounds of 100 at 100.
    low = round(offset + sum(bounds[0] for bounds in scaled), 9)
    high = round(offset + sum(bounds[1] for bounds in scaled), 9)
    return low, high


def _compute_unpaired_margins(
    candidate: Estimate, baseline: Estimate, z: float
) -> tuple[float, float]:
    candidate_low, candidate_high = candidate._compute_limits(z)
    baseline_low, baseline_high = baseline._compute_limits(z)
    below = math.hypot(candidate.value - candidate_low, baseline_high - baseline.value)
    above = math.hypot(candidate_high - candidate.value, baseline.value - baseline_low)
    return below, above
