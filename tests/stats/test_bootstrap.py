import numpy as np
import pytest

from paperlib.stats import bootstrap
from tests.stats.helpers import generate_reference_weights


@pytest.mark.parametrize("n", [1, 15, 16, 17, 70_000])
def test_cumulative_counts_match_cumsum(n):
    (weights,) = bootstrap.generate_bootstrap_weights([n], 3)
    order = np.random.default_rng(0).permutation(n)
    expected = np.pad(weights[order].cumsum(axis=0), ((1, 0), (0, 0)))
    counts = bootstrap.CumulativeCounts(weights, order)
    np.testing.assert_array_equal(counts.sum_first(np.arange(n + 1)), expected)


def test_resamples_keep_their_order_across_batches():
    resample_count = 2 * bootstrap.RESAMPLE_BATCH_SIZE + 5
    groups = bootstrap.generate_bootstrap_weights([7, 4], resample_count)
    weights = bootstrap.map_resamples(lambda *batches: np.vstack(batches).T, groups)
    expected = generate_reference_weights(7, 4, resample_count=resample_count)
    np.testing.assert_array_equal(weights, expected)


def test_weight_cache_evicts_all_but_the_latest_groups(monkeypatch):
    monkeypatch.setattr(bootstrap, "MAX_CACHE_BYTES", 0)
    (evicted,) = bootstrap.generate_bootstrap_weights([9], 5)
    latest = bootstrap.generate_bootstrap_weights([7, 4], 5)
    assert bootstrap.generate_bootstrap_weights([7, 4], 5)[0] is latest[0]
    assert bootstrap.generate_bootstrap_weights([9], 5)[0] is not evicted
