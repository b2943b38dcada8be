from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest, norm, sem
from sklearn.calibration import calibration_curve

from paperlib import stats
from paperlib.errors import PaperlibError
from paperlib.stats.calibration import MAX_CACHED_FLOOR_IMAGES
from tests.stats.helpers import create_columns, generate_logits, get_limits, simulate_intervals


def estimate_ece(confidence, is_correct, adaptive=False):
    return stats.estimate_ece(create_columns(confidence, is_correct), adaptive=adaptive)


def estimate_temperature_effect(metric, logits, labels, temperature):
    estimates = [
        stats.estimate_classification_metric(metric, stats.compute_columns(scaled, labels))
        for scaled in (logits, logits / temperature)
    ]
    return stats.compute_paired_difference(*estimates)


def test_ece_matches_a_worked_example():
    inputs = [0.3, 0.45, 0.55, 0.6, 0.8, 0.9, 1, 1, 1], [0, 1, 0, 1, 1, 0, 1, 1, 0]
    assert stats.compute_ece(*inputs, bins=3) == pytest.approx(26.667, abs=5e-4)
    assert stats.compute_ece(*inputs, bins=3, adaptive=True) == pytest.approx(20)


def test_confidence_one_is_in_the_last_bin():
    assert stats.compute_ece([1, 0.96, 0.96, 0.96], [0, 1, 1, 1]) == pytest.approx(22)


def test_bins_are_closed_on_the_right():
    assert stats.compute_ece([0.6, 0.59], [1, 0]) == pytest.approx(9.5)


def test_equal_adaptive_edges_keep_every_image():
    assert stats.compute_ece([1.0] * 30, [0] * 30, adaptive=True) == pytest.approx(100)


@pytest.mark.parametrize("seed", range(3))
def test_tied_confidences_share_a_bin(seed):
    is_correct = np.random.default_rng(seed).permutation([1] * 24 + [0] * 6)
    assert stats.compute_ece([0.8] * 30, is_correct, adaptive=True) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("confidence", "is_correct", "bins", "message"),
    [
        ([2, -1], [1, 0], 15, "ranges from -1 to 2"),
        ([0.5, np.nan], [1, 0], 15, "confidence is NaN in row 1"),
        ([0.5, 0.6], [1], 15, "one value for each"),
        ([], [], 15, "1 or more images"),
        ([0.5], [1], 0, "bins is 0"),
    ],
)
def test_ece_rejects_invalid_input(confidence, is_correct, bins, message):
    with pytest.raises(PaperlibError, match=message):
        stats.compute_ece(confidence, is_correct, bins)


def test_ece_and_reliability_curve_match_scikit_learn():
    generator = np.random.default_rng(0)
    confidence = generator.uniform(0, 1, 3000)
    is_correct = generator.random(3000) < confidence + 0.1 * np.sin(9 * confidence)
    accuracy, mean_confidence = calibration_curve(
        is_correct, confidence, n_bins=15, strategy="uniform"
    )
    sizes = np.histogram(confidence, 15, (0, 1))[0]
    expected = 100 * np.average(np.abs(accuracy - mean_confidence), weights=sizes)
    assert stats.compute_ece(confidence, is_correct) == pytest.approx(expected)
    curve = stats.compute_reliability_curve(confidence, is_correct)
    np.testing.assert_allclose([curve.x, curve.value], [100 * mean_confidence, 100 * accuracy])
    interval = binomtest(round(accuracy[7] * sizes[7]), sizes[7]).proportion_ci()
    assert (curve.low[7], curve.high[7]) == pytest.approx(100 * np.array(interval))

    quantile_curve = calibration_curve(is_correct, confidence, n_bins=15, strategy="quantile")
    expected = 100 * np.abs(np.subtract(*quantile_curve)).mean()
    # The two quantile rules put one image at each edge on different sides.
    adaece = stats.compute_ece(confidence, is_correct, adaptive=True)
    assert adaece == pytest.approx(expected, abs=0.15)


def test_reliability_curve_omits_small_bins():
    assert stats.compute_reliability_curve([0.5] * 9 + [0.9] * 10, [1] * 19).x == pytest.approx(
        [90]
    )
    assert len(stats.compute_reliability_curve([0.5], [1]).x) == 0


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.floats(0, 1), st.booleans()), min_size=1), st.booleans())
def test_ece_ignores_row_order_and_is_at_least_the_overall_gap(rows, adaptive):
    confidence, is_correct = np.array(rows).T
    ece = stats.compute_ece(confidence, is_correct, adaptive=adaptive)
    assert 100 * abs(confidence.mean() - is_correct.mean()) - 1e-9 <= ece <= 100 + 1e-9
    assert estimate_ece(confidence[::-1], is_correct[::-1], adaptive).value == pytest.approx(ece)


