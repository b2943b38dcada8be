"""Paired differences between estimates."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from paperlib.analysis import frames
from paperlib.analysis.frames import DIFFERENCE_COLUMNS, Row
from paperlib.analysis.measurements import (
    SUBSAMPLING_METRIC,
    align_formulas,
    combine_formulas,
    evaluate_formula,
    load_classification_columns,
)
from paperlib.analysis.metrics import create_estimates, describe_estimate
from paperlib.errors import PaperlibError, UnpairedError, warn_once
from paperlib.stats import proportions
from paperlib.stats.estimates import (
    Estimate,
    compute_paired_difference,
    compute_unpaired_difference,
)
from paperlib.stats.metrics import HIGHER_IS_BETTER
from paperlib.stats.scores import get_correctness

# The keys that may differ if `baseline` or `over` names a column that depends on them.
_DEPENDENT_KEYS = {
    **dict.fromkeys(("family", "model_label", "start", "checkpoint"), ("model",)),
    **dict.fromkeys(("role", "dataset_label", "is_reference"), ("dataset",)),
    **dict.fromkeys(("step", "epoch", "images_seen", "rule"), ("step", "rule")),
    "is_baseline": ("model", "lr"),
}
_HIGHER_IS_BETTER = HIGHER_IS_BETTER | {"mce": False, "background_gap": False}
# Their intervals are over simulations, not over images.
_UNCOMPARED_METRICS = ("ece_floor", "adaece_floor", SUBSAMPLING_METRIC)
_TRANSITION_COLUMNS = ("kept", "lost", "gained", "lost_to_unmapped")


def compute_differences(
    estimates: pd.DataFrame,
    baseline: str | None = "family == 'ViT'",
    *,
    candidate: str | None = None,
    over: str | Sequence[str] | None = None,
    paired: bool = True,
    confidence_level: float = 0.95,
    errors: str = "warn",
) -> pd.DataFrame:
    """Estimate each candidate minus each baseline, on the images that both were evaluated on.

    Two rows are compared if all their keys are equal, except those in `over`. If one side has a
    subset of the other's images, both are estimated again on that subset. Applied to its own
    result, the function gives a difference of differences. Noise floors are not compared.

    Args:
        estimates: A frame of estimates, averages or differences.
        baseline: A `DataFrame.query` expression that selects the baselines. None compares each row
            with every earlier one.
        candidate: An expression that selects the candidates. None selects all other rows.
        over: The keys that may differ. None uses those that `baseline` names, where `family`
            means `model` and `is_baseline` means `model` and `lr`.
        paired: False treats the two sides as independent samples, as for two datasets.
        confidence_level: The coverage of the intervals, as a fraction.
        errors: What happens if two sides have different images, or different copies of them.
            `"warn"` omits the pair with a warning, and `"raise"` raises `UnpairedError`.

    Returns:
        One row for each pair, with the candidate's columns. `value`, `low`, `high` and `published`
        are those of the difference. `baseline` names the baseline's model, and `baseline_<key>`
        gives each other key in `over`. `candidate_value` and `baseline_value` are the two sides.
        `p_value` is two-sided, and not adjusted for multiple comparisons. `better` is
        `"candidate"` or `"baseline"` if the interval excludes 0.

    Example:
        >>> differences = compute_differences(estimates, "family == 'ViT'")  # doctest: +SKIP
        >>> compute_differences(differences, "preprocessing == 'paper'")  # doctest: +SKIP
    """
    frames.check_choices("errors", errors, ("warn", "raise"))
    varying = _resolve_varying_keys(estimates, baseline, over)
    frame = estimates[~estimates["metric"].isin(_UNCOMPARED_METRICS)].reset_index(drop=True)
    is_baseline = is_candidate = np.ones(len(frame), dtype=bool)
    # Level 1 resolves @variables in the caller's scope.
    if baseline is not None:
        is_baseline = np.asarray(frame.eval(baseline, level=1), dtype=bool)
        is_candidate = ~is_baseline
    if candidate is not None:
        is_candidate = np.asarray(frame.eval(candidate, level=1), dtype=bool)
    rows = []
    for pair in _iter_pairs(frame, varying, is_candidate, is_baseline, baseline is None):
        try:
            row = _subtract_rows(*pair, paired, confidence_level)
        except UnpairedError as error:
            if errors == "raise":
                raise
            warn_once(f"Skipping a comparison. {error}")
        else:
            rows.append(row | _describe_baseline(*pair, varying))
    columns = [*estimates.columns, "baseline", "baseline_label"]
    columns += [f"baseline_{key}" for key in varying if key != "model"]
    if "step" in varying:
        columns.append("baseline_epoch")
    return create_estimates(rows, [*columns, *DIFFERENCE_COLUMNS]).astype({"better": "str"})


def compute_row_difference(candidate: Mapping[str, Any], baseline: Mapping[str, Any]) -> Estimate:
    """Estimate the paired difference of two rows, on the images that both have.

    Args:
        candidate: A row of a frame of estimates, as a series or a dictionary.
        baseline: Another row with the same metric.

    Returns:
        `candidate - baseline`, with its 95% interval.

    Raises:
        UnpairedError: If the rows have different images, or different copies of them.
    """
    aligned = align_rows([dict(candidate), dict(baseline)], 0.95)
    return compute_paired_difference(aligned[0]["estimate"], aligned[1]["estimate"])


def count_transitions(differences: pd.DataFrame, *, confidence_level: float = 0.95) -> pd.DataFrame:
    """Count the images whose prediction becomes correct or incorrect from baseline to candidate.

    Args:
        differences: A frame from `compute_differences`. Only its accuracy rows are used.
        confidence_level: The coverage of the intervals, as a fraction.

    Returns:
        One row for each pair. `kept` images are correct on both sides, `lost` only for the
        baseline, and `gained` only for the candidate. `lost_to_unmapped` counts the lost images
        that a snapshot assigns to a class that ImageNet lacks. The metric `"forgotten"` is `lost`
        in percent of the baseline's correct images, and `p_value` is McNemar's exact test.
    """
    rows = []
    for row in frames.list_rows(differences[differences["metric"] == "accuracy"]):
        if frames.is_missing(row["formula"]) or row["formula"].weights != (1, -1):
            raise PaperlibError(
                "count_transitions needs paired differences of single records, not of averages or "
                "differences. Apply compute_differences once, with paired=True."
            )
        views = [measurement.views[0] for measurement in row["formula"].measurements]
        after, before = map(load_classification_columns, views)
        was_correct = get_correctness(before)
        counts = proportions.count_transitions(was_correct, get_correctness(after))
        is_unmapped = ~views[0].find_scored_rows(after["prediction"])
        row |= {"kept": counts.kept, "lost": counts.lost, "gained": counts.gained}
        row |= {"lost_to_unmapped": int(np.sum(was_correct & is_unmapped))}
        row |= dict.fromkeys(("value", "low", "high", "published", "estimate", "formula"), np.nan)
        row |= {"metric": "forgotten", "n": 0, "p_value": counts.p_value}
        if counts.forgotten:
            row |= describe_estimate(counts.forgotten, None, confidence_level)
        rows.append(row)
    # Without these columns, tables and plots do not present the rate as a signed difference.
    columns = [name for name in differences if name not in ("baseline", "baseline_label", "better")]
    return create_estimates(rows, [*map(str, columns), *_TRANSITION_COLUMNS])


def align_rows(rows: Sequence[Row], confidence_level: float) -> list[Row]:
    """Return `rows` with their estimates on the images that all of them have."""
    if any(frames.is_missing(row["formula"]) for row in rows):
        raise PaperlibError(
            "Means over seeds, correlations and unpaired differences have no per-image values, so "
            "they cannot be paired or averaged. Use paired=False, or reverse the two steps."
        )
    aligned = []
    for row, formula in zip(rows, align_formulas([row["formula"] for row in rows]), strict=True):
        if formula is not row["formula"]:
            row = row | describe_estimate(evaluate_formula(formula), formula, confidence_level)
            row |= combine_scales([row, *rows])
        aligned.append(row)
    return aligned


def combine_scales(rows: Sequence[Row]) -> Row:
    """Return the `scale` of a result of several rows: `"paper"` only if all of them are."""
    scales = {row["scale"] for row in rows if not frames.is_missing(row.get("scale"))}
    return {"scale": scales.pop() if len(scales) == 1 else "quick"} if scales else {}


def resolve_keys(frame: pd.DataFrame, over: str | Sequence[str]) -> list[str]:
    """Return the keys of `frame` that the columns in `over` stand for."""
    names = frames.check_choices("column in over", over, [*frames.KEY_COLUMNS, *_DEPENDENT_KEYS])
    keys = [key for name in names for key in _DEPENDENT_KEYS.get(name, (name,))]
    return [key for key in dict.fromkeys(keys) if key in frame]


def list_shared_keys(frame: pd.DataFrame, varying: Sequence[str]) -> list[str]:
    """Return the columns that must be equal among rows that differ in the keys `varying`."""
    keys = frames.list_keys(frame, varying)
    if "baseline" not in frame:
        return keys
    # Differences within each model, such as the effect of preprocessing, have no shared baseline.
    is_within_model = (frame["baseline"] == frame["model"]).all()
    return keys if is_within_model else [*keys, "baseline"]


def _resolve_varying_keys(
    frame: pd.DataFrame, baseline: str | None, over: str | Sequence[str] | None
) -> list[str]:
    if over is not None or baseline is None:
        return resolve_keys(frame, over or "model")
    identifiers = re.findall(r"\w+", re.sub(r"'[^']*'|\"[^\"]*\"|@[\w.]+", "", baseline))
    names = [name for name in identifiers if name in (*frames.KEY_COLUMNS, *_DEPENDENT_KEYS)]
    if not names:
        raise PaperlibError(
            f"baseline={baseline!r} names no key column. Give the keys that may differ between "
            "a candidate and its baseline, as in over='model'."
        )
    return resolve_keys(frame, names)


def _iter_pairs(
    frame: pd.DataFrame,
    varying: Sequence[str],
    is_candidate: np.ndarray,
    is_baseline: np.ndarray,
    is_ordered: bool,
) -> Iterator[tuple[Row, Row]]:
    rows, shared = frames.list_rows(frame), list_shared_keys(frame, varying)
    baselines: dict[object, list[int]] = {}
    for index in np.flatnonzero(is_baseline).tolist():
        baselines.setdefault(frames.get_key(rows[index], shared), []).append(index)
    for index in np.flatnonzero(is_candidate).tolist():
        for other in baselines.get(frames.get_key(rows[index], shared), []):
            if other < index or (other > index and not is_ordered):
                yield rows[index], rows[other]


def _subtract_rows(candidate: Row, baseline: Row, paired: bool, confidence_level: float) -> Row:
    formula = None
    if paired:
        candidate, baseline = align_rows([candidate, baseline], confidence_level)
        estimate = compute_paired_difference(candidate["estimate"], baseline["estimate"])
        formula = combine_formulas([candidate["formula"], baseline["formula"]], [1, -1])
    else:
        estimate = compute_unpaired_difference(candidate["estimate"], baseline["estimate"])
    row = candidate | describe_estimate(estimate, formula, confidence_level)
    better = None
    if row["metric"] in _HIGHER_IS_BETTER and (row["low"] > 0 or row["high"] < 0):
        is_better = (row["low"] > 0) == _HIGHER_IS_BETTER[row["metric"]]
        better = "candidate" if is_better else "baseline"
    return row | {
        **combine_scales([candidate, baseline]),
        "published": candidate["published"] - baseline["published"],
        "candidate_value": candidate["value"],
        "baseline_value": baseline["value"],
        "p_value": estimate.p_value,
        "better": better,
    }


def _describe_baseline(candidate: Row, baseline: Row, varying: Sequence[str]) -> Row:
    described = {f"baseline_{key}": baseline[key] for key in varying if key != "model"}
    if "step" in varying:
        described["baseline_epoch"] = baseline.get("epoch")
    if "model" in varying or "baseline" not in candidate:
        described |= {"baseline": baseline["model"], "baseline_label": baseline["model_label"]}
    return described
