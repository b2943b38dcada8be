"""Metrics and curves of records, with confidence intervals."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from paperlib.analysis import frames
from paperlib.analysis.frames import RESULT_COLUMNS, Row
from paperlib.analysis.measurements import (
    OOD_OPTIONS,
    Formula,
    Measurement,
    Score,
    estimate_measurements,
    has_score,
    load_classification_columns,
    load_scores,
)
from paperlib.analysis.published import OUTLIER_FRACTIONS, find_published_value
from paperlib.analysis.records import concatenate_tables, select_views
from paperlib.analysis.views import RecordView
from paperlib.catalog.labels import EMBEDDING
from paperlib.errors import UnknownChoiceError, warn_once
from paperlib.stats import calibration, detection, selective
from paperlib.stats.calibration import DEFAULT_BINS
from paperlib.stats.estimates import CurveEstimate, Estimate
from paperlib.stats.metrics import CLASSIFICATION_METRICS
from paperlib.stats.ood_scores import EMBEDDING_SCORES, LOGIT_SCORES
from paperlib.stats.scores import get_confidence, get_correctness

type OneOrMany[T] = T | Sequence[T]

# The statistic of each metric, and the columns that it reads.
_EMBEDDING_STATISTICS = {
    "same_set_neighbour": ("agreement", ("set", "neighbour_set")),
    "same_class_neighbour": ("agreement", ("label", "neighbour_label")),
    "median_norm": ("median", ("norm",)),
    "median_norm_before": ("median", ("norm_before",)),
    "auroc_norm": ("auroc", ("norm",)),
    "auroc_norm_before": ("auroc", ("norm_before",)),
    "median_norm_ratio": ("median_ratio", ("norm",)),
    "median_norm_before_ratio": ("median_ratio", ("norm_before",)),
}
EMBEDDING_METRICS = tuple(name for name in _EMBEDDING_STATISTICS if not name.endswith("_ratio"))
CURVES = ("reliability", "risk_coverage", "roc", "precision_recall")
_OOD_COLUMNS = ("inlier_dataset", "score", "positive", "outlier_fraction", "chance")


def compute_classification_metrics(
    records: pd.DataFrame,
    metrics: OneOrMany[str] = ("accuracy", "ece", "adaece"),
    *,
    bins: OneOrMany[int] = DEFAULT_BINS,
    temperature_scaling: OneOrMany[bool] = False,
    rule: OneOrMany[str] = "top1",
    confidence_level: float = 0.95,
    resample_count: int | None = None,
) -> pd.DataFrame:
    """Estimate accuracy and calibration on the labelled images of each record.

    An option that is given as a list gives a row for each of its values.

    Args:
        records: A frame from `load_records`. OOD datasets are ignored.
        metrics: Any of `"accuracy"`, `"balanced_accuracy"`, `"ece"`, `"adaece"`, `"ece_floor"`,
            `"adaece_floor"`, `"nll"`, `"brier"`, `"mean_confidence"` and `"aurc"`.
        bins: The number of confidence bins of ECE, AdaECE and their noise floors.
        temperature_scaling: Whether the logits are divided by a temperature, which is fitted on
            the clean dataset and never on the image that it is applied to. A record for which no
            temperature can be fitted gets no scaled row.
        rule: How an ImageNet-1K head predicts CIFAR-10 classes at step 0 of a snapshot: `"top1"`,
            `"narrow"` or `"sum"`. At later steps the `rule` column is `"head"`.
        confidence_level: The coverage of the intervals, as a fraction.
        resample_count: The number of bootstrap resamples of AURC. None uses the parameter `draws`.

    Returns:
        One row for each record, option and metric, with the record's columns, the options,
        `metric`, `value`, `low`, `high`, `n` and `published`. NLL is in nats, the Brier score is
        from 0 to 2, and the others are in percent. `published` is NaN unless the paper has that
        very cell. `estimate` and `formula` serve `compute_differences`.

    Example:
        >>> compute_classification_metrics(records, "ece", bins=[10, 15, 30])  # doctest: +SKIP
    """
    names = frames.check_choices("metric", metrics, CLASSIFICATION_METRICS)
    views = select_views(_select_labelled(records), rule, temperature_scaling)
    requests = []
    for (row, view), bin_count, metric in product(views, frames.to_list(bins), names):
        options = {"bins": bin_count} if "ece" in metric else {}
        if metric == "aurc":
            options = {"resample_count": resample_count or view.resample_count}
        measurement = Measurement(metric, (view,), options)
        requests.append((row | {"bins": bin_count, "metric": metric}, measurement))
    columns = [*records.columns, "bins", *_list_view_options(records)]
    return _estimate_requests(requests, columns, confidence_level)


def compute_ood_metrics(
    records: pd.DataFrame,
    metrics: OneOrMany[str] = ("auroc", "aupr"),
    *,
    score: OneOrMany[Score] = "msp",
    positive: OneOrMany[str] = "ood",
    outlier_fraction: OneOrMany[float | None] = None,
    confidence_level: float = 0.95,
    resample_count: int | None = None,
) -> pd.DataFrame:
    """Estimate how well a score separates each OOD dataset from the model's clean dataset.

    The inliers are the images of the first clean dataset that lie in the OOD dataset's label
    space. An option that is given as a list gives a row for each of its values.

    Args:
        records: A frame from `load_records`, with its clean and its OOD rows.
        metrics: Any of `"auroc"`, `"aupr"`, `"fpr95"` and `"aupr_subsampled_minus_repeated"`. The
            last is the balanced AUPR from subsampling minus that from weighting. Its interval and
            `n` are over subsamples.
        score: `"msp"`, `"max_logit"`, `"energy"`, `"entropy"`, the name of a stored column, or a
            function from a dictionary of columns to scores of shape (image_count,). A higher score
            means more in-distribution. A stored record that lacks the column gets no row.
        positive: The positive class of AUPR and FPR95, `"ood"` or `"ind"`.
        outlier_fraction: The fraction in (0, 1) that AUPR weights the outliers to. None uses that
            of the paper's complete datasets, or for in-memory records that of the data.
        confidence_level: The coverage of the intervals, as a fraction.
        resample_count: The number of bootstrap resamples. None uses the parameter `draws`.

    Returns:
        One row for each OOD record, option and metric, in percent, with the columns of
        `compute_classification_metrics`, `inlier_dataset`, and `chance`, the value of random
        scores. `n` counts inliers and outliers.

    Example:
        >>> compute_ood_metrics(records, "aupr", positive=["ood", "ind"])  # doctest: +SKIP
    """
    names = frames.check_choices("metric", metrics, tuple(OOD_OPTIONS))
    tests = _iter_ood_tests(records, score, positive, outlier_fraction, resample_count)
    requests = []
    for (row, views, options), metric in product(tests, names):
        chance = {"auroc": 50, "aupr": row["chance"], "fpr95": detection.FPR_RECALL}.get(metric)
        measurement = Measurement(metric, views, {k: options[k] for k in OOD_OPTIONS[metric]})
        requests.append((row | {"metric": metric, "chance": chance or np.nan}, measurement))
    return _estimate_requests(requests, [*records.columns, *_OOD_COLUMNS], confidence_level)


def compute_embedding_metrics(
    records: pd.DataFrame,
    metrics: OneOrMany[str] = EMBEDDING_METRICS,
    *,
    confidence_level: float = 0.95,
    resample_count: int | None = None,
) -> pd.DataFrame:
    """Estimate the norms and the nearest-neighbour structure of embeddings.

    Args:
        records: A frame from `load_records(config, "embedding")`.
        metrics: `"median_norm"` is the median L2 norm, and `"median_norm_ratio"` its ratio to that
            at epoch 0. `"auroc_norm"` detects OOD images by their smaller norm. `"norm_before"` in
            place of `"norm"` selects the embedding before the final LayerNorm.
            `"same_set_neighbour"` is the percentage of images whose nearest neighbour is in their
            own dataset, and `"same_class_neighbour"` of those whose nearest neighbour within it
            has their class.
        confidence_level: The coverage of the intervals, as a fraction.
        resample_count: The number of bootstrap resamples. None uses the parameter `draws`.

    Returns:
        One row for each record and each metric that applies to it, with the columns of
        `compute_classification_metrics`.
    """
    names = frames.check_choices("metric", metrics, tuple(_EMBEDDING_STATISTICS))
    rows = frames.list_rows(records)
    model_keys, series_keys = (frames.list_keys(records, [name]) for name in ("dataset", "step"))
    clean = {frames.get_key(r, model_keys): r["record"] for r in rows if r["role"] == "clean"}
    starts = {frames.get_key(r, series_keys): r["record"] for r in rows if r.get("step") == 0}
    requests = []
    for row, metric in product(rows, names):
        view, (statistic, columns) = row["record"], _EMBEDDING_STATISTICS[metric]
        options = {"columns": columns, "resample_count": resample_count or view.resample_count}
        views = [view]
        if statistic == "median_ratio":
            views.append(starts.get(frames.get_key(row, series_keys)))
        elif statistic == "auroc":
            views.insert(0, clean.get(frames.get_key(row, model_keys)))
            options = {"score": columns[0]}
        has_inputs = all(views) and set(columns) <= set(view.column_names)
        is_inlier_auroc = statistic == "auroc" and row["role"] != "ood"
        if (
            has_inputs
            and not is_inlier_auroc
            and (view.dataset.is_labelled or "label" not in columns)
        ):
            measurement = Measurement(statistic, tuple(views), options)
            requests.append((row | {"metric": metric}, measurement))
    return _estimate_requests(requests, list(records.columns), confidence_level)


def compute_curves(
    records: pd.DataFrame,
    curve: str = "reliability",
    *,
    bins: OneOrMany[int] = DEFAULT_BINS,
    adaptive: bool = False,
    temperature_scaling: OneOrMany[bool] = False,
    rule: OneOrMany[str] = "top1",
    score: OneOrMany[Score] = "msp",
    positive: OneOrMany[str] = "ood",
    outlier_fraction: OneOrMany[float | None] = None,
    resample_count: int | None = None,
) -> pd.DataFrame:
    """Compute a curve for each record, with pointwise 95% confidence intervals.

    Args:
        records: A frame from `load_records`.
        curve: `"reliability"` is accuracy against confidence, and `"risk_coverage"` the error rate
            against the fraction of images accepted. `"roc"` and `"precision_recall"` are those of
            OOD detection, and need the clean and the OOD rows.
        bins: The number of bins of a reliability diagram. Bins with few images are omitted.
        adaptive: Whether those bins have equal counts instead of equal widths.
        temperature_scaling: As in `compute_classification_metrics`, for the first two curves.
        rule: Likewise.
        score: As in `compute_ood_metrics`, for the last two curves.
        positive: Likewise.
        outlier_fraction: Likewise.
        resample_count: The number of bootstrap resamples. None uses the parameter `draws`.

    Returns:
        One row for each point, with the record's keys, the options, and `x`, `value`, `low` and
        `high` in percent. The OOD curves also have `chance`, the curve of random scores.
    """
    frames.check_choices("curve", curve, CURVES)
    tables = []
    if curve in ("roc", "precision_recall"):
        option_columns = list(_OOD_COLUMNS[:-1])
        tests = _iter_ood_tests(records, score, positive, outlier_fraction, resample_count)
        for row, views, options in tests:
            table = pd.DataFrame(asdict(_compute_ood_curve(curve, views, options)))
            tables.append(
                (row, table.assign(chance=table["x"] if curve == "roc" else row["chance"]))
            )
    else:
        option_columns = ["bins", *_list_view_options(records)]
        selected = select_views(_select_labelled(records), rule, temperature_scaling)
        for (row, view), bin_count in product(selected, frames.to_list(bins)):
            columns = load_classification_columns(view)
            is_correct, count = get_correctness(columns), resample_count or view.resample_count
            if curve == "reliability":
                points = calibration.compute_reliability_curve(
                    get_confidence(columns), is_correct, bin_count, adaptive
                )
            else:
                points = selective.compute_risk_coverage_curve(
                    columns["log_odds"], is_correct, resample_count=count
                )
            tables.append((row | {"bins": bin_count}, pd.DataFrame(asdict(points))))
    key_columns = [*records.columns, *option_columns]
    return concatenate_tables(tables, key_columns, ["x", "value", "low", "high"])


def load_ood_scores(records: pd.DataFrame, *, score: OneOrMany[Score] = "msp") -> pd.DataFrame:
    """Load the per-image scores that `compute_ood_metrics` ranks.

    Args:
        records: A frame from `load_records`, with its clean and its OOD rows.
        score: As in `compute_ood_metrics`. `"msp"` gives the log-odds of the top class, which has
            the order of its probability without the ties at 1.

    Returns:
        One row for each inlier and outlier of each OOD record, with that record's keys,
        `is_outlier` and `ood_score`.
    """
    tables = []
    for row, views, options in _iter_ood_tests(records, score, "ood", None, None):
        scores = load_scores(views[0], views[1], options["score"])
        is_outlier = np.repeat([False, True], list(map(len, scores)))
        table = pd.DataFrame({"is_outlier": is_outlier, "ood_score": np.concatenate(scores)})
        tables.append((row, table))
    key_columns = [*records.columns, "inlier_dataset", "score"]
    return concatenate_tables(tables, key_columns, ["is_outlier", "ood_score"])


def describe_estimate(estimate: Estimate, formula: Formula | None, confidence_level: float) -> Row:
    """Return the result columns of `estimate`, with its interval at `confidence_level`."""
    if confidence_level != 0.95:
        estimate = estimate.at_level(confidence_level)
    limits = {"low": estimate.low, "high": estimate.high}
    return {"value": estimate.value, **limits, "n": estimate.n, "estimate": estimate} | {
        "formula": formula
    }


def create_estimates(rows: Sequence[Row], columns: Sequence[str]) -> pd.DataFrame:
    """Return a frame of estimates with `columns` first and the results last."""
    descriptive = [name for name in columns if name not in RESULT_COLUMNS]
    estimates = frames.create_frame(rows, descriptive, RESULT_COLUMNS)
    return estimates.astype(dict.fromkeys(("value", "low", "high", "published"), float))


def _estimate_requests(
    requests: Sequence[tuple[Row, Measurement]], columns: Sequence[str], confidence_level: float
) -> pd.DataFrame:
    estimates = estimate_measurements([measurement for _, measurement in requests])
    rows = []
    for (row, measurement), estimate in zip(requests, estimates, strict=True):
        row |= describe_estimate(estimate, Formula((measurement,)), confidence_level)
        rows.append(row | {"published": find_published_value(row)})
    return create_estimates(rows, columns)


def _select_labelled(records: pd.DataFrame) -> pd.DataFrame:
    return records[records["role"] != "ood"]


def _list_view_options(records: pd.DataFrame) -> list[str]:
    return ["temperature_scaling", "rule"] if "step" in records else ["temperature_scaling"]


def _iter_ood_tests(
    records: pd.DataFrame, score: Any, positive: Any, fraction: Any, resample_count: int | None
) -> Iterator[tuple[Row, tuple[RecordView, RecordView], Row]]:
    """Yield the row, the inlier and outlier views, and the options of each OOD test."""
    frames.check_choices("positive", positive, detection.POSITIVE_CLASSES)
    combinations = {"score": score, "positive": positive, "outlier_fraction": fraction}
    rows = frames.list_rows(records)
    keys = frames.list_keys(records, ["dataset"])
    clean_rows = frames.group_rows((row for row in rows if row["role"] == "clean"), keys)
    for row in rows:
        if row["role"] != "ood":
            continue
        clean = _select_inliers(row, clean_rows.get(frames.get_key(row, keys), []))
        if not clean:
            continue
        outliers = row["record"]
        views = replace(clean["record"], space=outliers.space), outliers
        shared = row | {"inlier_dataset": clean["dataset"]}
        if clean.get("scale") == "quick":
            shared["scale"] = "quick"
        for options in frames.expand_options(combinations):
            if not _is_score_available(views, options["score"]):
                continue
            if options["outlier_fraction"] is None:
                options["outlier_fraction"] = _get_default_fraction(outliers)
            weighted = options["outlier_fraction"]
            observed = outliers.image_count / sum(view.image_count for view in views)
            chance = detection.compute_chance_aupr(
                options["positive"], observed if weighted is None else weighted
            )
            name = getattr(options["score"], "__name__", str(options["score"]))
            described = shared | options | {"score": name, "chance": chance}
            described["outlier_fraction"] = np.nan if weighted is None else weighted
            options["resample_count"] = resample_count or outliers.resample_count
            yield described, views, options


def _select_inliers(row: Row, clean_rows: Sequence[Row]) -> Row | None:
    """Return the first clean record of the OOD dataset's benchmark, or of any for a user's one."""
    for clean in clean_rows:
        if row.get("status") == "user" or clean.get("benchmark") == row.get("benchmark"):
            return clean
    warn_once(
        f"{row['record'].title} gets no OOD metrics, since the model has no record on a clean "
        "dataset. Add ImageNet or imagenet_val_5k to the data directory, and run again."
    )
    return None


def _is_score_available(views: Sequence[RecordView], score: Score) -> bool:
    """Return False for a known score that a stored record lacks. In memory that is an error."""
    if all(has_score(view, score) for view in views):
        return True
    known = (*LOGIT_SCORES, *EMBEDDING_SCORES)
    if score not in known and not (views[1].space == EMBEDDING and score == "norm_before"):
        raise UnknownChoiceError("score", score, known, "A stored column or a function also works.")
    return views[1].dataset is None


def _get_default_fraction(outliers: RecordView) -> float | None:
    if outliers.dataset is None:
        return None
    if outliers.run:
        return outliers.run.task.get_outlier_fraction(outliers.dataset)
    return OUTLIER_FRACTIONS["imbalanced"]


def _compute_ood_curve(curve: str, views: Sequence[RecordView], options: Row) -> CurveEstimate:
    inliers, outliers = load_scores(views[0], views[1], options["score"])
    arguments = {name: options[name] for name in ("positive", "resample_count")}
    if curve == "roc":
        return detection.compute_roc_curve(inliers, outliers, **arguments)
    return detection.compute_precision_recall_curve(
        inliers, outliers, outlier_fraction=options["outlier_fraction"], **arguments
    )
