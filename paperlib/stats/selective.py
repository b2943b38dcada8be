"""Selective prediction: the error rate (risk) of the most confident predictions, in percent."""

import numpy as np
from numpy.typing import ArrayLike

from paperlib.stats import bootstrap, ranking
from paperlib.stats.bootstrap import RESAMPLE_COUNT, CumulativeCounts, Weights
from paperlib.stats.estimates import CurveEstimate, Estimate, FloatArray, check_vectors
from paperlib.stats.scores import iterate_row_blocks

COVERAGES = np.linspace(0.05, 1, 39)


class _Selection:
    """Predictions sorted from the highest score. Tied predictions share their errors evenly."""

    def __init__(self, scores: ArrayLike, is_correct: ArrayLike) -> None:
        self.scores = np.asarray(scores, dtype=np.float64)
        check_vectors(scores=self.scores, is_correct=np.asarray(is_correct))
        self.n = len(self.scores)
        self._order = np.argsort(-self.scores)
        keys, is_error = -self.scores[self._order], ~np.asarray(is_correct, bool)[self._order]
        self._error_order = self._order[is_error]
        # The error count is linear in the rank between these knots.
        ends = [np.searchsorted(keys, keys[is_error], side) for side in ("left", "right")]
        self._knots = np.unique(np.concatenate([[0, self.n], *ends]))
        self._error_knots = np.searchsorted(np.flatnonzero(is_error), self._knots)
        # An error at rank r adds 1 / k to the risk of the first k, for every k from r on.
        costs = np.cumsum(1 / np.arange(self.n, 0, -1))[::-1]
        self._cumulative_costs = np.concatenate([[0], np.cumsum(costs)])

    def compute_areas(self, weights: Weights) -> FloatArray:
        images = CumulativeCounts(weights, self._order)
        errors = CumulativeCounts(weights, self._error_order)
        total = np.zeros(weights.shape[1])
        for block in iterate_row_blocks(len(self._knots) - 1, len(total)):
            rows = slice(block.start, block.stop + 1)
            accepted = images.sum_first(self._knots[rows])
            mean_costs = np.diff(self._cumulative_costs.take(accepted), axis=0)
            mean_costs /= np.maximum(np.diff(accepted, axis=0), 1)
            error_counts = np.diff(errors.sum_first(self._error_knots[rows]), axis=0)
            total += np.einsum("ij,ij->j", error_counts, mean_costs)
        return total * (100 / self.n)

    def compute_risks(self, weights: Weights) -> FloatArray:
        accepted = CumulativeCounts(weights, self._order).sum_first(self._knots)
        errors = CumulativeCounts(weights, self._error_order).sum_first(self._error_knots)
        sizes = COVERAGES * self.n
        counts = [np.interp(sizes, *pair) for pair in zip(accepted.T, errors.T, strict=True)]
        return np.asarray(100 * np.array(counts) / sizes)


def estimate_aurc(
    scores: ArrayLike, is_correct: ArrayLike, *, resample_count: int = RESAMPLE_COUNT
) -> Estimate:
    """Estimate the area under the risk-coverage curve (AURC).

    It is the mean, over k from 1 to image_count, of the error rate of the k highest scores. The
    interval uses the bootstrap variance on the logit scale.

    Args:
        scores: Confidence scores, such as log-odds, of shape (image_count,).
        is_correct: Whether each prediction is correct, of shape (image_count,).
        resample_count: The number of bootstrap resamples.

    Returns:
        The area in percent.
    """
    selection = _Selection(scores, is_correct)
    weights = bootstrap.generate_bootstrap_weights([selection.n], resample_count)
    areas = bootstrap.map_resamples(selection.compute_areas, weights)
    ranks = ranking.compute_rank_fractions(selection.scores)
    deviations = ranking.compute_deviations(areas[1:])
    return ranking.estimate_with_logit_interval(areas[0], deviations, ranks, selection.n)


def compute_risk_coverage_curve(
    scores: ArrayLike, is_correct: ArrayLike, *, resample_count: int = RESAMPLE_COUNT
) -> CurveEstimate:
    """Compute the risk-coverage curve with a pointwise bootstrap band.

    Args:
        scores: Confidence scores, such as log-odds, of shape (image_count,).
        is_correct: Whether each prediction is correct, of shape (image_count,).
        resample_count: The number of bootstrap resamples.

    Returns:
        The error rate of the accepted predictions at 39 coverages from 5 to 100, in percent.
    """
    selection = _Selection(scores, is_correct)
    weights = bootstrap.generate_bootstrap_weights([selection.n], resample_count)
    risks = bootstrap.map_resamples(selection.compute_risks, weights, bootstrap.CURVE_BATCH_SIZE)
    return bootstrap.estimate_curve(100 * COVERAGES, risks)
