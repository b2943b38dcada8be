"""Expected calibration error (ECE), its confidence interval and its noise floor, in percent."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paperlib.errors import PaperlibError
from paperlib.stats import bootstrap
from paperlib.stats.bootstrap import IndexArray
from paperlib.stats.estimates import (
    PERCENT_BOUNDS,
    CurveEstimate,
    Estimate,
    FloatArray,
    MarginFunction,
    Statistic,
    Terms,
    check_vectors,
    estimate_statistic,
)
from paperlib.stats.means import ScoreMargins, clip_log_odds, compute_error_size, fit_score_margins
from paperlib.stats.proportions import estimate_proportion
from paperlib.stats.scores import (
    Columns,
    get_confidence,
    get_correctness,
    iterate_row_blocks,
    iterate_slices,
)

DEFAULT_BINS = 15
MIN_BIN_SIZE = 10  # of a point in a reliability diagram
SIGNIFICANT_Z = 2.5  # a gap of more standard errors than this has a known sign
FLOOR_SEED = 2021
FLOOR_SIMULATION_COUNT = 400
FLOOR_BATCH_SIZE = 16
MAX_CACHED_FLOOR_IMAGES = 50_000  # 160 MB of uniform samples


class CalibrationStatistic(Statistic):
    """The ECE as the mean of `sign[bin] * (confidence - correctness)` over images.

    With the observed sign of each bin's gap this is the ECE, which overestimates the true error.
    With any signs that noise did not select it underestimates it. An upper limit therefore uses
    the observed signs, and a lower limit uses only signs that are statistically significant.
    Statistics of equal predictions compare equal, so they cancel in a difference.
    """

    def __init__(self, columns: Columns, bins: int, adaptive: bool) -> None:
        # References to the caller's arrays: a mean over 75 corruptions then copies none.
        names = [name for name in ("log_odds", "confidence") if name in columns]
        self.columns = {name: np.asarray(columns[name]) for name in names}
        confidence, is_correct = _check_inputs(get_confidence(columns), get_correctness(columns))
        self.n = len(confidence)
        self._correct_bits = np.packbits(is_correct)
        self._edges = _compute_edges(confidence, bins, adaptive)
        content = confidence.tobytes() + self._correct_bits.tobytes() + self._edges.tobytes()
        self._digest = hashlib.sha256(content).digest()

        indexes, residuals = self.compute_residuals()
        gaps = np.bincount(indexes, residuals, bins)
        # A bin without an error has almost no sample variance, so the binomial one is a minimum.
        variances = np.maximum(
            np.bincount(indexes, residuals**2, bins),
            np.bincount(indexes, 100**2 * confidence * (1 - confidence), bins),
        )
        is_significant = np.abs(gaps) > SIGNIFICANT_Z * np.sqrt(variances)
        self.has_direction = bool(abs(gaps.sum()) > SIGNIFICANT_Z * np.sqrt(variances.sum()))
        direction = np.sign(gaps.sum()) if self.has_direction else 0
        significant_signs = np.where(is_significant, np.sign(gaps), direction)
        self.likely_signs = significant_signs if self.has_direction else np.where(gaps < 0, -1, 1)
        self.value = float(np.abs(gaps).sum() / self.n)
        # The bias is also at most the expected absolute noise of the bins whose sign is unknown.
        noise = math.sqrt(2 / math.pi) * np.sqrt(variances[~is_significant]).sum()
        excess = (np.sign(gaps) - significant_signs) @ gaps
        self.max_bias = float(min(excess, noise) / self.n)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CalibrationStatistic) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def compute_residuals(self) -> tuple[IndexArray, FloatArray]:
        """Return each image's bin index, and its confidence minus its correctness in percent."""
        confidence = get_confidence(self.columns)
        is_correct = np.unpackbits(self._correct_bits, count=self.n)
        return np.searchsorted(self._edges, confidence), 100 * (confidence - is_correct)

    @classmethod
    def fit_margins(cls, terms: Terms[Self]) -> MarginFunction:
        contributions = np.zeros(terms[0][0].n)
        for statistic, weight in terms:
            indexes, residuals = statistic.compute_residuals()
            contributions += weight * statistic.likely_signs[indexes] * residuals
        error_size = _compute_error_size(terms)
        if not all(statistic.has_direction for statistic, _ in terms):
            # An error that two models share cancels only if their gaps have the same sign.
            error_size = 100 * sum(abs(weight) for _, weight in terms)
        return _CalibrationMargins(
            value=sum(weight * statistic.value for statistic, weight in terms),
            bias_below=sum(w * statistic.max_bias for statistic, w in terms if w > 0),
            bias_above=sum(-w * statistic.max_bias for statistic, w in terms if w < 0),
            noise=fit_score_margins(contributions, error_size),
            distance=_estimate_distance(terms),
        )


