"""Confidence intervals, against scipy.stats.bootstrap over scikit-learn and torchmetrics."""

import time
from collections.abc import Iterator

import numpy as np
import torch
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import accuracy_score, average_precision_score, roc_auc_score

from benchmarks.context import Context
from benchmarks.processes import call_worker
from benchmarks.results import Row, check_close, create_ratio_row
from paperlib.stats.calibration import DEFAULT_BINS

TARGET = 20
RESAMPLE_COUNT = 2_000
METRICS = ("accuracy", "ece", "adaece", "auroc", "aupr")
VALUE_TOLERANCE = 0.01  # points
# In interval widths, over the root of the resample count: four standard errors of a 2.5% quantile.
LIMIT_TOLERANCE = 2.7


def measure_intervals(context: Context) -> Iterator[Row]:
    count, peer_count = context.size.prediction_count, context.size.peer_resample_count
    columns, path = _generate_predictions(count), context.create_directory() / "predictions.npz"
    np.savez(path, **columns)
    repeats = []
    for _ in range(context.size.repeat_count):
        _, result = call_worker(
            "time_intervals", context.create_environment(), path=path, resample_count=RESAMPLE_COUNT
        )
        start_time = time.perf_counter()
        baselines = _run_scipy_bootstrap(columns, peer_count)
        peer_seconds = (time.perf_counter() - start_time) * RESAMPLE_COUNT / peer_count
        for metric, baseline in zip(METRICS, baselines, strict=True):
            width = baseline[2] - baseline[1]
            tolerance = LIMIT_TOLERANCE * width * np.sqrt(1 / peer_count + 1 / RESAMPLE_COUNT)
            value, low, high = result["estimates"][metric]
            check_close(f"The {metric}", value, baseline[0], VALUE_TOLERANCE)
            check_close(f"The lower limit of the {metric}", low, baseline[1], tolerance)
            check_close(f"The upper limit of the {metric}", high, baseline[2], tolerance)
        repeats.append((result["seconds"], peer_seconds))
    job = f"95% intervals of accuracy, ECE, AdaECE, AUROC and AUPR on {count:,} predictions"
    peer = f"`scipy.stats.bootstrap`, scaled from {peer_count:,} to {RESAMPLE_COUNT:,} resamples"
    yield create_ratio_row(job, peer, repeats, TARGET)


def _generate_predictions(count: int) -> dict[str, np.ndarray]:
    """Every bin is overconfident, so that a percentile interval of ECE is valid too."""
    random, is_outlier = np.random.default_rng(0), np.arange(count) % 6 == 0
    confidence = random.beta(np.where(is_outlier, 3, 5), 2)
    label = random.integers(1000, size=count)
    prediction = np.where(random.random(count) < 0.75 * confidence, label, (label + 1) % 1000)
    return {
        "confidence": confidence,
        "label": label,
        "prediction": prediction,
        "is_outlier": is_outlier,
    }


def _run_scipy_bootstrap(columns: dict[str, np.ndarray], resample_count: int) -> np.ndarray:
    """Return each metric's value and limits in percent. Metrics share resamples if possible."""
    confidence, is_outlier = columns["confidence"], columns["is_outlier"]
    options = {"n_resamples": resample_count, "method": "percentile", "vectorized": False}
    rows = []
    for statistic, samples, paired in (
        (_score_classification, (confidence, columns["label"], columns["prediction"]), True),
        (_score_detection, (confidence[~is_outlier], confidence[is_outlier]), False),
    ):
        result = stats.bootstrap(samples, statistic, paired=paired, rng=0, batch=50, **options)
        rows.append(np.column_stack([statistic(*samples), *result.confidence_interval]))
    return 100 * np.concatenate(rows)


def _score_classification(
    confidence: np.ndarray, label: np.ndarray, prediction: np.ndarray
) -> list:
    from torchmetrics.functional.classification import binary_calibration_error

    is_correct = label == prediction
    tensors = map(torch.from_numpy, (confidence, is_correct))
    ece = binary_calibration_error(*tensors, DEFAULT_BINS, validate_args=False).item()
    # torchmetrics has no equal-mass bins.
    curve = calibration_curve(is_correct, confidence, n_bins=DEFAULT_BINS, strategy="quantile")
    return [accuracy_score(label, prediction), ece, np.abs(curve[0] - curve[1]).mean()]


def _score_detection(inlier_scores: np.ndarray, outlier_scores: np.ndarray) -> list:
    labels = np.repeat([False, True], [len(inlier_scores), len(outlier_scores)])
    scores = -np.concatenate([inlier_scores, outlier_scores])
    return [roc_auc_score(labels, scores), average_precision_score(labels, scores)]
