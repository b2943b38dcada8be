"""Display text for the names and numbers in a frame."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from paperlib.catalog.preprocessing import MODE_LABELS
from paperlib.errors import PaperlibError, UnknownChoiceError

type Keys = str | Sequence[str] | None

METRIC_LABELS = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Class-balanced accuracy",
    "ece": "ECE",
    "adaece": "AdaECE",
    "ece_floor": "ECE noise floor",
    "adaece_floor": "AdaECE noise floor",
    "mean_confidence": "Mean confidence",
    "nll": "NLL",
    "brier": "Brier score",
    "aurc": "AURC",
    "auroc": "AUROC",
    "aupr": "AUPR",
    "aupr_in": "AUPR, in-distribution positive",
    "aupr_out": "AUPR, OOD positive",
    "fpr95": "FPR95",
    "fpr95_in": "FPR95, in-distribution positive",
    "fpr95_out": "FPR95, OOD positive",
    "temperature": "Temperature",
    "mce": "mCE",
    "background_gap": "Background gap",
    "median_norm": "Median norm",
    "median_norm_before": "Median norm before LayerNorm",
    "auroc_norm": "AUROC of the norm",
    "auroc_norm_before": "AUROC of the norm before LayerNorm",
    "same_class_neighbour": "Nearest neighbour in the same class",
    "same_set_neighbour": "Nearest neighbour in the same dataset",
}
# Every other metric is a percentage.
METRIC_UNITS = {
    "nll": "nats",
    **dict.fromkeys(("brier", "median_norm", "median_norm_before", "temperature"), ""),
}
_SCORE_LABELS = {
    "msp": "MSP",
    "max_logit": "max logit",
    "mahalanobis": "Mahalanobis",
    "knn": "kNN",
}
_VALUE_LABELS: dict[str, dict[Any, str]] = {
    "metric": METRIC_LABELS,
    "preprocessing": MODE_LABELS,
    "positive": {"ood": "OOD positive", "ind": "in-distribution positive"},
    "score": _SCORE_LABELS,
    "ood_score": _SCORE_LABELS,
    "against": {
        "parameters": "Parameter count",
        "multiply_adds": "Multiply-adds",
        "clean_accuracy": "Clean accuracy",
    },
    "temperature_scaling": {False: "unscaled", True: "temperature-scaled"},
    "rule": {
        "top1": "top-1 mapping",
        "narrow": "narrow top-1 mapping",
        "sum": "summed probabilities",
        "head": "fine-tuned head",
    },
}
# How the value of a numeric key is written next to other keys.
_NUMBER_TEMPLATES = {
    "outlier_fraction": "{:.0%} OOD",
    "epochs": "{:g} epochs",
    "train_images": "{:,.0f} training images",
    "bins": "{:g} bins",
    "n": "n = {:,.0f}",
}
# Columns that describe a row or repeat another column, and so never name it.
_DESCRIPTIVE_COLUMNS = (
    *("value", "low", "high", "n", "published", "p_value", "adjusted_p_value", "better", "a", "b"),
    *("family", "checkpoint", "source", "caveat", "status", "role", "precision", "device"),
    *("revision", "versions", "scale", "parameters", "multiply_adds", "chance", "images_seen"),
    *("is_alias", "is_reference", "is_baseline", "is_paper_recipe", "benchmark", "experiment"),
    "candidate_value",
)
_TITLES = {
    "n": "n",
    "lr": "Learning rate",
    "outlier_fraction": "Fraction of OOD samples",
    "p_value": "p",
    "adjusted_p_value": "Adjusted p",
    "positive": "Positive class",
    "score": "OOD score",
    "gmacs": "Multiply-adds per image (billions)",
}


def to_list(keys: Keys) -> list[str]:
    """Return one column name, several or None as a list."""
    return [keys] if isinstance(keys, str) else list(keys or ())


def normalize_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with any named index, such as `score`'s metric, as a column."""
    return frame.reset_index(drop=not all(frame.index.names))


def get_title(column: str) -> str:
    """Return the heading of `column`."""
    text = str(column).replace("_", " ")
    return _TITLES.get(column) or METRIC_LABELS.get(column) or text[:1].upper() + text[1:]


