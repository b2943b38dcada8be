from itertools import combinations

import numpy as np
import pytest
from scipy.stats import binomtest, spearmanr, ttest_1samp

from paperlib import stats
from tests.stats.helpers import get_limits


@pytest.mark.parametrize("n", [5, 17])
def test_spearman_matches_scipy_with_and_without_ties(n):
    generator = np.random.default_rng(n)
    for x, y in [*generator.normal(size=(10, 2, n)), *generator.integers(5, size=(10, 2, n))]:
        estimate = stats.estimate_spearman(x, y)
        assert (estimate.value, estimate.n) == pytest.approx((spearmanr(x, y).statistic, n))


def test_spearman_interval_matches_a_worked_example():
    # rho = 1 - 6 * 8 / (7 * 48) = 6/7; tanh(1.2825 -+ 1.96 * sqrt((1 + 18/49) / 4)).
    estimate = stats.estimate_spearman(range(7), [2, 1, 0, 3, 4, 5, 6])
    assert estimate.value == pytest.approx(6 / 7)
    assert get_limits(estimate) == pytest.approx((0.1357, 0.9846), abs=2e-4)


@pytest.mark.parametrize("pearson", [0, 0.6, -0.9])
@pytest.mark.parametrize(("n", "minimum", "maximum"), [(5, 0.95, 0.9999), (17, 0.93, 0.98)])
def test_spearman_coverage(n, minimum, maximum, pearson):
    true_value = 6 / np.pi * np.arcsin(pearson / 2)  # of a bivariate normal distribution
    covariance = [[1, pearson], [pearson, 1]]
    samples = np.random.default_rng(0).multivariate_normal([0, 0], covariance, (1500, n))
    estimates = [stats.estimate_spearman(*sample.T) for sample in samples]
    assert minimum <= np.mean([e.low <= true_value <= e.high for e in estimates]) <= maximum


def test_perfect_order_has_an_interval_of_positive_width():
    assert stats.estimate_spearman(range(4), range(4)).low < 0  # 1 permutation in 12 is monotonic
    rising = stats.estimate_spearman(range(5), range(5))
    falling = stats.estimate_spearman(range(5), range(5, 0, -1))
    assert 0 < rising.low < 0.5
    assert (rising.value, falling.value, falling.high) == pytest.approx((1, -1, -rising.low))


@pytest.mark.parametrize(("x", "y"), [([], []), ([1, 2, 3], [1, 2, 3]), ([1, 2, 3, 4], [7] * 4)])
def test_spearman_is_none_for_few_points_or_a_constant_side(x, y):
    assert stats.estimate_spearman(x, y) is None


@pytest.mark.parametrize("level", [0.95, 0.99])
def test_seed_mean_has_the_t_interval(level):
    values = [80.1, 81.5, 79.7]
    expected = tuple(ttest_1samp(values, 0).confidence_interval(level))
    assert get_limits(stats.estimate_seed_mean(values).at_level(level)) == pytest.approx(expected)


def test_seed_mean_respects_bounds_and_needs_two_seeds():
    assert stats.estimate_seed_mean([99.0, 99.9]).high == 100
    assert np.isnan(get_limits(stats.estimate_seed_mean([99.0]))).all()


def test_published_accuracy_has_the_clopper_pearson_interval():
    expected = 100 * np.array(binomtest(1700, 2000).proportion_ci())
    assert get_limits(stats.estimate_published("accuracy", 85, 2000)) == pytest.approx(expected)


def test_published_auroc_interval_is_slightly_wider_than_delong():
    generator = np.random.default_rng(0)
    measured = stats.estimate_auroc(generator.normal(1.2, 1, 2500), generator.normal(0, 1, 500))
    published = stats.estimate_published("auroc", measured.value, 2500, 500)
    assert 1 <= (published.high - published.low) / (measured.high - measured.low) < 1.4


@pytest.mark.parametrize("seed", range(5))
def test_holm_equals_closed_bonferroni_testing(seed):
    p_values = (np.random.default_rng(seed).random(6) ** 3).round(2)
    expected = np.zeros(6)
    for size in range(1, 7):
        for subset in map(list, combinations(range(6), size)):
            expected[subset] = np.maximum(expected[subset], min(1, size * p_values[subset].min()))
    np.testing.assert_allclose(stats.adjust_holm(p_values), expected)


def test_holm_ignores_nan():
    np.testing.assert_allclose(stats.adjust_holm([0.04, np.nan, 0.01]), [0.04, np.nan, 0.02])
    assert stats.adjust_holm([]).shape == (0,)
