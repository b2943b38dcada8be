"""Temperature scaling (Guo et al., 2017)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from paperlib.stats.estimates import FloatArray
from paperlib.stats.scores import iterate_row_blocks

TEMPERATURE_BOUNDS = (0.05, 20.0)
TOLERANCE = 1e-7
MIN_LOGIT = -1e30  # replaces -inf, whose product with a probability of 0 is NaN


def fit_temperature(logits: NDArray[Any], labels: NDArray[Any]) -> float:
    """Find the temperature T that minimizes the negative log-likelihood of `logits / T`.

    Args:
        logits: Array of shape (image_count, class_count).
        labels: Class indexes of shape (image_count,).

    Returns:
        The temperature, within TEMPERATURE_BOUNDS.
    """
    # The loss is convex in 1 / T, so Newton's method needs few passes over the logits. Bisection
    # replaces a step that leaves the bracket or fails to halve the previous step.
    low, high = 1 / TEMPERATURE_BOUNDS[1], 1 / TEMPERATURE_BOUNDS[0]
    scale, step = 1.0, high - low
    while abs(step) > TOLERANCE * scale:
        slope, curvature = _compute_derivatives(logits, labels, scale)
        low, high = (low, scale) if slope > 0 else (scale, high)
        newton_step = -slope / curvature if curvature > 0 else np.inf
        is_valid = low <= scale + newton_step <= high and abs(newton_step) < abs(step) / 2
        step = newton_step if is_valid else (low * high) ** 0.5 - scale
        scale += step
    return 1 / scale


def cross_fit_temperature(logits: NDArray[Any], labels: NDArray[Any], cycle: int = 1) -> FloatArray:
    """Fit a temperature for each image on the half of the rows that excludes it.

    Args:
        logits: Array of shape (image_count, class_count).
        labels: Class indexes of shape (image_count,).
        cycle: Rows alternate between the halves. If the rows cycle through this many classes,
            the rows of each class alternate, so that both halves have every class.

    Returns:
        Temperatures of shape (image_count,).
    """
    is_even = np.add(*np.divmod(np.arange(len(labels)), cycle)) % 2 == 0
    even_temperature = fit_temperature(logits[is_even], labels[is_even])
    odd_temperature = fit_temperature(logits[~is_even], labels[~is_even])
    return np.where(is_even, odd_temperature, even_temperature)


def _compute_derivatives(
    logits: NDArray[Any], labels: NDArray[Any], scale: float
) -> tuple[float, float]:
    """Return the first and second derivatives of the summed NLL with respect to `scale`."""
    slope = curvature = 0.0
    for rows in iterate_row_blocks(*logits.shape):
        block = logits[rows].astype(np.float64)
        block -= block.max(axis=1, keepdims=True)
        np.maximum(block, MIN_LOGIT, out=block)
        weights = np.exp(scale * block)
        total = weights.sum(axis=1)
        weights *= block
        mean = weights.sum(axis=1) / total
        slope += float(np.sum(mean - block[np.arange(len(block)), labels[rows]]))
        curvature += float(np.sum(np.einsum("ij,ij->i", weights, block) / total - mean**2))
    return slope, curvature
