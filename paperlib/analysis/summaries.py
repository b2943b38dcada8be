"""Estimates that combine several rows: over corruptions, seeds or models."""

import math
from collections.abc import Iterator, Sequence

import pandas as pd

from paperlib.analysis import frames
from paperlib.analysis.comparisons import (
    align_rows,
    combine_scales,
    compute_differences,
    list_shared_keys,
    resolve_keys,
)
from paperlib.analysis.frames import DIFFERENCE_COLUMNS, Row
from paperlib.analysis.measurements import combine_formulas
from paperlib.analysis.metrics import create_estimates, describe_estimate
from paperlib.analysis.published import find_published_value
from paperlib.catalog.imagenet import IMAGENET_C, IMAGENET_C_CORRUPTIONS
from paperlib.errors import PaperlibError, UnpairedError, warn_once
from paperlib.stats.estimates import combine_estimates
from paperlib.stats.summaries import estimate_seed_mean, estimate_spearman

PREDICTORS = ("parameters", "multiply_adds", "clean_accuracy")
CORRUPTION_KEYS = ("corruption", "severity")


def average_estimates(
    estimates: pd.DataFrame,
    over: str | Sequence[str] = CORRUPTION_KEYS,
    *,
    confidence_level: float = 0.95,
) -> pd.DataFrame:
    """Average estimates over versions of the same images, such as corruptions and severities.

    The mean uses the images that every version has. Its interval treats the versions of one image
    as one observation.

    Args:
        estimates: A frame of estimates. Average first, and take differences afterwards.
        over: The keys to average over. `"severity"` gives one row for each corruption.
        confidence_level: The coverage of the intervals, as a fraction.

    Returns:
        One row for each mean, in which the columns `over` are missing and `n` counts the images of
        one version. Rows that have no value in `over`, such as clean datasets, are unchanged.
    """
    if "baseline" in estimates:
        raise PaperlibError("estimates holds differences. Average before compute_differences.")
    keys = resolve_keys(estimates, over)
    rows = []
    for group in _iter_aligned_groups(estimates, keys, confidence_level):
        if all(value is None for value in frames.get_key(group[0], keys)):
            rows += group
            continue
        row = _combine_rows(group, [1 / len(group)] * len(group), 0, confidence_level)
        row |= dict.fromkeys(keys, math.nan)
        if set(keys) <= set(CORRUPTION_KEYS) and _is_whole_grid(group):
            row["published"] = find_published_value(row)
        rows.append(row)
    return create_estimates(rows, list(estimates.columns))


def align_estimates(
    estimates: pd.DataFrame, over: str | Sequence[str] = "model", *, confidence_level: float = 0.95
) -> pd.DataFrame:
    """Estimate rows again on the images that they share, so that their differences add up.

    Args:
        estimates: A frame of estimates.
        over: The keys in which the rows of one group differ.
        confidence_level: The coverage of the intervals, as a fraction.

    Returns:
        The same rows, group by group. A group whose images are not nested is omitted with a
        warning.
    """
    groups = _iter_aligned_groups(estimates, resolve_keys(estimates, over), confidence_level)
    return create_estimates([row for group in groups for row in group], list(estimates.columns))


def summarize_seeds(estimates: pd.DataFrame, *, confidence_level: float = 0.95) -> pd.DataFrame:
    """Average the runs that differ only in their seed, with Student's t interval.

    The interval covers the randomness of training, and not the sampling of the test images.

    Args:
        estimates: A frame of estimates or differences of fine-tuned models.
        confidence_level: The coverage of the intervals, as a fraction.

    Returns:
        One row for each group of two or more seeds, without a `seed` column. `n` counts the seeds,
        `std` is their standard deviation, and `published` is NaN.
    """
    rows = []
    for group in _iter_aligned_groups(estimates, ["seed"], confidence_level, min_size=2):
        values = [row["value"] for row in group]
        estimate = estimate_seed_mean(values, group[0]["estimate"].bounds)
        row = group[0] | describe_estimate(estimate, None, confidence_level) | combine_scales(group)
        rows.append(row | {"std": pd.Series(values).std(), "published": math.nan})
    columns = [str(name) for name in estimates if name not in ("seed", *DIFFERENCE_COLUMNS)]
    return create_estimates(rows, [*columns, "std"])


def compute_mce(estimates: pd.DataFrame, *, confidence_level: float = 0.95) -> pd.DataFrame:
    """Estimate the mean corruption error (mCE) on ImageNet-C (Hendrycks and Dietterich, 2019).

    It is the mean over corruptions of the error rate divided by AlexNet's, in percent.

    Args:
        estimates: A frame with the accuracy of all 75 corruption-severity pairs.
        confidence_level: The coverage of the intervals, as a fraction.

    Returns:
        One row with the metric `"mce"` for each model and preprocessing. AlexNet's mCE is 100.
    """
    accuracies = estimates.query("dataset == @IMAGENET_C.name and metric == 'accuracy'")
    rows = []
    for group in _iter_aligned_groups(accuracies, CORRUPTION_KEYS, confidence_level):
        if not _is_whole_grid(group):
            raise PaperlibError(
                f"mCE needs all {len(IMAGENET_C.parts)} corruption-severity pairs, "
                f"and {group[0]['model_label']} has {len(group)}. Give unaveraged estimates."
            )
        errors = [IMAGENET_C_CORRUPTIONS[row["corruption"]][1] for row in group]
        weights = [-1 / (len(group) * error) for error in errors]
        row = _combine_rows(group, weights, -100 * sum(weights), confidence_level)
        rows.append(row | dict.fromkeys(CORRUPTION_KEYS, math.nan) | {"metric": "mce"})
    return create_estimates(rows, list(estimates.columns))