@dataclass(frozen=True)
class _CalibrationMargins:
    value: float
    bias_below: float
    bias_above: float
    noise: ScoreMargins
    distance: tuple[float, ScoreMargins] | None

    def __call__(self, z: float) -> tuple[float, float]:
        noise_below, noise_above = self.noise(z)
        below, above = self.bias_below + noise_below, self.bias_above + noise_above
        if self.distance is None:
            return below, above
        distance, distance_margins = self.distance
        max_difference = distance + distance_margins(z)[1]
        return min(below, max_difference + self.value), min(above, max_difference - self.value)


def assign_bins(
    confidence: ArrayLike, bins: int = DEFAULT_BINS, adaptive: bool = False
) -> IndexArray:
    """Assign each confidence to a bin. Bins are closed on the right, so ties share a bin.

    Args:
        confidence: Top-class probabilities in [0, 1], of shape (image_count,).
        bins: The number of bins.
        adaptive: Whether the bins have about equal counts (AdaECE) or equal widths (ECE).

    Returns:
        Bin indexes in `range(bins)`, of shape (image_count,).
    """
    confidence = np.asarray(confidence, dtype=np.float64)
    return np.searchsorted(_compute_edges(confidence, bins, adaptive), confidence)


def compute_ece(
    confidence: ArrayLike, is_correct: ArrayLike, bins: int = DEFAULT_BINS, adaptive: bool = False
) -> float:
    """Compute the expected calibration error: the bins' mean `abs(accuracy - confidence)`.

    Args:
        confidence: Top-class probabilities in [0, 1], of shape (image_count,).
        is_correct: Whether each prediction is correct, of shape (image_count,).
        bins: The number of bins. Each is weighted by its number of images.
        adaptive: Whether the bins have about equal counts (AdaECE) or equal widths (ECE).

    Returns:
        The error in percent.

    Example:
        >>> round(compute_ece([1, 0.96, 0.96, 0.96], [0, 1, 1, 1]), 6)
        22.0
    """
    confidence, is_correct = _check_inputs(confidence, is_correct)
    gaps = np.bincount(assign_bins(confidence, bins, adaptive), is_correct - confidence)
    return float(np.abs(gaps).sum() * (100 / len(confidence)))


def estimate_ece(columns: Columns, bins: int = DEFAULT_BINS, adaptive: bool = False) -> Estimate:
    """Estimate the expected calibration error, with an interval that allows for its bias.

    Args:
        columns: Per-image `label`, `prediction` and `log_odds`, and optionally `confidence`.
        bins: The number of bins.
        adaptive: Whether the bins have about equal counts (AdaECE) or equal widths (ECE).

    Returns:
        The error in percent.
    """
    statistic = CalibrationStatistic(columns, bins, adaptive)
    return estimate_statistic(statistic, statistic.value, statistic.n, PERCENT_BOUNDS)


def estimate_noise_floor(
    columns: Columns, bins: int = DEFAULT_BINS, adaptive: bool = False
) -> Estimate:
    """Simulate the ECE of a perfectly calibrated model that has the same confidences.

    Args:
        columns: Per-image `log_odds`, and optionally `confidence`.
        bins: The number of bins.
        adaptive: Whether the bins have about equal counts (AdaECE) or equal widths (ECE).

    Returns:
        The mean error of 400 seeded simulations in percent, with their central 95% as interval.
    """
    confidence = get_confidence(columns)
    check_vectors(confidence=confidence)
    n, indexes = len(confidence), assign_bins(confidence, bins, adaptive)
    batches: Iterable[FloatArray] = _generate_uniform_samples(n, FLOOR_BATCH_SIZE)
    if n <= MAX_CACHED_FLOOR_IMAGES:
        batches = [_get_cached_uniform_samples(n)]
    members = [np.flatnonzero(indexes == index) for index in np.unique(indexes)]
    errors = np.concatenate(list(map(partial(_simulate_errors, confidence, members), batches)))
    return bootstrap.estimate_percentile(float(errors.mean()), errors, n, PERCENT_BOUNDS)


def compute_reliability_curve(
    confidence: ArrayLike, is_correct: ArrayLike, bins: int = DEFAULT_BINS, adaptive: bool = False
) -> CurveEstimate:
    """Compute a reliability diagram, for the bins with at least MIN_BIN_SIZE images.

    Args:
        confidence: Top-class probabilities in [0, 1], of shape (image_count,).
        is_correct: Whether each prediction is correct, of shape (image_count,).
        bins: The number of bins.
        adaptive: Whether the bins have about equal counts or equal widths.

    Returns:
        Accuracy, with Clopper-Pearson intervals, against mean confidence. Both are in percent.
    """
    confidence, is_correct = _check_inputs(confidence, is_correct)
    indexes = assign_bins(confidence, bins, adaptive)
    points = []
    for index in np.flatnonzero(np.bincount(indexes) >= MIN_BIN_SIZE):
        accuracy = estimate_proportion(is_correct[indexes == index])
        mean_confidence = 100 * confidence[indexes == index].mean()
        points.append([mean_confidence, accuracy.value, accuracy.low, accuracy.high])
    return CurveEstimate(*np.reshape(points, (-1, 4)).T)


