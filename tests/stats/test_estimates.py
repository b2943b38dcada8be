import math
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest, bootstrap, norm, sem

from paperlib import stats
from paperlib.errors import PaperlibError, UnpairedError
from paperlib.stats import Estimate
from tests.stats.helpers import generate_logits, generate_reference_weights, get_limits


def estimate_metric(metric, n=300, seed=0):
    columns = stats.compute_columns(*generate_logits(n, seed=seed))
    return stats.estimate_classification_metric(metric, columns, resample_count=50)


def test_plain_estimate_scales_like_a_normal_interval():
    estimate = Estimate(3, *norm.interval(0.95, 3, 2), n=10)
    corrected = estimate.at_level(1 - 0.05 / 20)
    assert get_limits(corrected) == pytest.approx(norm.interval(1 - 0.05 / 20, 3, 2))
    assert get_limits(corrected.at_level(0.95)) == pytest.approx(get_limits(estimate))
    assert estimate.p_value == pytest.approx(2 * norm.sf(1.5))


def test_nan_limits_stay_nan():
    estimate = stats.estimate_published("ece", 3.0, 1000)
    difference = stats.compute_unpaired_difference(estimate, estimate).at_level(0.99)
    assert np.isnan([*get_limits(estimate), *get_limits(difference), difference.p_value]).all()


@pytest.mark.parametrize("level", [0, 1, 95, math.nan])
def test_at_level_rejects_invalid_levels(level):
    with pytest.raises(PaperlibError, match="confidence_level is"):
        Estimate(1, 0, 2, 5).at_level(level)


def test_bonferroni_interval_of_a_percentage_stays_below_100():
    estimate = stats.estimate_proportion(np.arange(1000) < 998).at_level(1 - 0.05 / 40)
    assert estimate.high == pytest.approx(100 * binomtest(998, 1000).proportion_ci(0.99875).high)
    assert estimate.high < 100


def test_mce_difference_may_exceed_100():
    worse, better = (stats.estimate_proportion(np.arange(2000) < count) for count in (1900, 300))
    mces = [stats.combine_estimates([error], [1 / 0.63]) for error in (worse, better)]
    difference = stats.compute_paired_difference(*mces)
    assert difference.value == pytest.approx(126.98, abs=0.005)
    assert get_limits(difference) == pytest.approx((124.1, 129.7), abs=0.1)


@pytest.mark.parametrize("metric", stats.CLASSIFICATION_METRICS)
def test_paired_difference_is_antisymmetric_and_consistent_with_its_p_value(metric):
    candidate, baseline = estimate_metric(metric), estimate_metric(metric, seed=1)
    difference = stats.compute_paired_difference(candidate, baseline)
    reverse = stats.compute_paired_difference(baseline, candidate)
    assert get_limits(reverse) == pytest.approx((-difference.high, -difference.low))
    narrow, wide = difference.at_level(0.5), difference.at_level(0.999)
    assert wide.low < difference.low < narrow.low < narrow.high < difference.high < wide.high
    for level in (0.2, 0.5, 0.95):
        low, high = get_limits(difference.at_level(level))
        assert (low > 0 or high < 0) == (difference.p_value < 1 - level)


@pytest.mark.parametrize("metric", stats.CLASSIFICATION_METRICS)
@pytest.mark.parametrize("n", [1, 2])
def test_tiny_samples_have_finite_intervals(metric, n):
    estimate = estimate_metric(metric, n)
    difference = stats.compute_paired_difference(estimate, estimate_metric(metric, n, seed=1))
    assert np.isfinite([*get_limits(estimate), *get_limits(difference), difference.p_value]).all()


@pytest.mark.parametrize("metric", stats.CLASSIFICATION_METRICS)
def test_estimates_survive_a_pickled_data_frame(metric):
    frame = pd.DataFrame({"estimate": [estimate_metric(metric, seed=seed) for seed in (0, 1)]})
    restored = pickle.loads(pickle.dumps(frame))
    expected = stats.compute_paired_difference(*frame["estimate"])
    assert stats.compute_paired_difference(*restored["estimate"]) == expected


