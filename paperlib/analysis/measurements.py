"""The definition of an estimate, from which it is computed once, on all images or on a subset."""

import hashlib
import os
import pickle
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paperlib.analysis.views import Columns, MemoryRecord, RecordView, align_views
from paperlib.fileio import atomic_write
from paperlib.stats import detection, means, metrics, ood_scores
from paperlib.stats.estimates import Estimate, combine_estimates
from paperlib.stats.proportions import estimate_proportion
from paperlib.store.files import Record

type Score = str | Callable[[Columns], ArrayLike]

# Names a directory through which processes share estimates. It must not outlive a code change.
CACHE_VARIABLE = "PAPERLIB_STATISTICS_CACHE"
SUBSAMPLING_METRIC = "aupr_subsampled_minus_repeated"
# The options that each OOD metric depends on.
OOD_OPTIONS = {
    "auroc": ("score",),
    "aupr": ("score", "positive", "outlier_fraction", "resample_count"),
    "fpr95": ("score", "positive", "resample_count"),
    SUBSAMPLING_METRIC: ("score", "positive", "resample_count"),
}

_estimates: WeakKeyDictionary[Record | MemoryRecord, dict[object, Estimate]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Measurement:
    """One metric of one view or, for an OOD metric or a ratio, of two."""

    metric: str
    views: tuple[RecordView, ...]
    options: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def cache_key(self) -> tuple[Any, ...]:
        return self.metric, tuple(view.cache_key for view in self.views), *self.options.items()


@dataclass(frozen=True, eq=False, repr=False)
class Formula:
    """`offset + sum(weight * measurement)`: a metric, an average or a paired difference."""

    measurements: tuple[Measurement, ...]
    weights: tuple[float, ...] = (1.0,)
    offset: float = 0.0

    def __repr__(self) -> str:
        return f"<formula of {len(self.measurements)} measurements>"


def combine_formulas(
    formulas: Sequence[Formula], weights: Sequence[float], offset: float = 0.0
) -> Formula:
    """Return `offset + sum(weight * formula)`."""
    measurements: list[Measurement] = []
    products: list[float] = []
    for formula, weight in zip(formulas, weights, strict=True):
        measurements += formula.measurements
        products += [weight * factor for factor in formula.weights]
        offset += weight * formula.offset
    return Formula(tuple(measurements), tuple(products), offset)


def align_formulas(formulas: Sequence[Formula]) -> list[Formula]:
    """Restrict `formulas` to the images that all have. An unchanged one keeps its identity."""
    view_tuples = [m.views for formula in formulas for m in formula.measurements]
    aligned_tuples = zip(*map(align_views, zip(*view_tuples, strict=True)), strict=True)
    aligned = []
    for formula in formulas:
        pairs = [(measurement, next(aligned_tuples)) for measurement in formula.measurements]
        if all(measurement.views == views for measurement, views in pairs):
            aligned.append(formula)
        else:
            measurements = tuple(replace(measurement, views=views) for measurement, views in pairs)
            aligned.append(replace(formula, measurements=measurements))
    return aligned


def evaluate_formula(formula: Formula) -> Estimate:
    """Return the estimate of an aligned formula."""
    estimates = estimate_measurements(formula.measurements)
    if formula.weights == (1.0,) and not formula.offset:
        return estimates[0]
    return combine_estimates(estimates, formula.weights, formula.offset)


def estimate_measurements(measurements: Sequence[Measurement]) -> list[Estimate]:
    """Return the estimate of each measurement. Those of the same views load their columns once."""
    batches: dict[object, dict[object, Measurement]] = {}
    for measurement in measurements:
        if measurement.cache_key not in _get_cache(measurement):
            batch = batches.setdefault(measurement.cache_key[1], {})
            batch[measurement.cache_key] = measurement
    pending = [list(batch.values()) for batch in batches.values()]
    if os.environ.get(CACHE_VARIABLE):
        # Concurrent processes then divide the work instead of repeating it in the same order.
        random.SystemRandom().shuffle(pending)
    # Views of one size share their bootstrap weights, of which only a few sizes are cached.
    pending.sort(key=lambda batch: [view.image_count for view in batch[0].views])
    for measurements_of_views in pending:
        _fill_cache(measurements_of_views)
    return [_get_cache(measurement)[measurement.cache_key] for measurement in measurements]


def has_score(view: RecordView, score: Score) -> bool:
    """Return whether `view` has the column that `score` reads."""
    return callable(score) or _get_score_column(score) in view.column_names


def load_scores(inliers: RecordView, outliers: RecordView, score: Score) -> list[NDArray[Any]]:
    """Return the OOD scores of the clean images in the label space, and of the OOD images."""
    scores = []
    for view in (inliers, outliers):
        names = view.column_names if callable(score) else [_get_score_column(score)]
        # A user's in-distribution images need no labels.
        is_restricted = view is inliers and isinstance(view.source, Record)
        columns = view.load_scored_columns(names) if is_restricted else view.load_columns(names)
        if callable(score):
            scores.append(np.asarray(score(columns)))
        elif score in ood_scores.LOGIT_SCORES:
            scores.append(ood_scores.compute_logit_score(score, columns))
        else:
            scores.append(columns[score])
    return scores


def load_classification_columns(view: RecordView, extra_names: Sequence[str] = ()) -> Columns:
    """Return the columns of accuracy and calibration, and `extra_names`, for the scored images."""
    names = ["prediction", *extra_names]
    names += [name for name in ("log_odds", "confidence") if name in view.column_names]
    if view.is_scaled and "confidence" in names:
        names.remove("confidence")  # it would take precedence over the scaled log-odds
    return view.load_scored_columns(names)


def _get_score_column(score: str) -> str:
    return ood_scores.LOGIT_SCORE_COLUMNS.get(score, (score, 1))[0]


def _get_cache(measurement: Measurement) -> dict[object, Estimate]:
    return _estimates.setdefault(measurement.views[-1].source, {})


def _fill_cache(batch: Sequence[Measurement]) -> None:
    """Estimate measurements that have the same views, or read them from the shared directory."""
    cache, path = _get_cache(batch[0]), _get_cache_path(batch)
    shared: dict[object, Estimate] = {}
    if path:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            shared = pickle.loads(path.read_bytes())
    cache.update(shared | cache)
    missing = [measurement for measurement in batch if measurement.cache_key not in cache]
    if not missing:
        return
    cache.update(_estimate_batch(missing))
    if path:
        shared |= {measurement.cache_key: cache[measurement.cache_key] for measurement in missing}
        with suppress(OSError), atomic_write(path, durable=False) as file:
            pickle.dump(shared, file)


def _get_cache_path(batch: Sequence[Measurement]) -> Path | None:
    directory, views = os.environ.get(CACHE_VARIABLE), batch[0].views
    is_stored = all(isinstance(view.source, Record) for view in views)
    has_function = any(callable(measurement.options.get("score")) for measurement in batch)
    if not directory or not is_stored or has_function:
        return None
    return Path(directory, hashlib.sha256(repr(batch[0].cache_key[1]).encode()).hexdigest())


def _estimate_batch(batch: Sequence[Measurement]) -> dict[object, Estimate]:
    estimates: dict[object, Estimate] = {}
    classified = [m for m in batch if m.metric in metrics.CLASSIFICATION_METRICS]
    if classified:
        extra_names = [m.metric for m in classified if m.metric in ("nll", "brier")]
        columns = load_classification_columns(batch[0].views[0], extra_names)
        for measurement in classified:
            estimates[measurement.cache_key] = metrics.estimate_classification_metric(
                measurement.metric, columns, **measurement.options
            )
    for measurement in batch:
        if measurement.cache_key in estimates:
            continue
        if measurement.metric == "aupr":
            estimates |= _estimate_auprs(measurement, batch)
        elif measurement.metric in OOD_OPTIONS:
            estimates[measurement.cache_key] = _estimate_detection(measurement)
        else:
            estimates[measurement.cache_key] = _estimate_embedding_metric(measurement)
    return estimates


def _estimate_auprs(first: Measurement, batch: Sequence[Measurement]) -> dict[object, Estimate]:
    """Estimate the AUPRs that differ from `first` only in their fraction, in one bootstrap pass."""
    options: dict[str, Any] = {**first.options, "outlier_fraction": None}
    group = [
        measurement
        for measurement in batch
        if measurement.metric == "aupr"
        and {**measurement.options, "outlier_fraction": None} == options
    ]
    inliers, outliers = load_scores(first.views[0], first.views[1], options["score"])
    estimates = detection.estimate_aupr_by_fraction(
        inliers,
        outliers,
        [measurement.options["outlier_fraction"] for measurement in group],
        positive=options["positive"],
        resample_count=options["resample_count"],
    )
    return {m.cache_key: estimate for m, estimate in zip(group, estimates, strict=True)}


def _estimate_detection(measurement: Measurement) -> Estimate:
    options, views = dict(measurement.options), measurement.views
    inliers, outliers = load_scores(views[0], views[1], options.pop("score"))
    if measurement.metric == "auroc":
        return detection.estimate_auroc(inliers, outliers)
    if measurement.metric == "fpr95":
        return detection.estimate_fpr95(inliers, outliers, **options)
    positive = options["positive"]
    subsampled = detection.compute_subsampled_aupr(
        inliers, outliers, positive=positive, repeat_count=options["resample_count"]
    )
    # Only its value is used, which does not depend on the resamples.
    repeated = detection.estimate_aupr(
        inliers, outliers, positive=positive, outlier_fraction=0.5, resample_count=2
    )
    return means.estimate_mean(subsampled - repeated.value)


def _estimate_embedding_metric(measurement: Measurement) -> Estimate:
    names = measurement.options["columns"]
    columns = [view.load_columns(names) for view in measurement.views]
    if measurement.metric == "agreement":
        return estimate_proportion(columns[0][names[0]] == columns[0][names[1]])
    values = [view_columns[names[0]] for view_columns in columns]
    resample_count = measurement.options["resample_count"]
    if measurement.metric == "median":
        return means.estimate_median(values[0], resample_count=resample_count)
    return means.estimate_median_ratio(values[0], values[1], resample_count=resample_count)