def get_labels(frame: pd.DataFrame, keys: Keys) -> "pd.Series[str]":
    """Return each row's display text.

    Args:
        frame: Any frame. A column `<key>_label` supplies the text of the column `<key>`.
        keys: The name of a column, or several, whose texts are joined with commas.

    Returns:
        A series of strings with the index of `frame`. Missing values contribute no text.
    """
    texts = []
    for key in to_list(keys):
        if key not in frame:
            raise UnknownChoiceError("column", key, map(str, frame.columns))
        values = frame.get(f"{key}_label", frame[key])
        lookup = {value: _format_key(key, value) for value in values.dropna().unique()}
        texts.append([lookup.get(value, "") for value in values])
        if key == "baseline" and len(texts) > 1:  # a pair of models reads as a subtraction
            pairs = zip(texts.pop(-2), texts.pop(), strict=True)
            texts.append([" \N{MINUS SIGN} ".join(filter(None, pair)) for pair in pairs])
    rows = zip(*texts, strict=True) if texts else [()] * len(frame)
    return pd.Series([", ".join(filter(None, row)) for row in rows], index=frame.index, dtype=str)


def find_varying_keys(frame: pd.DataFrame) -> list[str]:
    """Return the columns that tell the rows of `frame` apart."""
    keys = []
    for name, values in frame.items():
        is_descriptive = str(name).removeprefix("baseline_") in _DESCRIPTIVE_COLUMNS
        if is_descriptive or str(name).endswith("_label"):
            continue
        if values.map(pd.api.types.is_scalar).all() and values.nunique(dropna=False) > 1:
            keys.append(str(name))
    return keys


def require_unique(frame: pd.DataFrame, keys: Sequence[str]) -> None:
    """Refuse rows that `keys` cannot tell apart, since one would hide the other."""
    labels = get_labels(frame, keys)
    if not labels.duplicated().any():
        return
    label = labels[labels.duplicated()].iloc[0]
    rows = frame[labels == label]
    differing = find_varying_keys(rows)
    raise PaperlibError(
        f"{len(rows)} rows share the position {label!r}, and differ in "
        f"{', '.join(differing) or 'no key'}. Filter the frame, or add one of those "
        "columns to the arguments."
    )


def is_difference(frame: pd.DataFrame) -> bool:
    """Return whether the values of `frame` are differences."""
    return "baseline" in frame or "better" in frame


def format_number(value: float, signed: bool = False, digits: int = 2) -> str:
    """Return `value` with a typographic minus sign.

    Args:
        value: The number.
        signed: Whether a positive number gets a plus sign.
        digits: The number of decimals.

    Returns:
        Text such as `"+1.50"`.
    """
    return f"{value:{'+' if signed else ''}z.{digits}f}".replace("-", "\N{MINUS SIGN}")


def format_estimate(estimate: Any, signed: bool | None = None, digits: int | None = None) -> str:
    """Return an estimate with its confidence interval.

    Args:
        estimate: A row of an estimates frame, or any object with `value`, `low` and `high`.
        signed: Whether positive numbers get a plus sign. By default, differences do.
        digits: The number of decimals. By default 3 for NLL and the Brier score, otherwise 2.

    Returns:
        Text such as `"81.93 [79.84, 83.88]"`, or `"not run"` if the value is missing.
    """
    if pd.isna(estimate.value):
        return "not run"
    if signed is None:
        signed = hasattr(estimate, "baseline") or hasattr(estimate, "better")
    if digits is None:
        digits = 3 if getattr(estimate, "metric", None) in ("nll", "brier") else 2
    value = format_number(estimate.value, signed, digits)
    if pd.isna(estimate.low) or pd.isna(estimate.high):
        return value
    low, high = (format_number(limit, signed, digits) for limit in (estimate.low, estimate.high))
    return f"{value} [{low}, {high}]"


def _format_key(key: str, value: Any) -> str:
    key = key.removeprefix("baseline_")
    if key in _VALUE_LABELS:
        return _VALUE_LABELS[key].get(value, str(value))
    if pd.api.types.is_number(value) and not pd.api.types.is_bool(value):
        return _NUMBER_TEMPLATES.get(key, f"{key.replace('_', ' ')} {{:g}}").format(value)
    return str(value).replace("_", " ") if key == "corruption" else str(value)