def test_accuracy_estimate_takes_one_bit_per_image():
    assert len(pickle.dumps(stats.estimate_proportion(np.ones(50_000, bool)))) < 7500


def test_difference_of_differences_matches_per_image_values():
    values = np.random.default_rng(0).normal(size=(4, 5000)).cumsum(axis=0)
    means = list(map(stats.estimate_mean, values))
    differences = [stats.compute_paired_difference(*pair) for pair in (means[:2], means[2:])]
    contrast = np.array([1, -1, -1, 1]) @ values
    expected = norm.interval(0.95, contrast.mean(), sem(contrast))
    change = stats.compute_paired_difference(*differences)
    assert get_limits(change) == pytest.approx(expected, abs=0.003)


def test_model_on_both_sides_of_a_difference_of_differences_cancels():
    before, after = estimate_metric("ece", seed=1), estimate_metric("ece", seed=2)
    differences = [
        stats.compute_paired_difference(estimate_metric("ece"), side) for side in (after, before)
    ]
    expected = get_limits(stats.compute_paired_difference(before, after))
    assert get_limits(stats.compute_paired_difference(*differences)) == pytest.approx(expected)


def test_unpaired_difference_adds_margins_in_quadrature():
    difference = stats.compute_unpaired_difference(Estimate(50, 47, 55, 9), Estimate(40, 28, 44, 7))
    assert (difference.value, *get_limits(difference), difference.n) == pytest.approx(
        (10, 5, 23, 7)
    )


def test_paired_difference_rejects_incompatible_estimates():
    accuracy = estimate_metric("accuracy")
    with pytest.raises(UnpairedError, match=r"\[200, 300\]"):
        stats.compute_paired_difference(accuracy, estimate_metric("accuracy", 200))
    with pytest.raises(ValueError, match="mixes metrics"):
        stats.compute_paired_difference(accuracy, estimate_metric("ece"))
    with pytest.raises(ValueError, match="no per-image data"):
        stats.compute_paired_difference(accuracy, Estimate(1, 0, 2, 300))


def test_unknown_metric_lists_valid_names():
    with pytest.raises(PaperlibError, match=r"'f1'.*accuracy, balanced_accuracy"):
        estimate_metric("f1")


def test_infinite_losses_have_an_undefined_difference():
    candidate, baseline = stats.estimate_mean([1, math.inf]), stats.estimate_mean([2, math.inf])
    assert candidate.value == math.inf
    difference = stats.compute_paired_difference(candidate, baseline)
    assert np.isnan([difference.value, *get_limits(difference), difference.p_value]).all()


def test_mean_interval_matches_the_scipy_bootstrap():
    values = 100.0 * (np.random.default_rng(0).random(2000) < 0.7)
    expected = bootstrap([values], np.mean, n_resamples=4000, method="percentile", rng=0)
    limits = get_limits(stats.estimate_mean(values))
    assert limits == pytest.approx(tuple(expected.confidence_interval), abs=0.15)


@pytest.mark.parametrize("n", [1, 15, 16, 50, 51])
def test_median_and_ratio_match_resampled_values(n):
    values = np.random.default_rng(n).uniform(1, 9, size=(2, n)).round(1)
    weights = generate_reference_weights(n, resample_count=100)
    medians = np.array([np.median(values.repeat(row, axis=1), axis=1) for row in weights]).T
    for estimate, expected in [
        (stats.estimate_median(values[0], resample_count=100), medians[0]),
        (stats.estimate_median_ratio(*values, resample_count=100), medians[0] / medians[1]),
    ]:
        assert estimate.value == pytest.approx(expected[0])
        assert get_limits(estimate) == pytest.approx(np.percentile(expected[1:], [2.5, 97.5]))