def compute_background_gap(
    estimates: pd.DataFrame, *, confidence_level: float = 0.95
) -> pd.DataFrame:
    """Estimate the background gap on ImageNet-9 (Xiao et al., 2020), paired by foreground.

    Args:
        estimates: A frame with the accuracy of the variants `mixed_same` and `mixed_rand`.
        confidence_level: The coverage of the intervals, as a fraction.

    Returns:
        One row with the metric `"background_gap"` for each model and preprocessing: the accuracy,
        in points, that is lost when the background comes from a random class.
    """
    differences = compute_differences(
        estimates[estimates["metric"] == "accuracy"],
        "variant == 'mixed_rand'",
        candidate="variant == 'mixed_same'",
        confidence_level=confidence_level,
    )
    return differences[estimates.columns].assign(metric="background_gap", variant=math.nan)


def add_clean_accuracy(estimates: pd.DataFrame, column: str = "value") -> pd.DataFrame:
    """Add each model's accuracy on its clean dataset to all its rows.

    Args:
        estimates: A frame that includes the accuracy on the clean datasets.
        column: The column that holds the accuracy: `"value"`, or `"published"` for the paper's.

    Returns:
        A copy with the column `clean_accuracy`, which is NaN for a model without a clean dataset.
    """
    keys = ["experiment", "benchmark", "model", "preprocessing", *frames.RUN_KEYS, "step"]
    rows = frames.list_rows(estimates)
    accuracies: dict[object, float] = {}
    for row in rows:
        if (row["role"], row["metric"]) == ("clean", "accuracy"):
            accuracies.setdefault(frames.get_key(row, keys), row[column])
    values = [accuracies.get(frames.get_key(row, keys), math.nan) for row in rows]
    return estimates.assign(clean_accuracy=pd.Series(values, index=estimates.index, dtype=float))


def compute_rank_correlations(
    estimates: pd.DataFrame,
    against: str | Sequence[str] = PREDICTORS,
    *,
    by_family: bool = False,
    column: str = "value",
    confidence_level: float = 0.95,
) -> pd.DataFrame:
    """Estimate Spearman's rank correlation, across models, of each metric with a predictor.

    Args:
        estimates: A frame of estimates or of published values. Its clean datasets supply
            `clean_accuracy`, and are not correlated themselves.
        against: The predictors: `"parameters"`, `"multiply_adds"`, `"clean_accuracy"` or any other
            numeric column.
        by_family: Whether to correlate within each model family instead of across all models.
        column: The column to correlate: `"value"`, or `"published"` for the paper's numbers.
        confidence_level: The coverage of the intervals, as a fraction.

    Returns:
        One row for each dataset, metric and predictor that has at least four models. `value` is
        from -1 to 1, `n` counts the models, and `family` is `"all"` unless `by_family` is set.
    """
    frame = add_clean_accuracy(estimates, column)
    predictors = frames.check_choices("predictor", against, list(frame.columns))
    frame = frame[frame["role"] != "clean"]
    if not by_family:
        frame = frame.assign(family="all")
    keys = ["family", *frames.list_keys(frame, ["model"])]
    rows = []
    for group in frames.group_rows(frames.list_rows(frame), keys).values():
        for predictor in predictors:
            points = [row for row in group if None not in frames.get_key(row, [predictor, column])]
            estimate = estimate_spearman(
                [row[predictor] for row in points], [row[column] for row in points]
            )
            if estimate:
                row = group[0] | describe_estimate(estimate, None, confidence_level)
                row |= combine_scales(points)
                rows.append(row | {"against": predictor, "published": math.nan})
    descriptive = [n for n in ("benchmark", "dataset_label", "role", "scale") if n in frame]
    return create_estimates(rows, [*keys, *descriptive, "against"])


def _iter_aligned_groups(
    estimates: pd.DataFrame, varying: Sequence[str], confidence_level: float, min_size: int = 1
) -> Iterator[list[Row]]:
    keys = list_shared_keys(estimates, varying)
    for group in frames.group_rows(frames.list_rows(estimates), keys).values():
        if len(group) < min_size:
            continue
        try:
            yield align_rows(group, confidence_level) if len(group) > 1 else group
        except UnpairedError as error:
            warn_once(f"Skipping a summary. {error}")


def _combine_rows(
    rows: Sequence[Row], weights: Sequence[float], offset: float, confidence_level: float
) -> Row:
    estimate = combine_estimates([row["estimate"] for row in rows], weights, offset)
    formula = combine_formulas([row["formula"] for row in rows], weights, offset)
    combined = rows[0] | describe_estimate(estimate, formula, confidence_level)
    return combined | combine_scales(rows) | {"published": math.nan}


def _is_whole_grid(rows: Sequence[Row]) -> bool:
    """Return whether `rows` are all the corruption-severity pairs of an official benchmark."""
    pairs = {frames.get_key(row, CORRUPTION_KEYS) for row in rows}
    return pairs == {(part.corruption, part.severity) for part in IMAGENET_C.parts}
