"""Out-of-distribution (OOD) scores. For each, a higher score means more in-distribution."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paperlib.errors import PaperlibError
from paperlib.stats.estimates import FloatArray
from paperlib.stats.scores import Columns, iterate_slices

# The column of each score, and the sign that makes inliers high.
LOGIT_SCORE_COLUMNS = {
    "msp": ("log_odds", 1),
    "max_logit": ("max_logit", 1),
    "energy": ("logsumexp", 1),
    "entropy": ("entropy", -1),
}
LOGIT_SCORES = tuple(LOGIT_SCORE_COLUMNS)
EMBEDDING_SCORES = ("mahalanobis", "knn")
NEIGHBOR_COUNT = 50
MAX_BLOCK_ELEMENTS = 1 << 23  # 64 MB in float64
MIN_RELATIVE_VARIANCE = 1e-10  # a direction with less variance holds only rounding error


def compute_logit_score(name: str, columns: Columns) -> NDArray[Any]:
    """Return an OOD score that is a function of the logits.

    Args:
        name: "msp" is the log-odds of the maximum softmax probability, which has its order
            without its ties at 1. "max_logit" is the largest logit, "energy" the log-sum-exp of
            the logits (the negative free energy), and "entropy" the negative softmax entropy.
        columns: Per-image arrays from `compute_columns`.

    Returns:
        Scores of shape (image_count,).
    """
    if name not in LOGIT_SCORES:
        raise PaperlibError(
            f"Unknown logit score {name!r}. Valid names: {', '.join(LOGIT_SCORES)}."
        )
    column, sign = LOGIT_SCORE_COLUMNS[name]
    if column not in columns:
        raise PaperlibError(
            f"The OOD score {name!r} needs the column {column!r}, which these predictions lack. "
            "Give the logits of all classes, or use 'msp'."
        )
    return sign * np.asarray(columns[column])


def fit_embedding_score(
    name: str,
    reference_embeddings: ArrayLike,
    reference_labels: ArrayLike | None = None,
    *,
    neighbor_count: int = NEIGHBOR_COUNT,
) -> Callable[[ArrayLike], FloatArray]:
    """Fit a feature-based OOD score on in-distribution reference embeddings.

    Args:
        name: "mahalanobis" is the negative squared distance to the nearest class mean under the
            pooled within-class covariance (Lee et al., 2018). "knn" is the negative distance to
            the k-th nearest reference after L2 normalization (Sun et al., 2022).
        reference_embeddings: Array of shape (reference_count, dimension), from images other than
            those to be scored.
        reference_labels: Classes of shape (reference_count,), for "mahalanobis". None fits one
            Gaussian to all references.
        neighbor_count: The k of "knn", at most reference_count.

    Returns:
        A function from embeddings of shape (image_count, dimension) to scores of shape
        (image_count,).
    """
    if name not in EMBEDDING_SCORES:
        raise PaperlibError(
            f"Unknown embedding score {name!r}. Valid names: {', '.join(EMBEDDING_SCORES)}."
        )
    reference = _check_embeddings("reference_embeddings", reference_embeddings)
    if name == "mahalanobis":
        labels = np.zeros(len(reference)) if reference_labels is None else reference_labels
        return _fit_mahalanobis(reference, np.asarray(labels))
    if not 1 <= neighbor_count <= len(reference):
        raise PaperlibError(
            f"knn needs neighbor_count={neighbor_count} reference images and has "
            f"{len(reference)}. Give a larger reference dataset."
        )
    return partial(_compute_knn_scores, _normalize_rows(reference), neighbor_count)


def _fit_mahalanobis(
    reference: NDArray[Any], labels: NDArray[Any]
) -> Callable[[ArrayLike], FloatArray]:
    if labels.shape != reference.shape[:1]:
        raise PaperlibError(
            f"reference_labels has shape {labels.shape} for {len(reference)} reference embeddings. "
            "Give one label for each."
        )
    classes, indexes = np.unique(labels, return_inverse=True)
    means = np.stack([reference[labels == c].mean(axis=0, dtype=np.float64) for c in classes])
    dimension = reference.shape[1]
    covariance = np.zeros((dimension, dimension))
    for rows in iterate_slices(len(reference), max(1, MAX_BLOCK_ELEMENTS // dimension)):
        centered = reference[rows] - means[indexes[rows]]
        covariance += centered.T @ centered / len(reference)
    variances, directions = np.linalg.eigh(covariance)
    if variances[-1] <= 0:
        raise PaperlibError(
            "The reference embeddings do not vary within any class, so mahalanobis has no "
            "covariance. Give several different images of each class."
        )
    # The pseudo-inverse: a LayerNorm output, or a small reference, has a singular covariance.
    mask = variances > MIN_RELATIVE_VARIANCE * variances[-1]
    whitening = directions[:, mask] / np.sqrt(variances[mask])
    center = means.mean(axis=0)
    return partial(_compute_mahalanobis_scores, center, whitening, (means - center) @ whitening)


def _compute_mahalanobis_scores(
    center: FloatArray, whitening: FloatArray, means: FloatArray, embeddings: ArrayLike
) -> FloatArray:
    embeddings = _check_embeddings("embeddings", embeddings, len(center))
    scores = np.empty(len(embeddings))
    squared_norms = (means**2).sum(axis=1)
    batch_size = max(1, MAX_BLOCK_ELEMENTS // max(len(center), len(means)))
    for rows in iterate_slices(len(embeddings), batch_size):
        points = (embeddings[rows] - center) @ whitening
        nearest = (squared_norms - 2 * points @ means.T).argmin(axis=1)
        scores[rows] = -((points - means[nearest]) ** 2).sum(axis=1)
    return scores


def _compute_knn_scores(
    reference: NDArray[np.float32], neighbor_count: int, embeddings: ArrayLike
) -> FloatArray:
    embeddings = _check_embeddings("embeddings", embeddings, reference.shape[1])
    scores = np.empty(len(embeddings))
    # The squared norm is 1, or 0 for an all-zero embedding.
    half_squared_norms = np.einsum("ij,ij->i", reference, reference) / 2
    for rows in iterate_slices(len(embeddings), max(1, MAX_BLOCK_ELEMENTS // len(reference))):
        points = _normalize_rows(embeddings[rows])
        keys = half_squared_norms - points @ reference.T
        neighbors = np.argpartition(keys, neighbor_count - 1, axis=1)[:, neighbor_count - 1]
        scores[rows] = -np.linalg.norm(points.astype(np.float64) - reference[neighbors], axis=1)
    return scores


def _normalize_rows(embeddings: NDArray[Any]) -> NDArray[np.float32]:
    normalized = embeddings.astype(np.float32)
    norms = np.sqrt(np.einsum("ij,ij->i", normalized, normalized, dtype=np.float64))
    normalized /= np.where(norms > 0, norms, 1)[:, None]
    return normalized


def _check_embeddings(name: str, values: ArrayLike, dimension: int | None = None) -> NDArray[Any]:
    embeddings = np.asarray(values)
    if embeddings.ndim != 2 or not embeddings.size or dimension not in (None, embeddings.shape[1]):
        raise PaperlibError(
            f"{name} has shape {embeddings.shape}. Expected (image_count, "
            f"{dimension or 'dimension'}), with all embeddings from one model."
        )
    if not np.isfinite(embeddings).all():
        raise PaperlibError(f"{name} has NaN or infinite values. Recompute the embeddings.")
    return embeddings
