"""Logits to per-image columns. All arithmetic is in float64.

SciPy is slow to import and stored columns do not need it, so it is imported on use.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paperlib.stats.estimates import FloatArray

type Columns = Mapping[str, NDArray[Any]]

BLOCK_ELEMENTS = 1 << 16  # a float64 block of this size fits the CPU cache
MIN_LOGIT = -1e300  # replaces -inf, whose product with a probability of 0 is NaN


def compute_columns(logits: ArrayLike, labels: ArrayLike) -> dict[str, NDArray[Any]]:
    """Compute the per-image columns that a record stores.

    Args:
        logits: Array of shape (image_count, class_count), of any float type.
        labels: Class indexes of shape (image_count,). A negative label means unlabelled.

    Returns:
        Arrays of shape (image_count,): `label` and `prediction` in int32, and `log_odds`,
        `max_logit`, `logsumexp`, `entropy`, `nll` and `brier` in float32. The last two are NaN
        for unlabelled images.
    """
    logits, labels = np.asarray(logits), np.asarray(labels)
    if logits.ndim != 2 or not logits.size or labels.shape != logits.shape[:1]:
        raise ValueError(
            f"logits has shape {logits.shape} and labels has shape {labels.shape}. "
            "Expected (image_count, class_count) and (image_count,), with at least one image."
        )
    blocks = [_compute_block(logits[r], labels[r]) for r in iterate_row_blocks(*logits.shape)]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def compute_top_class(logits: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Compute the columns that accuracy and calibration need besides the label.

    Args:
        logits: Array of shape (image_count, class_count).

    Returns:
        The `prediction` and `log_odds` of `compute_columns`.
    """
    columns = compute_columns(logits, np.full(len(logits), -1))
    return {name: columns[name] for name in ("prediction", "log_odds")}


def restrict_logits(logits: NDArray[Any], members: Sequence[Sequence[int]]) -> NDArray[Any]:
    """Map logits to a smaller label space, before the softmax.

    A class with several members gets the log of their mean exponential, so the softmax gives
    their mean probability, renormalized over the classes.

    Args:
        logits: Array of shape (image_count, class_count).
        members: For each class of the new label space, its column indexes in `logits`.

    Returns:
        Logits of shape (image_count, len(members)).
    """
    from scipy.special import logsumexp

    if all(len(group) == 1 for group in members):
        return logits[:, [group[0] for group in members]]
    pooled = np.empty((len(logits), len(members)))
    for index, group in enumerate(members):
        for rows in iterate_row_blocks(len(logits), len(group)):
            block = logits[rows, list(group)].astype(np.float64)
            pooled[rows, index] = logsumexp(block, axis=1) - np.log(len(group))
    return pooled


def get_confidence(columns: Columns) -> FloatArray:
    """Return the maximum softmax probability of each image.

    Args:
        columns: Per-image arrays with `log_odds`. A `confidence` column takes precedence.

    Returns:
        Fractions of shape (image_count,).
    """
    if "confidence" in columns:
        return np.asarray(columns["confidence"], dtype=np.float64)
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-np.asarray(columns["log_odds"], dtype=np.float64)))


def get_correctness(columns: Columns) -> NDArray[np.bool_]:
    """Return whether `prediction` equals `label`, as a boolean array of shape (image_count,)."""
    return np.asarray(columns["prediction"] == columns["label"])


def convert_confidence(confidence: ArrayLike) -> dict[str, FloatArray]:
    """Return the `confidence` and `log_odds` columns for given top-class probabilities.

    The probabilities are kept because a round trip through log-odds can change their bin.
    """
    confidence = np.asarray(confidence, dtype=np.float64)
    with np.errstate(divide="ignore"):
        return {"confidence": confidence, "log_odds": np.log(confidence) - np.log1p(-confidence)}


def iterate_row_blocks(row_count: int, column_count: int) -> Iterator[slice]:
    """Yield row slices of at most BLOCK_ELEMENTS elements, or of one row if that is longer."""
    return iterate_slices(row_count, max(1, BLOCK_ELEMENTS // max(1, column_count)))


def iterate_slices(length: int, step: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `step` items that cover `range(length)`."""
    for start in range(0, length, step):
        yield slice(start, min(start + step, length))


def _compute_block(logits: NDArray[Any], labels: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Derive every column from one exponential of the classes other than the predicted one."""
    others = logits.astype(np.float64)
    rows, prediction = np.arange(len(labels)), others.argmax(axis=1)
    max_logit = others[rows, prediction]
    label_gap = np.where(labels >= 0, max_logit - others[rows, np.maximum(labels, 0)], np.nan)
    others[rows, prediction] = -np.inf
    runner_up = np.maximum(others.max(axis=1), MIN_LOGIT)
    others -= runner_up[:, None]
    weights = np.exp(others)
    np.maximum(others, MIN_LOGIT, out=others)
    gap, total = max_logit - runner_up, weights.sum(axis=1)
    with np.errstate(divide="ignore"):
        log_odds = gap - np.log(total)  # probabilities round to 1 and tie; log-odds do not
    top_nll = np.logaddexp(0, -log_odds)
    scale = np.exp(-gap - top_nll)  # the other classes' probabilities are scale * weights
    nll = top_nll + label_gap
    squared_norm = np.exp(-2 * top_nll) + scale**2 * np.einsum("ij,ij->i", weights, weights)
    float_columns = {
        "log_odds": log_odds,
        "max_logit": max_logit,
        "logsumexp": max_logit + top_nll,
        "entropy": top_nll + scale * (gap * total - np.einsum("ij,ij->i", weights, others)),
        "nll": nll,
        "brier": squared_norm - 2 * np.exp(-nll) + 1,
    }
    return {
        "label": labels.astype(np.int32),
        "prediction": prediction.astype(np.int32),
        **{name: column.astype(np.float32) for name, column in float_columns.items()},
    }