@pytest.mark.parametrize(("n", "expected"), [(1000, 2.8), (10_000, 0.9), (50_000, 0.4)])
def test_noise_floor_decreases_with_n(n, expected):
    columns = stats.convert_confidence(np.random.default_rng(0).uniform(0.5, 1, n))
    assert stats.estimate_noise_floor(columns).value == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize(
    ("n", "adaptive"), [(1500, False), (1500, True), (MAX_CACHED_FLOOR_IMAGES + 1, False)]
)
def test_noise_floor_is_the_ece_of_simulated_calibrated_models(n, adaptive):
    confidence = np.random.default_rng(0).uniform(0.7, 1, n)
    generator = np.random.default_rng(2021)
    errors = [
        stats.compute_ece(confidence, generator.random(n) < confidence, adaptive=adaptive)
        for _ in range(400)
    ]
    floor = stats.estimate_noise_floor(stats.convert_confidence(confidence), adaptive=adaptive)
    assert floor.value == pytest.approx(np.mean(errors))
    assert get_limits(floor) == pytest.approx(np.percentile(errors, [2.5, 97.5]))


def test_interval_is_the_normal_one_if_every_gap_is_significant():
    generator = np.random.default_rng(0)
    confidence = generator.uniform(0.5, 1, 20_000)
    is_correct = generator.random(20_000) < confidence - 0.15
    ece = estimate_ece(confidence, is_correct)
    expected = norm.interval(0.95, ece.value, 100 * sem(confidence - is_correct))
    assert get_limits(ece) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("metric", ["ece", "adaece", "nll", "brier", "aurc"])
def test_identical_predictions_have_a_zero_interval(metric):
    difference = estimate_temperature_effect(metric, *generate_logits(400), temperature=1)
    assert (difference.value, *get_limits(difference), difference.p_value) == (0, 0, 0, 1)


def test_difference_of_overconfident_models_is_that_of_their_confidence():
    logits, _ = generate_logits(100, 200)
    labels = logits.argmin(axis=1)  # every bin is overconfident, as on ImageNet-A
    difference = estimate_temperature_effect("ece", logits, labels, 1.25)
    gaps = 100 * np.subtract(
        *[stats.get_confidence(stats.compute_top_class(z)) for z in (logits, logits / 1.25)]
    )
    low, high = norm.interval(0.95, gaps.mean(), sem(gaps))
    assert difference.value == pytest.approx(gaps.mean())
    assert high - low <= difference.high - difference.low <= 1.5 * (high - low)
    assert difference.p_value < 1e-6


@pytest.mark.parametrize("metric", ["ece", "adaece"])
def test_paired_interval_shrinks_as_the_temperature_approaches_one(metric):
    widths = []
    for temperature in (1.1, 1.01, 1.001, 1.0001):
        difference = estimate_temperature_effect(metric, *generate_logits(1433), temperature)
        assert difference.low < 0 < difference.high
        widths.append(difference.high - difference.low)
    assert np.all(np.array(widths[1:]) < np.array(widths[:-1]) / 2)
    assert widths[1] < 1.5


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize(("error", "max_width_ratio"), [(0, 2.4), (3, 2.4), (15, 1.5)])
def test_ece_coverage_and_width(error, max_width_ratio, adaptive):
    def sample(generator):
        confidence = generator.uniform(0.5, 1, 600)
        return estimate_ece(confidence, generator.random(600) < confidence - error / 100, adaptive)

    coverage, width_ratio = simulate_intervals(sample, error)
    assert coverage >= 93
    assert 0.9 < width_ratio < max_width_ratio


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("shared_fraction", [0, 0.9, 1])
@pytest.mark.parametrize(
    ("errors", "max_width_ratio"), [((1, 0), 6), ((3, 2), 5), ((8, 0), 3), ((15, 10), 1.5)]
)
def test_paired_ece_coverage_and_width(errors, max_width_ratio, shared_fraction, adaptive):
    def sample(generator):
        confidence, outcomes = generator.uniform(0.5, 1, (2, 600)), generator.random((2, 600))
        mask = generator.random(600) < shared_fraction
        confidence[1, mask], outcomes[1, mask] = confidence[0, mask], outcomes[0, mask]
        is_correct = outcomes < confidence - np.array(errors)[:, None] / 100
        estimates = map(
            partial(estimate_ece, adaptive=adaptive), confidence, is_correct, strict=True
        )
        return stats.compute_paired_difference(*estimates)

    coverage, width_ratio = simulate_intervals(sample, errors[0] - errors[1], repeats=100)
    assert coverage >= 93
    assert 0.9 < width_ratio < max_width_ratio


@pytest.mark.parametrize("shared_fraction", [0, 0.7])
@pytest.mark.parametrize("error", [0, 4, 15])
def test_mean_ece_over_corruptions_covers(error, shared_fraction):
    """Averaging reduces the noise but not the bias, which is at most the noise floor of 6.2."""
    widths = []

    def sample(generator):
        confidence, outcomes = generator.uniform(0.5, 1, (9, 200)), generator.random((9, 200))
        mask = generator.random(200) < shared_fraction
        confidence[:, mask], outcomes[:, mask] = confidence[0, mask], outcomes[0, mask]
        is_correct = outcomes < confidence - error / 100
        mean = stats.average_estimates(list(map(estimate_ece, confidence, is_correct, strict=True)))
        widths.append(mean.high - mean.low)
        return mean

    assert simulate_intervals(sample, error, repeats=100)[0] >= 93
    assert 4 < np.mean(widths) < 18