def _check_inputs(confidence: ArrayLike, is_correct: ArrayLike) -> tuple[FloatArray, NDArray[Any]]:
    confidence, is_correct = np.asarray(confidence, dtype=np.float64), np.asarray(is_correct)
    check_vectors(confidence=confidence, is_correct=is_correct)
    if confidence.min() < 0 or confidence.max() > 1:
        raise PaperlibError(
            f"confidence ranges from {confidence.min():g} to {confidence.max():g}. "
            "Give probabilities between 0 and 1."
        )
    return confidence, is_correct.astype(bool)


def _compute_edges(confidence: FloatArray, bins: int, adaptive: bool) -> FloatArray:
    if not isinstance(bins, int | np.integer) or bins < 1:
        raise PaperlibError(f"bins is {bins!r}. Give a positive integer.")
    n, inner = len(confidence), np.arange(1, bins)
    if adaptive:
        return np.asarray(np.interp(inner * n / bins, np.arange(n), np.sort(confidence)))
    return inner / bins


def _compute_error_size(terms: Terms[CalibrationStatistic]) -> float:
    return compute_error_size([(s.columns["log_odds"], 100 * weight) for s, weight in terms])


def _estimate_distance(terms: Terms[CalibrationStatistic]) -> tuple[float, ScoreMargins] | None:
    """Estimate a bound on the absolute ECE difference, or return None if `terms` is no difference.

    With fixed bins, the triangle inequality gives the mean absolute difference of the residuals.
    An image that changes bins matters only where the true gap changes sign, and there a smooth
    gap is within half a bin width of 0. The bound vanishes as the two sides converge.
    """
    candidates = [(statistic, weight) for statistic, weight in terms if weight > 0]
    baselines = [(statistic, -weight) for statistic, weight in terms if weight < 0]
    if [weight for _, weight in candidates] != [weight for _, weight in baselines]:
        return None
    total = np.zeros(terms[0][0].n)
    log_odds_distance = 0.0
    for (candidate, weight), (baseline, _) in zip(candidates, baselines, strict=True):
        bin_width = 100 / len(candidate.likely_signs)
        candidate_indexes, candidate_residuals = candidate.compute_residuals()
        baseline_indexes, baseline_residuals = baseline.compute_residuals()
        total += weight * np.abs(candidate_residuals - baseline_residuals)
        total += weight * bin_width * (candidate_indexes != baseline_indexes)
        log_odds = [clip_log_odds(side.columns["log_odds"]) for side in (candidate, baseline)]
        log_odds_distance += weight * float(np.abs(log_odds[0] - log_odds[1]).mean())
    # An unobserved image of confidence 50% would differ by 25 points for each unit of log-odds.
    error_size = max(_compute_error_size(terms), min(25 * log_odds_distance, 100))
    return float(total.mean()), fit_score_margins(total, error_size)


def _simulate_errors(
    confidence: FloatArray, members: list[IndexArray], uniform_samples: FloatArray
) -> FloatArray:
    """Return each simulation's ECE. An image is correct if its sample is below its confidence."""
    errors = np.zeros(uniform_samples.shape[1])
    for rows in members:
        correct_counts = np.zeros(len(errors))
        for block in iterate_row_blocks(len(rows), len(errors)):
            is_correct = uniform_samples.take(rows[block], axis=0) < confidence[rows[block], None]
            correct_counts += is_correct.view(np.uint8).sum(axis=0, dtype=np.uint16)
        errors += np.abs(correct_counts - confidence[rows].sum())
    return errors * (100 / len(confidence))


def _generate_uniform_samples(n: int, batch_size: int) -> Iterator[FloatArray]:
    """Yield uniform samples in [0, 1) of shape (n, batch_size), one column per simulation."""
    generator = np.random.default_rng(FLOOR_SEED)
    for batch in iterate_slices(FLOOR_SIMULATION_COUNT, batch_size):
        yield generator.random((batch.stop - batch.start, n)).T.copy()


@lru_cache(maxsize=4)
def _get_cached_uniform_samples(n: int) -> FloatArray:
    samples = np.empty((n, FLOOR_SIMULATION_COUNT))
    batches = iterate_slices(FLOOR_SIMULATION_COUNT, FLOOR_BATCH_SIZE)
    for batch, block in zip(batches, _generate_uniform_samples(n, FLOOR_BATCH_SIZE), strict=True):
        samples[:, batch] = block
    return samples
