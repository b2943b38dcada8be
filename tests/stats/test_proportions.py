import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import xlogy
from scipy.stats import binom, binomtest, norm, sem
from sklearn.metrics import balanced_accuracy_score

from paperlib import stats
from tests.stats.helpers import get_limits, simulate_intervals


def estimate_count(count, n):
    return stats.estimate_proportion(np.arange(n) < count)


def estimate_transition(gained, lost, n):
    counts = [gained, lost, n - gained - lost]
    candidate, baseline = np.repeat([1, 0, 1], counts), np.repeat([0, 1, 1], counts)
    return stats.compute_paired_difference(*map(stats.estimate_proportion, [candidate, baseline]))


def estimate_balanced_accuracy(labels, predictions):
    columns = {"label": labels, "prediction": predictions, "log_odds": np.zeros(len(labels))}
    return stats.estimate_classification_metric("balanced_accuracy", columns)


@pytest.mark.parametrize("level", [0.95, 0.999])
@pytest.mark.parametrize(("count", "n"), [(0, 5), (357, 357), (40, 354), (1, 9000)])
def test_interval_matches_scipy(count, n, level):
    expected = 100 * np.array(binomtest(count, n).proportion_ci(level))
    assert get_limits(estimate_count(count, n).at_level(level)) == pytest.approx(expected)


def test_interval_has_positive_width_with_few_errors():
    assert get_limits(estimate_count(8, 8)) == pytest.approx((63.1, 100), abs=0.05)
    assert estimate_count(1, 100).high == pytest.approx(5.45, abs=0.005)
    assert estimate_count(0, 100).high == pytest.approx(3.62, abs=0.005)


@pytest.mark.parametrize("accuracy", [3.5, 50, 97])
def test_exact_coverage(accuracy):
    estimates = [estimate_count(count, 100) for count in range(101)]
    is_covered = [estimate.low <= accuracy <= estimate.high for estimate in estimates]
    assert 0.95 <= binom.pmf(range(101), 100, accuracy / 100) @ is_covered <= 0.995


def test_four_discordant_images_are_not_significant():
    difference = stats.compute_paired_difference(estimate_count(80, 100), estimate_count(76, 100))
    assert (difference.value, difference.p_value) == (4, 0.125)
    assert -3 < difference.low < 0
    assert 9 < difference.high < 12


@pytest.mark.parametrize("level", [0.95, 0.999])
def test_paired_interval_agrees_with_the_exact_mcnemar_test(level):
    for gained in range(1, 30):
        for lost in range(0, 30, 3):
            difference = estimate_transition(gained, lost, 100).at_level(level)
            is_significant = binomtest(gained, gained + lost).pvalue < 1 - level
            assert (difference.low > 0 or difference.high < 0) == is_significant


@pytest.mark.parametrize(("gained", "lost"), [(9, 16), (7, 0), (4, 4), (60, 3)])
def test_p_value_is_the_exact_mcnemar_test(gained, lost):
    expected = binomtest(gained, gained + lost).pvalue
    assert estimate_transition(gained, lost, 100).p_value == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("gained", "lost", "n"), [(4, 0, 100), (30, 12, 200), (0, 0, 50)])
def test_paired_limits_solve_the_continuity_corrected_score_equation(gained, lost, n):
    def compute_z(difference):
        def compute_nll(lost_rate):
            rates = [lost_rate + difference, lost_rate, 1 - 2 * lost_rate - difference]
            return -xlogy([gained, lost, n - gained - lost], rates).sum()

        bounds = max(0, -difference), (1 - difference) / 2
        lost_rate = minimize_scalar(compute_nll, bounds=bounds, options={"xatol": 1e-10}).x
        variance = n * (2 * lost_rate + difference - difference**2)
        return (abs(gained - lost - n * difference) - 1) / np.sqrt(variance)

    for limit in get_limits(estimate_transition(gained, lost, n)):
        assert compute_z(limit / 100) == pytest.approx(1.96, abs=1e-3)


def test_paired_coverage_and_width():
    def sample(generator):
        difficulty = generator.random(600)
        estimates = [stats.estimate_proportion(difficulty < rate) for rate in (0.8, 0.75)]
        return stats.compute_paired_difference(*estimates)

    coverage, width_ratio = simulate_intervals(sample, 5)
    assert coverage >= 93
    assert 0.9 < width_ratio < 1.3  # an unpaired interval would give 2.7


def test_weighted_sum_is_the_mean_of_per_image_sums():
    generator = np.random.default_rng(0)
    is_error = generator.random(5000) + 0.2 * generator.normal(size=(6, 5000)) < 0.6
    weights = generator.uniform(0.2, 0.4, 6)
    mce = stats.combine_estimates(list(map(stats.estimate_proportion, is_error)), weights)
    values = 100 * weights @ is_error
    assert mce.value == pytest.approx(values.mean())
    expected = norm.interval(0.95, values.mean(), sem(values))
    assert get_limits(mce) == pytest.approx(expected, abs=0.05)


def test_average_of_perfect_accuracies_has_the_wilson_interval():
    mean = stats.average_estimates([estimate_count(30, 30) for _ in range(75)])
    expected = 100 * np.array(binomtest(30, 30).proportion_ci(method="wilson"))
    assert get_limits(mean) == pytest.approx(expected)


def test_balanced_accuracy_matches_scikit_learn_and_covers_with_small_classes():
    labels = np.repeat(range(9), [3, 16, 121, 11, 166, 5, 2, 27, 6])
    recalls = np.linspace(0.7, 0.99, 9)

    def sample(generator):
        predictions = np.where(generator.random(357) < recalls[labels], labels, (labels + 1) % 9)
        estimate = estimate_balanced_accuracy(labels, predictions)
        assert estimate.value == pytest.approx(100 * balanced_accuracy_score(labels, predictions))
        return estimate

    coverage, width_ratio = simulate_intervals(sample, 100 * recalls.mean(), repeats=100)
    assert coverage >= 95
    assert 1 < width_ratio < 2.5


@pytest.mark.parametrize(("count", "n"), [(0, 5), (357, 357), (40, 354)])
def test_balanced_accuracy_of_one_class_contains_the_wilson_interval(count, n):
    estimate = estimate_balanced_accuracy(np.ones(n), np.arange(n) < count)
    low, high = 100 * np.array(binomtest(count, n).proportion_ci(method="wilson"))
    assert low - 0.5 < estimate.low <= low + 1e-4
    assert high - 1e-4 <= estimate.high < high + 0.5


@pytest.mark.parametrize(("lost", "gained"), [(16, 9), (0, 7), (4, 4), (0, 0)])
def test_transition_counts(lost, gained):
    sizes = [20, lost, gained, 3]
    counts = stats.count_transitions(np.repeat([1, 1, 0, 0], sizes), np.repeat([1, 0, 1, 0], sizes))
    assert (counts.kept, counts.lost, counts.gained) == (20, lost, gained)
    assert counts.forgotten == estimate_count(lost, 20 + lost)
    expected = binomtest(lost, lost + gained).pvalue if lost + gained else 1
    assert counts.p_value == pytest.approx(expected)
