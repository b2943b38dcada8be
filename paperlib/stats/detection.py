"""Out-of-distribution (OOD) detection metrics and curves, in percent.

A higher score means more in-distribution. Inliers and outliers are resampled separately and
weighted afterwards, so changing their balance never inflates the sample size.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
from numpy.typing import ArrayLike

from paperlib.errors import PaperlibError
from paperlib.stats import bootstrap, ranking
from paperlib.stats.bootstrap import (
    CURVE_BATCH_SIZE,
    RESAMPLE_BATCH_SIZE,
    RESAMPLE_COUNT,
    CountArray,
    CumulativeCounts,
    IndexArray,
    Weights,
)
from paperlib.stats.estimates import CurveEstimate, Estimate, FloatArray, check_vectors
from paperlib.stats.proportions import compute_binomial_margins
from paperlib.stats.scores import iterate_row_blocks, iterate_slices

POSITIVE_CLASSES = ("ind", "ood")
CURVE_POINT_COUNT = 200
FPR_RECALL = 95  # percent


class _Ranking:
    """Both classes sorted from the most positive score, with the counts at each positive."""

    def __init__(self, inlier_scores: ArrayLike, outlier_scores: ArrayLike, positive: str) -> None:
        _check_positive(positive)
        inliers, outliers = _check_scores(inlier_scores, outlier_scores)
        self.positive = positive
        self.sizes = len(inliers), len(outliers)
        self.outlier_fraction = len(outliers) / sum(self.sizes)
        self.ranks = ranking.compute_rank_fractions(inliers, outliers)
        positives, negatives = (outliers, inliers) if positive == "ood" else (-inliers, -outliers)
        self.positive_order, self.negative_order = np.argsort(positives), np.argsort(negatives)
        thresholds = positives[self.positive_order]
        self.true_positives = np.searchsorted(thresholds, thresholds, "right")
        self.false_positives = np.searchsorted(negatives[self.negative_order], thresholds, "right")

    def compute_prevalence(self, outlier_fraction: float | None) -> float:
        if outlier_fraction is None:
            outlier_fraction = self.outlier_fraction
        return compute_chance_aupr(self.positive, outlier_fraction) / 100

    def map_resamples(
        self,
        function: Callable[["_WeightedRanking"], FloatArray],
        groups: list[Weights],
        batch_size: int = RESAMPLE_BATCH_SIZE,
    ) -> FloatArray:
        def apply_function(positive_weights: Weights, negative_weights: Weights) -> FloatArray:
            return function(_WeightedRanking(self, positive_weights, negative_weights))

        positives_first = groups[::-1] if self.positive == "ood" else groups
        return bootstrap.map_resamples(apply_function, positives_first, batch_size)


class _WeightedRanking:
    """A ranking under a batch of resamples. Each result has one row per resample."""

    def __init__(self, ranked: _Ranking, positive_weights: Weights, negative_weights: Weights):
        self._ranked, self._weights = ranked, positive_weights
        self._positives = CumulativeCounts(positive_weights, ranked.positive_order)
        self._negatives = CumulativeCounts(negative_weights, ranked.negative_order)

    def compute_aupr(self, prevalences: Sequence[float]) -> FloatArray:
        order, total = self._ranked.positive_order, self._positives.total
        sums = np.zeros((len(prevalences), len(total)))
        for rows in iterate_row_blocks(len(order), 2 * len(total)):
            weights = self._weights[order[rows]].astype(np.float64)
            counts = [count.astype(np.float64) for count in self._count_predictions(rows)]
            for index, prevalence in enumerate(prevalences):
                precision = self._compute_precision(counts[0], counts[1], prevalence)
                sums[index] += np.einsum("ij,ij->j", weights, precision)
        return np.transpose(100 * sums / total)

    def compute_fpr(self) -> FloatArray:
        indexes = self._positives.find_index(-(-FPR_RECALL * self._positives.total // 100) - 1)
        counts = self._negatives.sum_first_by_resample(self._ranked.false_positives[indexes])
        return 100 * np.asarray(counts / self._negatives.total)

    def compute_roc_curves(self, rates: FloatArray) -> FloatArray:
        true_positives, false_positives = self._count_predictions(slice(None))
        indexes = _search_columns(false_positives, np.outer(self._negatives.total, rates + 1e-12))
        counts = np.take_along_axis(np.pad(true_positives, ((1, 0), (0, 0))), indexes, axis=0)
        return np.transpose(100 * counts / self._positives.total)

    def compute_precision_curves(self, recalls: FloatArray, prevalence: float) -> FloatArray:
        all_counts = self._count_predictions(slice(None))
        indexes = _search_columns(all_counts[0], np.outer(self._positives.total, recalls - 1e-12))
        counts = [np.take_along_axis(c, indexes, axis=0).astype(np.float64) for c in all_counts]
        return 100 * self._compute_precision(counts[0], counts[1], prevalence).T

    def _count_predictions(self, rows: slice) -> tuple[CountArray, CountArray]:
        return (
            self._positives.sum_first(self._ranked.true_positives[rows]),
            self._negatives.sum_first(self._ranked.false_positives[rows]),
        )

    def _compute_precision(
        self, true_positives: FloatArray, false_positives: FloatArray, prevalence: float
    ) -> FloatArray:
        weight = (1 - prevalence) / prevalence * self._positives.total / self._negatives.total
        predicted = false_positives * weight
        predicted += true_positives
        if not predicted[0].all():  # the counts never decrease, so only leading rows are 0
            predicted[predicted == 0] = 1
        return np.divide(true_positives, predicted, out=predicted)


def estimate_auroc(inlier_scores: ArrayLike, outlier_scores: ArrayLike) -> Estimate:
    """Estimate the area under the ROC curve, with DeLong's variance on the logit scale.

    AUROC is the probability that an inlier outscores an outlier, with a tie counting half. It
    depends on neither the positive class nor the outlier fraction.

    Args:
        inlier_scores: Array of shape (inlier_count,). Higher means more in-distribution.
        outlier_scores: Array of shape (outlier_count,).

    Returns:
        The area in percent. `n` counts both groups.
    """
    inliers, outliers = _check_scores(inlier_scores, outlier_scores)
    placements = _compute_placements(inliers, outliers), _compute_placements(-outliers, -inliers)
    value = float(placements[0].mean())
    scaled = [(p - value) / math.sqrt(len(p) * max(len(p) - 1, 1)) for p in placements]
    ranks = ranking.compute_rank_fractions(inliers, outliers)
    # Hanley and McNeil's variance near 100% is that of a proportion with this many trials.
    trial_count = 4 * len(inliers) * len(outliers) / (len(inliers) + len(outliers) + 2)
    return ranking.estimate_with_logit_interval(value, np.concatenate(scaled), ranks, trial_count)


def estimate_aupr(
    inlier_scores: ArrayLike,
    outlier_scores: ArrayLike,
    *,
    positive: str = "ood",
    outlier_fraction: float | None = None,
    resample_count: int = RESAMPLE_COUNT,
) -> Estimate:
    """Estimate the area under the precision-recall curve, as average precision.

    Tied scores form one threshold. The interval uses the bootstrap variance on the logit scale.

    Args:
        inlier_scores: Array of shape (inlier_count,). Higher means more in-distribution.
        outlier_scores: Array of shape (outlier_count,).
        positive: The positive class, "ood" or "ind".
        outlier_fraction: The fraction in (0, 1) to weight the outliers to. None keeps the data's.
        resample_count: The number of bootstrap resamples.

    Returns:
        The area in percent. `n` counts both groups.
    """
    return estimate_aupr_by_fraction(
        inlier_scores,
        outlier_scores,
        [outlier_fraction],
        positive=positive,
        resample_count=resample_count,
    )[0]


def estimate_aupr_by_fraction(
    inlier_scores: ArrayLike,
    outlier_scores: ArrayLike,
    outlier_fractions: Sequence[float | None],
    *,
    positive: str = "ood",
    resample_count: int = RESAMPLE_COUNT,
) -> list[Estimate]:
    """Return `estimate_aupr` at each of `outlier_fractions`, from one pass over the resamples."""
    ranked = _Ranking(inlier_scores, outlier_scores, positive)
    prevalences = [ranked.compute_prevalence(fraction) for fraction in outlier_fractions]
    weights = bootstrap.generate_bootstrap_weights(ranked.sizes, resample_count)
    areas = ranked.map_resamples(lambda batch: batch.compute_aupr(prevalences), weights)
    estimates = []
    for prevalence, samples in zip(prevalences, areas.T, strict=True):
        deviations = ranking.compute_deviations(samples[1:])
        # One misranked positive or negative moves the area as one of this many trials would.
        negative_trials = len(ranked.negative_order) * prevalence / (1 - prevalence)
        trial_count = min(len(ranked.positive_order), max(negative_trials, min(ranked.sizes)))
        estimates.append(
            ranking.estimate_with_logit_interval(samples[0], deviations, ranked.ranks, trial_count)
        )
    return estimates


def estimate_fpr95(
    inlier_scores: ArrayLike,
    outlier_scores: ArrayLike,
    *,
    positive: str = "ood",
    resample_count: int = RESAMPLE_COUNT,
) -> Estimate:
    """Estimate the false positive rate at the first threshold with a true positive rate of 95%.

    The interval combines the order-statistic interval of the threshold with the Clopper-Pearson
    interval of the rate.

    Args:
        inlier_scores: Array of shape (inlier_count,). Higher means more in-distribution.
        outlier_scores: Array of shape (outlier_count,).
        positive: With "ind", the rate of accepted outliers when 95% of inliers are accepted.
            With "ood", the rate of rejected inliers when 95% of outliers are rejected.
        resample_count: The number of bootstrap resamples, which paired differences use.

    Returns:
        The rate in percent. `n` counts both groups.
    """
    ranked = _Ranking(inlier_scores, outlier_scores, positive)
    weights = bootstrap.generate_bootstrap_weights(ranked.sizes, resample_count)
    rates = ranked.map_resamples(_WeightedRanking.compute_fpr, weights)
    negative_count = len(ranked.negative_order)
    counts = np.concatenate([[0], ranked.false_positives, [negative_count]]).astype(np.int32)
    margins = partial(_compute_fpr_margins, counts)
    deviations = ranking.compute_deviations(rates[1:])
    return ranking.estimate_rank_statistic(rates[0], deviations, ranked.ranks, margins)


def compute_chance_aupr(positive: str, outlier_fraction: float) -> float:
    """Return the AUPR of random scores in percent, which is the prevalence of `positive`."""
    _check_positive(positive)
    if not 0 < outlier_fraction < 1:
        raise PaperlibError(
            f"outlier_fraction is {outlier_fraction!r}. Give a fraction between 0 and 1."
        )
    return 100 * (outlier_fraction if positive == "ood" else 1 - outlier_fraction)


def compute_subsampled_aupr(
    inlier_scores: ArrayLike,
    outlier_scores: ArrayLike,
    *,
    positive: str = "ood",
    repeat_count: int = RESAMPLE_COUNT,
) -> FloatArray:
    """Compute the balanced AUPR by subsampling the larger group to the size of the smaller.

    Args:
        inlier_scores: Array of shape (inlier_count,). Higher means more in-distribution.
        outlier_scores: Array of shape (outlier_count,).
        positive: The positive class, "ood" or "ind".
        repeat_count: The number of seeded subsamples.

    Returns:
        Areas in percent, of shape (repeat_count,).
    """
    ranked = _Ranking(inlier_scores, outlier_scores, positive)
    weights = _generate_subsample_weights(ranked.sizes, repeat_count)
    return ranked.map_resamples(lambda batch: batch.compute_aupr([0.5]), weights)[:, 0]


def compute_roc_curve(
    inlier_scores: ArrayLike,
    outlier_scores: ArrayLike,
    *,
    positive: str = "ood",
    resample_count: int = RESAMPLE_COUNT,
) -> CurveEstimate:
    """Compute the ROC curve with a pointwise bootstrap band.

    Args:
        inlier_scores: Array of shape (inlier_count,). Higher means more in-distribution.
        outlier_scores: Array of shape (outlier_count,).
        positive: The positive class, "ood" or "ind".
        resample_count: The number of bootstrap resamples.

    Returns:
        The true positive rate at 201 false positive rates, both in percent.
    """
    ranked = _Ranking(inlier_scores, outlier_scores, positive)
    rates = np.linspace(0, 1, CURVE_POINT_COUNT + 1)
    weights = bootstrap.generate_bootstrap_weights(ranked.sizes, resample_count)
    function = partial(_WeightedRanking.compute_roc_curves, rates=rates)
    curves = ranked.map_resamples(function, weights, CURVE_BATCH_SIZE)
    return bootstrap.estimate_curve(100 * rates, curves)


def compute_precision_recall_curve(
    inlier_scores: ArrayLike,
    outlier_scores: ArrayLike,
    *,
    positive: str = "ood",
    outlier_fraction: float | None = None,
    resample_count: int = RESAMPLE_COUNT,
) -> CurveEstimate:
    """Compute the precision-recall curve with a pointwise bootstrap band.

    Args:
        inlier_scores: Array of shape (inlier_count,). Higher means more in-distribution.
        outlier_scores: Array of shape (outlier_count,).
        positive: The positive class, "ood" or "ind".
        outlier_fraction: The fraction in (0, 1) to weight the outliers to. None keeps the data's.
        resample_count: The number of bootstrap resamples.

    Returns:
        The precision at the first threshold that reaches each of 200 recalls, both in percent.
    """
    ranked = _Ranking(inlier_scores, outlier_scores, positive)
    recalls = np.linspace(0, 1, CURVE_POINT_COUNT + 1)[1:]
    prevalence = ranked.compute_prevalence(outlier_fraction)
    weights = bootstrap.generate_bootstrap_weights(ranked.sizes, resample_count)
    curves = ranked.map_resamples(
        lambda batch: batch.compute_precision_curves(recalls, prevalence), weights, CURVE_BATCH_SIZE
    )
    return bootstrap.estimate_curve(100 * recalls, curves)


def _check_positive(positive: str) -> None:
    if positive not in POSITIVE_CLASSES:
        raise PaperlibError(f"positive is {positive!r}. Valid values: ind, ood.")


def _check_scores(inlier_scores: ArrayLike, outlier_scores: ArrayLike) -> list[FloatArray]:
    groups = [np.asarray(scores, dtype=np.float64) for scores in (inlier_scores, outlier_scores)]
    check_vectors(inlier_scores=groups[0])
    check_vectors(outlier_scores=groups[1])
    return groups


def _compute_placements(scores: FloatArray, other_scores: FloatArray) -> FloatArray:
    """Return the percentage of `other_scores` below each score. A tie counts half."""
    ordered = np.sort(other_scores)
    doubled = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return 50 * doubled / len(ordered)


def _compute_fpr_margins(counts: CountArray, z: float) -> tuple[float, float]:
    """`counts` holds 0, the false positives at each positive's score, and the negative count."""
    positive_count, negative_count = len(counts) - 2, int(counts[-1])
    count = int(counts[-(-FPR_RECALL * positive_count // 100)])
    expected_rank = positive_count * FPR_RECALL / 100
    rank_margin = z * math.sqrt(expected_rank * (1 - FPR_RECALL / 100))
    low_count = counts[max(math.floor(expected_rank + 0.5 - rank_margin), 0)]
    high_count = counts[min(math.ceil(expected_rank + 0.5 + rank_margin), positive_count + 1)]
    below, above = compute_binomial_margins(count, negative_count, 100, z)
    return (
        math.hypot(below, 100 * int(count - low_count) / negative_count),
        math.hypot(above, 100 * int(high_count - count) / negative_count),
    )


def _search_columns(counts: CountArray, limits: FloatArray) -> IndexArray:
    """Return at [i, r] how many of `counts[:, r]` are at most `limits[r, i]`."""
    pairs = zip(counts.T, limits.astype(np.int32), strict=True)
    return np.stack([column.searchsorted(values, "right") for column, values in pairs], axis=1)


@lru_cache(maxsize=4)
def _generate_subsample_weights(sizes: tuple[int, int], repeat_count: int) -> list[Weights]:
    generator = np.random.default_rng(bootstrap.SEED)
    masks = [np.tile(np.arange(size) < min(sizes), (repeat_count, 1)) for size in sizes]
    # The groups alternate on one generator, so this batch size determines the subsamples.
    for rows in iterate_slices(repeat_count, max(1, (1 << 19) // sum(sizes))):
        for mask in masks:
            generator.permuted(mask[rows], axis=1, out=mask[rows])
    return [mask.T.astype(np.uint8, order="C") for mask in masks]
