"""Classification metrics by name, from per-image columns."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from paperlib.errors import PaperlibError
from paperlib.stats.bootstrap import RESAMPLE_COUNT
from paperlib.stats.calibration import DEFAULT_BINS, estimate_ece, estimate_noise_floor
from paperlib.stats.estimates import (
    PERCENT_BOUNDS,
    Bounds,
    Estimate,
    FloatArray,
    check_vectors,
    estimate_statistic,
)
from paperlib.stats.means import MeanStatistic
from paperlib.stats.proportions import estimate_proportion
from paperlib.stats.scores import Columns, get_confidence, get_correctness
from paperlib.stats.selective import estimate_aurc

CLASSIFICATION_METRICS = (
    "accuracy",
    "balanced_accuracy",
    "ece",
    "adaece",
    "ece_floor",
    "adaece_floor",
    "nll",
    "brier",
    "mean_confidence",
    "aurc",
)
# A metric with no better direction, such as a noise floor, is absent.
HIGHER_IS_BETTER = {
    "accuracy": True,
    "balanced_accuracy": True,
    "ece": False,
    "adaece": False,
    "nll": False,
    "brier": False,
    "aurc": False,
    "auroc": True,
    "aupr": True,
    "fpr95": False,
}


def estimate_classification_metric(
    metric: str, columns: Columns, *, bins: int = DEFAULT_BINS, resample_count: int = RESAMPLE_COUNT
) -> Estimate:
    """Estimate one classification metric with its 95% confidence interval.

    Args:
        metric: One of CLASSIFICATION_METRICS.
        columns: Arrays of shape (image_count,) from `compute_columns`, for labelled images only.
            The estimate refers to them for paired differences, so they must not be modified.
        bins: The number of bins of ECE, AdaECE and their noise floors.
        resample_count: The number of bootstrap resamples of AURC.

    Returns:
        The estimate: in nats for `nll`, from 0 to 2 for `brier`, and otherwise in percent.
    """
    match metric:
        case "accuracy":
            return estimate_proportion(get_correctness(columns))
        case "balanced_accuracy":
            return _estimate_balanced_accuracy(columns)
        case "ece" | "adaece":
            return estimate_ece(columns, bins, adaptive=metric == "adaece")
        case "ece_floor" | "adaece_floor":
            return estimate_noise_floor(columns, bins, adaptive=metric == "adaece_floor")
        case "nll":
            return _estimate_column_mean("nll", columns, (0, math.inf), _compute_nll_cost)
        case "brier":
            return _estimate_column_mean("brier", columns, (0, 2), _compute_brier_cost)
        case "mean_confidence":
            columns = {**columns, metric: 100 * get_confidence(columns)}
            cost = partial(np.full_like, fill_value=50)  # an error may have any confidence
            return _estimate_column_mean(metric, columns, PERCENT_BOUNDS, cost)
        case "aurc":
            is_correct = get_correctness(columns)
            return estimate_aurc(columns["log_odds"], is_correct, resample_count=resample_count)
    raise PaperlibError(
        f"Unknown metric {metric!r}. Valid names: {', '.join(CLASSIFICATION_METRICS)}."
    )


def _compute_nll_cost(log_odds: FloatArray) -> FloatArray:
    """Return the rise in NLL if the label were not the predicted class, for two classes."""
    return log_odds


def _compute_brier_cost(log_odds: FloatArray) -> FloatArray:
    """Return the rise in the Brier score for the same change: 2 * (2 * confidence - 1)."""
    return 2 * np.tanh(log_odds / 2)


def _estimate_column_mean(
    name: str, columns: Columns, bounds: Bounds, error_cost: Callable[[FloatArray], FloatArray]
) -> Estimate:
    values = np.asarray(columns[name])
    check_vectors(**{name: values})
    statistic = MeanStatistic(values, bounds, np.asarray(columns["log_odds"]), error_cost)
    return estimate_statistic(statistic, values.astype(np.float64).mean(), len(values), bounds)


def _estimate_balanced_accuracy(columns: Columns) -> Estimate:
    """Estimate the mean recall of the classes present, as a mean with inverse-frequency weights."""
    is_correct = get_correctness(columns)
    check_vectors(is_correct=is_correct)
    _, classes, counts = np.unique(columns["label"], return_inverse=True, return_counts=True)
    value = float(100 * np.mean(np.bincount(classes, is_correct) / counts))
    weights = len(classes) / (len(counts) * counts[classes])
    deviations = (weights * (100 * is_correct - value)).astype(np.float32)
    max_weight = float(weights.max())
    value_range = -max_weight * value, max_weight * (100 - value)
    cost = partial(np.full_like, fill_value=100 * max_weight)
    statistic = MeanStatistic(deviations, value_range, np.asarray(columns["log_odds"]), cost)
    return estimate_statistic(statistic, value, len(classes), PERCENT_BOUNDS)
