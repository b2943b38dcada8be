"""The weighted bootstrap.

A resample is a column of weights: how often each image occurs in it. The weights depend on the
number of images alone, so two models on the same images are paired. With one row for each image,
sorting the images moves contiguous rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from paperlib.errors import PaperlibError
from paperlib.stats.estimates import (
    Bounds,
    CurveEstimate,
    Estimate,
    FloatArray,
    MarginFunction,
    Statistic,
    Terms,
    estimate_statistic,
    scale_margins,
)
from paperlib.stats.scores import iterate_slices

type Weights = NDArray[np.uint8]
type IndexArray = NDArray[np.intp]
type CountArray = NDArray[np.int32]

SEED = 0
RESAMPLE_COUNT = 2000
PERCENTILES = (2.5, 97.5)
RESAMPLE_BATCH_SIZE = 501
CURVE_BATCH_SIZE = 64  # a curve needs all the cumulative counts of a resample at once
GENERATION_BATCH_SIZE = 16
MAX_CACHE_BYTES = 250 * 10**6
RUN_LENGTH = 16  # the weights of so few images sum to far less than 256, so they fit uint8

_weight_cache: dict[tuple[int, int, int], Weights] = {}


@dataclass(frozen=True, eq=False)
class PercentileStatistic(Statistic):
    """The deviations of resampled or simulated values from the point estimate."""

    deviations: FloatArray

    @classmethod
    def fit_margins(cls, terms: Terms[Self]) -> MarginFunction:
        total = np.sum([weight * statistic.deviations for statistic, weight in terms], axis=0)
        low, high = np.percentile(total, PERCENTILES).tolist()
        # Too few samples lie in the far tails to give percentiles at a Bonferroni level.
        return partial(scale_margins, -low, high)


class CumulativeCounts:
    """Cumulative sums of each resample's weights, with the images in a given order."""

    def __init__(self, weights: Weights, order: IndexArray) -> None:
        # np.cumsum adds one element at a time. It is faster to add whole rows, as uint8 within
        # short runs, and then to accumulate only the totals of the runs.
        self._run_count = len(order) // RUN_LENGTH + 1
        padded = np.zeros(self._run_count * RUN_LENGTH, dtype=np.intp)
        padded[1 : len(order) + 1] = order
        within_run = weights[padded.reshape(self._run_count, RUN_LENGTH).T.copy()]
        within_run[0, 0] = 0
        for step in range(1, RUN_LENGTH):
            within_run[step] += within_run[step - 1]
        self._within_run = within_run.reshape(len(padded), -1)
        self._before_run = np.zeros((self._run_count, weights.shape[1]), dtype=np.int32)
        self._before_run[1:] = within_run[-1, :-1]
        for previous, current in pairwise(self._before_run):
            current += previous
        self.total: CountArray = self.sum_first(np.array([len(order)]))[0]

    def sum_first(self, lengths: IndexArray) -> CountArray:
        """Return at [i, r] the weight of the first `lengths[i]` images in resample r."""
        run, step = np.divmod(lengths, RUN_LENGTH)
        totals: CountArray = self._before_run.take(run, axis=0)
        totals += self._within_run.take(step * self._run_count + run, axis=0)
        return totals

    def sum_first_by_resample(self, lengths: IndexArray) -> CountArray:
        """Return at [..., r] the weight of the first `lengths[..., r]` images in resample r."""
        run, step = np.divmod(lengths, RUN_LENGTH)
        resamples = np.arange(self._before_run.shape[1])
        totals: CountArray = self._before_run[run, resamples]
        totals += self._within_run[step * self._run_count + run, resamples]
        return totals

    def find_index(self, rank: int | CountArray) -> IndexArray:
        """Return the index in the order of the image that each resample has at `rank` (from 0)."""
        start = RUN_LENGTH * ((self._before_run <= rank).sum(axis=0) - 1)
        totals = self.sum_first_by_resample(start + np.arange(RUN_LENGTH)[:, None])
        indexes: IndexArray = start + (totals <= rank).sum(axis=0) - 1
        return indexes


def generate_bootstrap_weights(sizes: Sequence[int], resample_count: int) -> list[Weights]:
    """Return weights of shape (size, 1 + resample_count) for each independent group of images.

    Column 0 is the sample itself. The arrays are cached, so callers must not modify them.
    """
    if resample_count < 1:
        raise PaperlibError(f"resample_count is {resample_count}. Give a positive integer.")
    groups = []
    for stream, size in enumerate(sizes):
        key = size, resample_count, stream
        groups.append(_weight_cache.pop(key) if key in _weight_cache else _generate_weights(*key))
        _weight_cache[key] = groups[-1]
    for key in list(_weight_cache)[: -len(sizes)]:  # least recently used first
        if sum(weights.nbytes for weights in _weight_cache.values()) > MAX_CACHE_BYTES:
            del _weight_cache[key]
    return groups


def map_resamples(
    function: Callable[..., FloatArray],
    groups: Sequence[Weights],
    batch_size: int = RESAMPLE_BATCH_SIZE,
) -> FloatArray:
    """Apply `function` to batches of weight columns. The result has a row for each column."""
    results = []
    for batch in iterate_slices(groups[0].shape[1], batch_size):
        results.append(function(*[weights[:, batch] for weights in groups]))
    return np.concatenate(results)


def estimate_percentile(value: float, samples: FloatArray, n: int, bounds: Bounds) -> Estimate:
    """Return an estimate whose interval is the central 95% of `samples`."""
    return estimate_statistic(PercentileStatistic(samples - value), value, n, bounds)


def estimate_curve(x: FloatArray, curves: FloatArray) -> CurveEstimate:
    """Return the sample's curve (row 0) with the percentile band of its resamples (the rest)."""
    low, high = np.percentile(curves[1:], PERCENTILES, axis=0)
    value = curves[0].copy()
    return CurveEstimate(x, value, np.minimum(low, value), np.maximum(high, value))


def _generate_weights(size: int, resample_count: int, stream: int) -> Weights:
    generator = np.random.default_rng([SEED, stream])
    weights = np.empty((size, resample_count + 1), dtype=np.uint8)
    weights[:, 0] = 1
    for batch in iterate_slices(resample_count, GENERATION_BATCH_SIZE):
        block = np.empty((size, batch.stop - batch.start), dtype=np.uint8)
        for column in block.T:
            counts = np.zeros(size, dtype=np.uint8)  # unlike np.bincount's int64, fits the cache
            np.add.at(counts, generator.integers(size, size=size), np.uint8(1))
            column[:] = counts
        row_dtype = f"V{block.shape[1]}"  # copies a row as one element, not byte by byte
        weights[:, 1:][:, batch].view(row_dtype)[:] = block.view(row_dtype)
    return weights
